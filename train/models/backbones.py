"""Networks that turn normalised images into one feature vector each."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import timm
import timm.data
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models

from modekit.core.errors import InputError, listing
from modekit.train.models import small
from modekit.train.models.insertion import stages
from modekit.train.models.weights import read_weights, reading_weights

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_PERCEPTRON = re.compile(r"mlp-([1-9]\d{0,3})")


@dataclass(frozen=True)
class Backbone:
    """A network, with the paths of its insertion points and the normalisation that it expects."""

    network: nn.Module
    points: dict[str, str]
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


def small_side(name: str) -> int | None:
    """The size that a network for digits was made for. Those have no pretrained weights."""
    return 14 if _PERCEPTRON.fullmatch(name) else {"convnet": 32, "mnist-convnet": 28}.get(name)


def is_transformer(network: nn.Module) -> bool:
    return hasattr(network, "patch_embed")


def build_backbone(
    name: str, size: tuple[int, int], pretrained: bool, weights: str | None = None
) -> Backbone:
    """`weights` is a file that takes the place of the download."""
    if weights is not None and not Path(weights).is_file():
        raise InputError(f"The weights file {weights} does not exist.")
    if name == "convnet":
        network, points = small.digits_net()
        return Backbone(_load(network, weights), points, (0.5,) * 3, (0.5,) * 3)
    if small_side(name):
        match = _PERCEPTRON.fullmatch(name)
        network, points = small.perceptron(size, int(match[1])) if match else small.mnist_net()
        return Backbone(_load(network, weights), points, (0.0,) * 3, (1.0,) * 3)
    if name == "alexnet":
        with _downloading(name):
            alexnet = models.alexnet(weights="DEFAULT" if pretrained and not weights else None)
        _load(alexnet, weights)
        alexnet.classifier[-1] = nn.Identity()
        return Backbone(alexnet, stages(["features.2", "features.5", "features.12"]))
    return _from_timm(name.removeprefix("timm/"), size, pretrained, weights)


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AssertionError, MemoryError):
        raise
    except Exception as error:  # each hub client has errors of its own
        raise InputError(
            f"Cannot get pretrained weights for {name}: {' '.join(str(error).split())[:200]}. "
            "Give a file with --weights FILE, or start from scratch with --no-pretrained."
        ) from error


def _load(network: nn.Module, weights: str | None) -> nn.Module:
    if weights is not None:
        with reading_weights(weights):
            network.load_state_dict(read_weights(weights))
    return network


def _from_timm(name: str, size: tuple[int, int], pretrained: bool, weights: str | None) -> Backbone:
    if not timm.is_model(name):
        ours = ["convnet", "mnist-convnet", "mlp-256", "alexnet"]
        close = get_close_matches(name.lower(), [*ours, *timm.list_models()], 5)
        raise InputError(
            f"Unknown backbone '{name}'. Give {listing(ours)} or a name from timm.list_models(), "
            f"such as {listing(close or ['resnet18', 'resnet50', 'convnext_tiny'])}."
        )

    def create(**extra: object) -> nn.Module:
        if weights is not None:  # timm adapts a file as it does a download: head, positions
            extra["pretrained_cfg_overlay"] = {"state_dict": read_weights(weights)}
        with reading_weights(weights) if weights else _downloading(name):
            return timm.create_model(name, pretrained or bool(weights), num_classes=0, **extra)  # type: ignore[arg-type]

    published = timm.models.get_pretrained_cfg(name.split(".")[0])
    try:
        fixed = published and published.fixed_input_size
        network = _in_whole_patches(create, size) if fixed else create()
    except (TypeError, AssertionError) as error:
        raise InputError(
            f"timm cannot build {name} for {size[0]}x{size[1]}: {error!r}. Choose another --size."
        ) from error
    config = timm.data.resolve_model_data_config(network)
    return Backbone(network, _timm_points(network), config["mean"], config["std"])


def _in_whole_patches(create: Callable[..., nn.Module], size: tuple[int, int]) -> nn.Module:
    """A transformer would drop the pixels past its last whole patch, so the image is padded."""
    network = create(img_size=size)
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", None)
    if not isinstance(patch, tuple):
        return network
    below, right = (-side % step for side, step in zip(size, patch, strict=True))
    if below or right:
        network = create(img_size=(size[0] + below, size[1] + right))
        network.register_forward_pre_hook(partial(_pad, below, right))
    return network


def _pad(below: int, right: int, _: object, inputs: tuple[Tensor]) -> Tensor:
    return F.pad(inputs[0], (0, right, 0, below))


def _timm_points(network: Any) -> dict[str, str]:
    if isinstance(network, timm.models.ResNet):
        layers = stages(["layer1", "layer2", "layer3", "layer4"])
        return {"stem": "conv1", "pool": "maxpool", **layers}
    if getattr(network, "output_fmt", "NCHW") != "NCHW":
        return {}
    present = dict(network.named_modules())
    paths = [info["module"] for info in getattr(network, "feature_info", [])]
    paths = [path for path in paths if path in present]
    return ({"stem": paths[-5]} if len(paths) > 4 else {}) | stages(paths[-4:])
