"""A batch as one part for each domain, for methods that take a pass or a gradient on each."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from modekit.core.errors import InputError
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Method, Setup
from modekit.train.hardware import distributed
from modekit.train.methods.shared.domains import BALANCED


@dataclass(frozen=True)
class DomainPart:
    """A domain's images. Where the batch has too few, others fill in with a weight of 0."""

    images: Tensor
    labels: Tensor
    weights: Tensor

    def risk(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.labels, reduction="none") @ self.weights


class ByDomain(Method):
    defaults = BALANCED
    needs_domains = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, least = setup.settings, 2 * setup.domains * distributed.world_size()
        size = setup.domains * (settings.batch_per_domain or 0) or settings.batch_size
        if settings.data.balance not in ("domains", "both") or size < least:
            raise InputError(
                f"{settings.method} needs images of every source in each batch: data.balance of "
                f"domains or both, and a --batch-size of {least} or more."
            )
        self._seed = settings.seed

    def parts(self, batch: Batch) -> list[DomainPart]:
        """Parts of one size, so that no shape depends on the data. A few images may stay out."""
        images, labels, domains = map(
            distributed.gathered, (batch.images, batch.labels, batch.domains)
        )
        processes = distributed.world_size()
        size = len(images) // (self.domains * processes) * processes
        members = F.one_hot(domains, self.domains).T.float()
        rows = members.argsort(dim=1, descending=True, stable=True)[:, :size]
        weights = processes * F.normalize(members.gather(1, rows), p=1)
        own = slice(distributed.rank(), None, processes)
        return [
            DomainPart(images[row], labels[row], weight)
            for row, weight in zip(rows[:, own], weights[:, own], strict=True)
        ]

    def shuffled_domains(self, step: int) -> list[int]:
        """An order that all processes share."""
        return np.random.default_rng([self._seed, step]).permutation(self.domains).tolist()
