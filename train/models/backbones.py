"""Networks that turn normalised images into one feature vector each."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import timm
import timm.data
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import models

from modekit.core.errors import InputError, listing

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Backbone:
    """A network, with the normalisation that its weights expect."""

    network: nn.Module
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


def build_backbone(
    name: str, size: tuple[int, int], pretrained: bool, weights: str | None = None
) -> Backbone:
    """`weights` is a file that takes the place of the download."""
    if weights is not None and not Path(weights).is_file():
        raise InputError(f"The weights file {weights} does not exist.")
    if name == "convnet":
        return Backbone(_load(_digits_net(), weights), (0.5,) * 3, (0.5,) * 3)
    if name == "alexnet":
        with _downloading(name):
            network = models.alexnet(weights="DEFAULT" if pretrained and not weights else None)
        _load(network, weights)
        network.classifier[-1] = nn.Identity()
        return Backbone(network)
    return _from_timm(name.removeprefix("timm/"), size, pretrained, weights)


def read_weights(path: str) -> dict[str, Tensor]:
    """A state dict from a file, without running any code from it."""
    with reading_weights(path):
        if path.endswith(".safetensors"):
            return load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))


@contextmanager
def reading_weights(path: object) -> Iterator[None]:
    """Name the file, and the cause, where weights cannot be read or do not fit."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than plain tensors, or is no weights file. Opening it could run "
            "code, so it is refused. Save the state dict alone, or as safetensors."
        ) from error
    except (OSError, RuntimeError, SafetensorError, EOFError, ValueError, TypeError, KeyError) as e:
        cause = " ".join(str(e).split())[:300] or type(e).__name__
        raise InputError(f"Cannot use the weights in {path}: {cause}") from e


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


def _digits_net() -> nn.Module:
    """The network of Dai et al. for digits. At 32 pixels it gives 256 features."""
    blocks = (
        nn.Sequential(nn.Conv2d(channels, 64, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2))
        for channels in (3, 64, 64, 64)
    )
    return nn.Sequential(*blocks, nn.Flatten())


def _from_timm(name: str, size: tuple[int, int], pretrained: bool, weights: str | None) -> Backbone:
    if not timm.is_model(name):
        close = get_close_matches(name.lower(), ["convnet", "alexnet", *timm.list_models()], 5)
        raise InputError(
            f"Unknown backbone '{name}'. Give convnet, alexnet or a name from timm.list_models(), "
            f"such as {listing(close or ['resnet18', 'resnet50', 'convnext_tiny'])}."
        )

    def create(**extra: object) -> nn.Module:
        if weights is not None:  # timm adapts a file as it does a download: head, positions
            extra["pretrained_cfg_overlay"] = {"state_dict": read_weights(weights)}
        with reading_weights(weights) if weights else _downloading(name):
            return timm.create_model(name, pretrained or bool(weights), num_classes=0, **extra)  # type: ignore[arg-type]

    published = timm.models.get_pretrained_cfg(name.split(".")[0])
    try:
        network = create(img_size=size) if published and published.fixed_input_size else create()
    except (TypeError, AssertionError) as error:
        raise InputError(
            f"timm cannot build {name} for {size[0]}x{size[1]}: {error!r}. Choose another --size."
        ) from error
    config = timm.data.resolve_model_data_config(network)
    return Backbone(network, config["mean"], config["std"])
