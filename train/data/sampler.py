"""Which images each step trains on."""

import numpy as np

from modekit.core.scores import Integers
from modekit.train.settings import Balance


class Sampler:
    """Batches as a function of the step alone, so that resuming needs no state.

    The images are dealt into strata: one, or one for each domain, class, or pair of both.
    Draws take turns among the strata, and each stratum is shuffled anew when it runs out.
    """

    def __init__(
        self, labels: Integers, domains: Integers, balance: Balance, batch_size: int, seed: int
    ) -> None:
        keys = {
            "none": np.zeros_like(labels),
            "domains": domains,
            "classes": labels,
            "both": domains * (labels.max() + 1) + labels,
        }[balance]
        _, strata, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        self._members = np.split(np.argsort(strata, kind="stable"), np.cumsum(sizes)[:-1])
        self._shuffles: dict[int, tuple[int, Integers]] = {}
        self._seed = seed
        self.batch_size = batch_size
        self.domain_weights = np.bincount(domains, 1 / sizes[strata]) / len(sizes)

    def rows(self, step: int) -> Integers:
        rows = []
        count = len(self._members)
        for draw in range(step * self.batch_size, (step + 1) * self.batch_size):
            turn, seat = divmod(draw, count)
            stratum = int(self._shuffle(count, turn, count)[seat]) if count > 1 else 0
            members = self._members[stratum]
            cycle, position = divmod(turn, len(members))
            rows.append(members[self._shuffle(stratum, cycle, len(members))[position]])
        return np.random.default_rng([self._seed, count + 1, step]).permutation(rows)

    def _shuffle(self, stream: int, cycle: int, size: int) -> Integers:
        if stream not in self._shuffles or self._shuffles[stream][0] != cycle:
            generator = np.random.default_rng([self._seed, stream, cycle])
            self._shuffles[stream] = cycle, generator.permutation(size)
        return self._shuffles[stream][1]
