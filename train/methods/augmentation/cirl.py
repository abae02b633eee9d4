"""CIRL: features that an amplitude mix leaves alone, that are uncorrelated, and that all count."""

from itertools import chain

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Weight
from modekit.train.config.space import log_uniform, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.amplitude import AmplitudeMixing, AmplitudeOptions

_OFF_DIAGONAL = 0.005
_GUMBEL_TEMPERATURE = 0.5


class CIRLOptions(AmplitudeOptions):
    factorisation: Weight = Field(default=5, description="tau: the weight of that loss")
    kept: float = Field(
        default=308 / 512,
        gt=0,
        le=1,
        description="kappa: the part of the features that is superior",
    )
    mask_from: int = Field(default=6, ge=0, description="the epochs before the mask is used")


def factorisation_loss(clean: Tensor, mixed: Tensor) -> Tensor:
    """How far the correlations between the two views' features are from the identity."""
    first, second = ((each - each.mean(0)) / (each.std(0) + 1e-6) for each in (clean, mixed))
    correlations, size = first.T @ second / len(first), first.shape[1]
    diagonal = correlations.diagonal()
    others = (correlations.square().sum() - diagonal.square().sum()) / (size * (size - 1))
    return (diagonal - 1).square().mean() + _OFF_DIAGONAL * others


class Masker(nn.Module):
    """A soft choice of features: the largest value that each has in k Gumbel draws."""

    def __init__(self, features: int, draws: int) -> None:
        super().__init__()
        wide, self.draws = 4 * features, draws
        self.scores = nn.Sequential(
            *(nn.Dropout(), nn.Linear(features, wide), nn.BatchNorm1d(wide), nn.ReLU()),
            *(nn.Dropout(), nn.Linear(wide, wide), nn.BatchNorm1d(wide), nn.ReLU()),
            *(nn.Linear(wide, features), nn.BatchNorm1d(features, affine=False)),
        )

    def forward(self, features: Tensor) -> Tensor:
        draw, mask = self.scores(features), torch.zeros_like(features)
        for _ in range(self.draws):  # as in the authors' code, each draw is the next one's scores
            draw = F.gumbel_softmax(draw, _GUMBEL_TEMPERATURE)
            mask = mask.maximum(draw)
        return mask


class CIRL(AmplitudeMixing):
    paper = "Lv et al., Causality Inspired Representation Learning, CVPR 2022"
    Options = CIRLOptions
    space = {"mix": uniform(0.2, 1), "factorisation": log_uniform(1, 10), "kept": uniform(0.5, 0.9)}
    options: CIRLOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        features = self.classifier.head.in_features
        self.inferior_head = nn.Linear(features, setup.classes)
        self.masker = Masker(features, max(1, round(self.options.kept * features)))

    def optimizers(self) -> dict[str, Trained]:
        networks = chain(self.classifier.parameters(), self.inferior_head.parameters())
        return {MAIN: Trained(networks), "masker": Trained(self.masker.parameters())}

    def loss(self, batch: Batch) -> Losses:
        return self._objective(*self.views(batch), batch.epoch)

    def step(self, batch: Batch, update: Updater) -> Losses:
        images, labels = self.views(batch)
        losses = self._objective(images, labels, batch.epoch)
        update(losses["loss"])
        with torch.no_grad():
            features = self.classifier.features(images)
        superior, inferior = self._risks(features, labels, self.masker(features))
        update((superior - inferior) / 2, "masker")
        return losses

    def _objective(self, images: Tensor, labels: Tensor, epoch: int) -> Losses:
        features = self.classifier.features(images)
        with torch.no_grad():
            mask = self.masker(features) if epoch >= self.options.mask_from else None
        superior, inferior = self._risks(features, labels, mask)
        penalty = factorisation_loss(*map(gathered, features.chunk(2)))
        loss = (superior + inferior) / 2 + self.options.factorisation * self.ramp(epoch) * penalty
        return {"loss": loss, "risk": superior, "factorisation": penalty}

    def _risks(
        self, features: Tensor, labels: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kept, rest = (features,) * 2 if mask is None else (features * mask, features * (1 - mask))
        superior = F.cross_entropy(self.classifier.logits(kept), labels)
        return superior, F.cross_entropy(self.inferior_head(rest), labels)
