"""MODE (Eq. 11): train on each image, and on the hardest style that a search finds for it."""

from collections.abc import Callable
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from modekit.core.errors import InputError
from modekit.train.config.settings import Fraction
from modekit.train.config.space import choice, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.methods.shared.domains import reweighted_risk
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.fourier import FourierStyle
from modekit.train.styles.mechanism import StyleMechanism
from modekit.train.styles.search import Found


class ModeOptions(SearchOptions):
    beta: Fraction = Field(default=0.3, description="the weight of the explored images in the loss")
    share: float = Field(default=1, gt=0, le=1, description="the part of a batch that is explored")
    domain_weights: Literal["fixed", "learned"] = Field(
        default="fixed", description="lambda: as the images are sampled, or learned as in GroupDRO"
    )
    weight_step: float = Field(
        default=0.01, gt=0, description="the step size of learned domain weights"
    )

    @model_validator(mode="after")
    def _weights_need_labels(self) -> Self:
        if self.domain_weights == "learned" and not self.domain_labels:
            raise ValueError("domain_weights=learned needs domain_labels=true")
        return self


def shares(size: int, share: float) -> tuple[int, int]:
    """How many of a batch's first images are explored, and how many of its last stay clean.

    Up to a half, explored images replace clean ones, so the update costs no more than ERM's.
    """
    explored = max(1, round(share * size))
    return explored, max(size - explored, explored)


class Mode(Method):
    paper = "Dai et al., Moderately Distributional Exploration for Domain Generalization, ICML 2023"
    space = {"beta": uniform(0.1, 0.7), "providers": choice(2, 4, 8)}
    takes_mechanism = True
    options: ModeOptions
    log_weights: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.options.domain_weights == "learned" and setup.domains < 2:
            raise InputError("domain_weights=learned needs two source domains or more.")
        self.explorer = self.build_explorer(setup)
        self.register_buffer("log_weights", torch.zeros(setup.domains))

    def build_explorer(self, setup: Setup) -> Explorer:
        mechanism = self.build_mechanism(setup) if setup.mechanism is None else setup.mechanism
        return Explorer(mechanism, self.options, setup.size, setup.domains)

    def build_mechanism(self, setup: Setup) -> StyleMechanism:
        return FourierStyle(setup.size)

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        self.explorer.prepare(sample)

    def loss(self, batch: Batch) -> Losses:
        explored, clean = shares(len(batch.images), self.options.share)
        palette = self.explorer.palette(batch.images, batch.domains, explored)
        found = self.explorer.search(self.classifier, palette, batch.labels[:explored])
        del palette  # its spectra need not outlive the search

        # One pass for both kinds, so that they share the statistics of batch normalisation.
        logits = self.classifier(torch.cat([found.images, batch.images[-clean:]]))
        return self.objective(batch, found, *logits.split([explored, clean]))

    def objective(self, batch: Batch, found: Found, explored: Tensor, clean: Tensor) -> Losses:
        """From the logits of the batch's first images, `explored`, and of its last, `clean`."""
        labels = torch.cat([batch.labels[: len(explored)], batch.labels[-len(clean) :]])
        losses = F.cross_entropy(torch.cat([explored, clean]), labels, reduction="none")
        explored_loss = losses[: len(explored)].mean()
        clean_loss = self._clean_risk(losses[len(explored) :], batch.domains[-len(clean) :])
        loss = (1 - self.options.beta) * clean_loss + self.options.beta * explored_loss
        return {"loss": loss, "clean_loss": clean_loss, "explored_loss": explored_loss}

    def explored_weight(self) -> float:
        return self.options.beta

    def learned_domain_weights(self) -> Tensor | None:
        return self.log_weights.softmax(0) if self.options.domain_weights == "learned" else None

    def _clean_risk(self, losses: Tensor, domains: Tensor) -> Tensor:
        if self.options.domain_weights == "fixed":
            return losses.mean()
        return reweighted_risk(losses, domains, self.log_weights, self.options.weight_step)
