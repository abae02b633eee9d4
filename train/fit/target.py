"""Scoring a model on the held-out domain. Nothing in training reads these figures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from modekit.core.data.dataset import DomainDataset
from modekit.core.evaluation import images_to_score, predict_labelled, unseen
from modekit.core.lineage import Lineage
from modekit.core.loading import keys_of
from modekit.core.model import Model
from modekit.core.predictions import Predictions
from modekit.core.run import Run
from modekit.train.data.sources import Sources

Scored = Literal["kept", "last", "every"]  # which checkpoints are scored, beside the kept one

_ORACLE_SHARE = 0.2
_MANY_IMAGES, _MANY_SHARE = 20, 0.1


class Checkpoint(BaseModel):
    """`validation` weighs the sources equally. The others are on the target's 80% and 20%.

    `balanced` is the balanced accuracy on the 80%. Sweeps of format 1 lack it.
    """

    step: int
    validation: float
    reported: float
    oracle: float
    balanced: float | None = None


class Checkpoints(BaseModel):
    """`checkpoints.json`."""

    checkpoints: list[Checkpoint]
    seconds: float
    hardware: str


@dataclass(frozen=True)
class Target:
    """The `seed` decides DomainBed's two parts: 80% to report on, and the rest for its oracle."""

    images: DomainDataset
    run: Run
    seed: int
    scored: Scored
    copies: Callable[[], Lineage] = Lineage

    def predict(self, model: Model) -> Predictions:
        """Without the copies of images that the run has seen."""
        found, frame = predict_labelled(model, images_to_score(self.images)), model.card.frame
        seen = (Lineage.of_run(self.run, frame) + self.copies()).has_seen(found.keys, frame)
        return unseen(found, seen, f"the target {self.images.domain_names[0]}")

    def scores(self, found: Predictions) -> dict[str, float]:
        shuffled = np.random.default_rng(self.seed).permutation(len(found))
        cut = int(_ORACLE_SHARE * len(found))
        reported, oracle = found[shuffled[cut:]], found[shuffled[: max(1, cut)]]
        scores = {"reported": reported.accuracy, "oracle": oracle.accuracy}
        return scores | {"balanced": reported.balanced_accuracy}


def why_not_unseen(target: DomainDataset, inherited: Lineage, sources: Sources) -> str | None:
    """A few copies of the target's images, or those that the sources have too, do not count."""
    if not inherited:
        return None
    [name], frame = target.domain_names, sources.frame
    keys = keys_of(map(target.path, range(len(target))), frame)
    if inherited.was_adapted_to(keys, frame):
        return f"A parent or a teacher was adapted to {name}"
    seen = inherited.has_seen(keys, frame) & ~np.isin(keys["digest"], sources.digests)
    if inherited.has_name(name) or seen.sum() >= min(_MANY_IMAGES, _MANY_SHARE * len(keys)):
        return f"A parent or a teacher learned from {name}"
    return None
