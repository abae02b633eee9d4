"""Finding the families that take away what the classes differ in."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from modekit.core.console import log
from modekit.core.errors import listing
from modekit.core.scores import group_accuracies
from modekit.train.data.examples import Batch
from modekit.train.models.classifier import Classifier
from modekit.train.models.folding import folded_for_eval
from modekit.train.styles.families.explorer import FamilyExplorer

_LEAST_IMAGES, _IMAGES = 32, 128
_LEAST_LEAD = 0.25  # of the clean accuracy over chance, below which nothing can be told
_LEAST_KEPT, _CLEARLY_KEPT = 0.25, 0.6  # of that lead


@torch.no_grad()
def warn_of_unlearnable(
    explorer: FamilyExplorer, classifier: Classifier, validation: Iterator[Batch]
) -> None:
    """Name each family that at its full strength leaves the validation accuracy near chance.

    To save time, a family that clearly keeps the accuracy is not scored on further images.
    """
    labels: list[int] = []
    plain: list[bool] = []
    suspects = {name: list[bool]() for name in explorer.names}

    def hits(images: Tensor, batch: Batch) -> list[bool]:
        return (classifier(images).argmax(1) == batch.labels).tolist()

    def balanced(right: list[bool]) -> float:
        return float(group_accuracies(np.array(right), np.array(labels)).mean())

    def below(share: float) -> dict[str, list[bool]]:
        """The suspects that keep less than this `share` of the clean lead over chance."""
        bar = share * balanced(plain) + (1 - share) / len(set(labels))
        return {name: right for name, right in suspects.items() if balanced(right) <= bar}

    with folded_for_eval(classifier):
        for batch in validation:
            labels += batch.labels.tolist()
            plain += hits(batch.images, batch)
            providers = batch.images.roll(1, dims=0)
            for name, right in suspects.items():
                view = explorer.restyle(explorer.names.index(name), batch.images, providers, 1)
                right += hits(view, batch)
            if len(labels) >= _LEAST_IMAGES:
                suspects = below(_CLEARLY_KEPT)
            if len(labels) >= _IMAGES or not suspects:
                break
    clean, chance = balanced(plain), 1 / len(set(labels))
    lost = [f"{name} ({balanced(right):.0%})" for name, right in below(_LEAST_KEPT).items()]
    if lost and clean - chance >= _LEAST_LEAD:
        log.warning(
            "The validation accuracy falls from %.0f%% to near chance in the styles of %s. If the "
            "classes differ in colour or texture, train with --set keep=colour or keep=texture",
            *(100 * clean, listing(lost)),
        )
