"""Networks that turn normalised images into one feature vector each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import timm.data
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models

from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.core.provenance import PretrainedWeights
from modekit.train.config.settings import Flat, ModelSettings, Settings
from modekit.train.models import small
from modekit.train.models.insertion import stages
from modekit.train.models.joined import Joined, Normalised, Resize, member_names, sized_members
from modekit.train.models.pretrained import (
    SHORT_NAMES,
    TEXT_TOWER,
    downloading,
    find_blueprint,
    is_registered,
    provenance,
    say_licence,
    weights_file,
)
from modekit.train.models.releases import OPENAI_TERMS
from modekit.train.models.weights import read_weights, reading_weights

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_LARGEST_SIDE = 224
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
    return hasattr(network, "patch_embed") or (
        isinstance(network, Joined) and any(map(is_transformer, network.members.modules()))
    )


def expected_input(name: str, frozen: bool) -> Flat:
    """The settings that feed a backbone as its weights were fed, at 224 pixels or less.

    They are the defaults of a short name, and of any timm model that stays `frozen`.
    Their centre crop is left out: it suits ImageNet's objects, and would hide an image's edges.
    """
    first = member_names(name)[0]
    if not (frozen or first.lower() in SHORT_NAMES) or small_side(first):
        return {}
    config = find_blueprint(first).config if is_registered(first) and first != "alexnet" else {}
    return {
        "size": min(_LARGEST_SIDE, config.get("input_size", [_LARGEST_SIDE])[-1]),
        "interpolation": "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
    }


def build_backbone(name: str, size: tuple[int, int], settings: ModelSettings) -> Backbone:
    pretrained, weights = settings.pretrained, settings.weights
    if len(members := sized_members(name)) > 1:
        if weights is not None:
            raise InputError(f"--weights is for one backbone, and {name} has {len(members)}.")
        built = ((build_backbone(member, own or size, settings), own) for member, own in members)
        joined = Joined(
            Normalised(each.network, each.mean, each.std, Resize(size, own) if own else None)
            for each, own in built
        )
        return Backbone(joined, {}, (0.0,) * 3, (1.0,) * 3)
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
        with downloading(name):
            alexnet = models.alexnet(weights="DEFAULT" if pretrained and not weights else None)
        _load(alexnet, weights)
        alexnet.classifier[-1] = nn.Identity()
        return Backbone(alexnet, stages(["features.2", "features.5", "features.12"]))
    return _from_timm(name, size, settings)


def first_weights(settings: Settings) -> str | None:
    """Where the backbone's first weights come from, unless they are random."""
    downloads = settings.model.pretrained and not small_side(settings.backbone)
    return settings.init or settings.model.weights or ("pretrained weights" if downloads else None)


def first_weights_file(name: str, settings: ModelSettings) -> Path | None:
    """The file that a backbone starts from, where it is one that modekit reads itself."""
    if settings.weights:
        return Path(settings.weights)
    if not settings.pretrained or small_side(name) or name == "alexnet":
        return None
    return weights_file(name, find_blueprint(name, settings.blueprint))


def pretrained_weights(backbone: str, settings: ModelSettings) -> tuple[PretrainedWeights, ...]:
    """For the card: where each member's first weights came from, unless they were random."""
    if settings.weights:
        return (PretrainedWeights(source=Path(settings.weights).name),)
    return tuple(
        PretrainedWeights(source=models.AlexNet_Weights.DEFAULT.url)
        if name == "alexnet"
        else provenance(name, find_blueprint(name, settings.blueprint))
        for name in member_names(backbone)
        if settings.pretrained and not small_side(name)
    )


def warn_of_terms(backbone: str) -> None:
    """For a backbone that was chosen for the user, and whose makers advise against deploying it."""
    names = [name for name in member_names(backbone) if name.lower() in SHORT_NAMES]
    if any(provenance(name, find_blueprint(name)).terms == OPENAI_TERMS for name in names):
        log.warning(
            "This model is built on CLIP. %s. For one without it: --method probe --backbone dinov2",
            OPENAI_TERMS,
        )


def _load(network: nn.Module, weights: str | None) -> nn.Module:
    if weights is not None:
        with reading_weights(weights):
            network.load_state_dict(read_weights(weights))
    return network


def _from_timm(name: str, size: tuple[int, int], settings: ModelSettings) -> Backbone:
    blueprint = find_blueprint(name, settings.blueprint)
    if settings.pretrained and not settings.weights:
        say_licence(name, blueprint)
    file = first_weights_file(name, settings)
    arguments = blueprint.arguments | {"num_classes": 0}
    if blueprint.needs_quick_gelu and settings.quick_gelu:
        arguments["act_layer"] = "quick_gelu"
    if file and name.lower() in SHORT_NAMES:
        arguments["weight_init"] = "skip"  # drawing weights takes longer than reading them

    def create(**extra: object) -> nn.Module:
        config = blueprint.config
        if file:  # timm adapts a file as it does a download: head, positions
            weights = read_weights(str(file), lambda key: not key.startswith(TEXT_TOWER))
            config = config | {"source": None, "state_dict": weights}
        with reading_weights(file) if file else downloading(name):
            loads = settings.pretrained or bool(file)
            build = timm.models.model_entrypoint(blueprint.architecture)
            return build(pretrained=loads, pretrained_cfg=config, **arguments | extra)

    try:
        fixed = blueprint.config.get("fixed_input_size")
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
