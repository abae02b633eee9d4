"""Scoring a model on the held-out domain. Nothing in training reads these figures."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError, listing
from modekit.core.evaluation import images_to_score, predict_labelled
from modekit.core.loading import digest
from modekit.core.model import Model

_ORACLE_SHARE = 0.2


@dataclass(frozen=True)
class TargetScore:
    """DomainBed's protocol reports on 80% of the target, and its oracle selects on the rest.

    `copies` counts the source images among the target's.
    """

    whole: float
    reported: float
    oracle: float
    copies: int
    images: int


def score_target(
    model: Model, target: DomainDataset, sources: NDArray[np.uint64], seed: int
) -> TargetScore:
    """`sources` are the digests of the source images, and `seed` decides the two parts."""
    known, copies = set(sources.tolist()), list[bool]()
    predictions = predict_labelled(
        model,
        images_to_score(target),
        lambda images: copies.extend(digest(image) in known for image in images),
    )
    shuffled = np.random.default_rng(seed).permutation(predictions.correct)
    cut = int(_ORACLE_SHARE * len(shuffled))
    reported, oracle = shuffled[cut:].mean(), shuffled[: max(1, cut)].mean()
    return TargetScore(
        predictions.accuracy, float(reported), float(oracle), sum(copies), len(shuffled)
    )


def try_to_score(
    model: Model, target: DomainDataset, sources: NDArray[np.uint64], seed: int
) -> TargetScore | None:
    try:
        score = score_target(model, target, sources, seed)
    except InputError as error:  # the training is worth keeping all the same
        log.warning("The target was not scored. %s", error)
        return None
    if sites := model.card.adapted_to:
        log.warning(
            "A parent or a teacher was adapted to %s, so that is not unseen", listing(sites)
        )
    if score.copies:
        log.warning(
            "%d of the target's images are also in the sources, which flatters its accuracy. "
            "'modekit check' lists them",
            score.copies,
        )
    return score
