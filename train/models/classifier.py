"""The network that is trained and exported."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from modekit.core.data.dataset import name_key
from modekit.core.errors import InputError, listing
from modekit.train.config.settings import ModelSettings
from modekit.train.models.backbones import Backbone, build_backbone
from modekit.train.models.insertion import InsertionPoint, maps_at, modules_up_to, probe


class Classifier(nn.Module):
    """Normalisation, a backbone, dropout and a linear head: from images in [0, 1] to logits.

    `insertion_points` names the backbone's feature maps, in their order: `stem`, `pool`, `stage1`
    and so on. `inserted` holds the modules that a method has put there, and `inserted_at` where.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: Backbone, size: tuple[int, int], classes: int, settings: ModelSettings
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(backbone.std).view(3, 1, 1))
        self.backbone = backbone.network.eval().requires_grad_()
        blank = torch.zeros(1, 3, *size)
        with torch.no_grad():
            features, self.insertion_points = probe(self.backbone, backbone.points, blank)
            self._frozen: list[nn.Module] = []
            self.freeze(self._frozen_modules(settings, blank))
        self.inserted = nn.ModuleList()
        self.inserted_at: list[InsertionPoint] = []
        self.dropout = nn.Dropout(settings.dropout)
        self.head = nn.Linear(features.shape[1], classes)
        self.bfloat16_features = False
        self._fused = [each for each in self.backbone.modules() if vars(each).get("fused_attn")]
        self._settings = settings

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def use_bfloat16(self, wanted: bool) -> None:
        """On a CPU, torch's fused attention is several times slower in bfloat16 than timm's own."""
        self.bfloat16_features = wanted
        for attention in self._fused:
            vars(attention)["fused_attn"] = not (wanted and self.mean.is_cpu)

    def features(self, images: Tensor) -> Tensor:
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if not self.bfloat16_features:
            return self.backbone(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.backbone(images).float()

    def logits(self, features: Tensor) -> Tensor:
        return self.head(self.dropout(features))

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.features(images))

    def find_points(self, names: Iterable[str]) -> list[InsertionPoint]:
        """Those of the named insertion points that this backbone has, which must be some."""
        names = list(names)
        if not (found := [point for name, point in self.insertion_points.items() if name in names]):
            raise InputError(
                f"This method works on convolutional feature maps ({listing(names)}), and the "
                "backbone has none. Take a convolutional --backbone such as resnet18, or a "
                "method that works on images, such as mode-x."
            )
        return found

    def insert(self, point: InsertionPoint, module: nn.Module) -> None:
        """From now on the feature maps pass through `module`, in training and in the export."""
        self.inserted.append(module)
        self.inserted_at.append(point)
        point.attach(self.backbone, module)

    def freeze(self, modules: Iterable[nn.Module]) -> None:
        """From now on these parts of the backbone keep their weights and their statistics."""
        self._frozen += [module.requires_grad_(False).eval() for module in modules]

    def maps(self, images: Tensor, points: list[InsertionPoint]) -> list[Tensor]:
        """The feature maps at some insertion points, after any module inserted there."""
        return maps_at(self.backbone, points, lambda: self.features(images))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        norms = batch_norms(self.backbone) if self._settings.freeze_batch_norm else ()
        for module in [*self._frozen, *norms]:
            module.eval()
        return self

    def _frozen_modules(self, settings: ModelSettings, images: Tensor) -> list[nn.Module]:
        if settings.freeze_backbone:
            return [self.backbone]
        if not settings.freeze_stages:
            return []
        if isinstance(network := self.backbone, VisionTransformer):  # a stage is a quarter of it
            for embedding in network.parameters(recurse=False):
                embedding.requires_grad_(False)
            blocks = list(network.blocks)[: len(network.blocks) * settings.freeze_stages // 4]
            return [network.patch_embed, network.norm_pre, *blocks]
        if (last := self.insertion_points.get(f"stage{settings.freeze_stages}")) is None:
            raise InputError(
                f"The backbone has no stage {settings.freeze_stages} to freeze. "
                "Give a lower model.freeze_stages, or 0."
            )
        return modules_up_to(self.backbone, last, images)

    @torch.no_grad()
    def inherit(self, parent: "Parent", head: bool) -> None:
        """Take over a backbone, and with `head` the rows of the classes that both have."""
        other = parent.classifier
        self.backbone.load_state_dict(other.backbone.state_dict())
        self.mean.copy_(other.mean)
        self.std.copy_(other.std)
        for ours, theirs in parent.rows().items() if head else ():
            self.head.weight[ours] = other.head.weight[theirs]
            self.head.bias[ours] = other.head.bias[theirs]


@dataclass(frozen=True)
class Parent:
    """A trained classifier to start from, with its classes and the new run's."""

    classifier: Classifier
    theirs: Sequence[str]
    ours: Sequence[str]

    def rows(self) -> dict[int, int]:
        known = {name_key(name): row for row, name in enumerate(self.theirs)}
        keys = enumerate(map(name_key, self.ours))
        return {row: known[key] for row, key in keys if key in known}

    def new_classes(self) -> list[str]:
        known = self.rows()
        return [name for row, name in enumerate(self.ours) if row not in known]


def batch_norms(network: nn.Module) -> Iterator[_BatchNorm]:
    return (module for module in network.modules() if isinstance(module, _BatchNorm))


def build_classifier(
    name: str, size: tuple[int, int], classes: int, settings: ModelSettings
) -> Classifier:
    backbone = build_backbone(name, size, settings)
    try:
        classifier = Classifier(backbone, size, classes, settings)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} cannot take images of {size[0]}x{size[1]}: {str(error)[:200]}. "
            "Choose another --size."
        ) from error
    return classifier.to(memory_format=torch.channels_last).train()
