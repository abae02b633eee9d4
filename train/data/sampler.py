"""Which images each step trains on."""

from collections.abc import Iterator

import numpy as np

from modekit.core.scores import Floats, Integers


def balancing_weights(labels: Integers, domains: Integers, balance: str) -> Floats:
    """Each image's share of the draws."""
    strata, sizes = _strata(labels, domains, balance)
    return 1 / sizes[strata] / len(sizes)


def _strata(labels: Integers, domains: Integers, balance: str) -> tuple[Integers, Integers]:
    """Each image's stratum, and each stratum's size."""
    keys = {
        "none": np.zeros_like(labels),
        "domains": domains,
        "classes": labels,
        "both": domains * (np.ptp(labels) + 1) + labels,
    }[balance]
    return np.unique(keys, return_inverse=True, return_counts=True)[1:]


class Sampler:
    """Batches as a function of the step alone, so that resuming needs no state.

    The images form strata: one, or one for each domain, class, or pair of both. Unlabelled
    images count as a class.
    Draws take turns among the strata, and each stratum is shuffled anew when it runs out.
    """

    def __init__(
        self, labels: Integers, domains: Integers, balance: str, batch_size: int, seed: int
    ) -> None:
        strata, sizes = _strata(labels, domains, balance)
        self._members = np.split(np.argsort(strata, kind="stable"), np.cumsum(sizes)[:-1])
        self._shuffles: dict[int, tuple[int, Integers]] = {}
        self._seed = seed
        self.batch_size = batch_size
        self.domain_weights = np.bincount(domains, balancing_weights(labels, domains, balance))

    def rows(self, step: int) -> Integers:
        before, after = (self._drawn(steps * self.batch_size) for steps in (step, step + 1))
        parts = [
            part
            for stratum in np.flatnonzero(after > before).tolist()
            for part in self._stretch(stratum, before[stratum], after[stratum])
        ]
        generator = np.random.default_rng([self._seed, len(self._members) + 1, step])
        return generator.permutation(np.concatenate(parts))

    def _drawn(self, draws: int) -> Integers:
        """How many of the first draws go to each stratum."""
        count = len(self._members)
        turn, seat = divmod(draws, count)
        drawn = np.full(count, turn)
        drawn[self._shuffle(count, turn, count)[:seat]] += 1
        return drawn

    def _stretch(self, stratum: int, start: int, stop: int) -> Iterator[Integers]:
        members = self._members[stratum]
        for cycle in range(start // len(members), (stop - 1) // len(members) + 1):
            first = cycle * len(members)
            order = self._shuffle(stratum, cycle, len(members))
            yield members[order[max(0, start - first) : stop - first]]

    def _shuffle(self, stream: int, cycle: int, size: int) -> Integers:
        if stream not in self._shuffles or self._shuffles[stream][0] != cycle:
            generator = np.random.default_rng([self._seed, stream, cycle])
            self._shuffles[stream] = cycle, generator.permutation(size)
        return self._shuffles[stream][1]
