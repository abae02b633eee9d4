"""Finding the families that take away what the classes differ in."""

from collections.abc import Iterator

import numpy as np
import torch

from modekit.core.console import log
from modekit.core.errors import listing
from modekit.core.scores import group_accuracies
from modekit.train.data.examples import Batch
from modekit.train.models.classifier import Classifier
from modekit.train.models.folding import folded_for_eval
from modekit.train.styles.families.explorer import FamilyExplorer

_IMAGES = 64
_LEAST_LEAD = 0.25  # of the clean accuracy over chance, below which nothing can be told
_LEAST_KEPT = 0.25  # of that lead


@torch.no_grad()
def warn_of_unlearnable(
    explorer: FamilyExplorer, classifier: Classifier, validation: Iterator[Batch]
) -> None:
    """Name each family that at its full strength leaves the validation accuracy near chance."""
    labels, correct = [], []
    with folded_for_eval(classifier):
        for batch in validation:
            providers = batch.images.roll(1, dims=0)
            styles = range(len(explorer.names))
            views = [
                batch.images,
                *(explorer.restyle(n, batch.images, providers, 1) for n in styles),
            ]
            labels += batch.labels.tolist()
            correct.append(torch.stack([classifier(v).argmax(1) == batch.labels for v in views]))
            if len(labels) >= _IMAGES:
                break
    rows = torch.cat(correct, dim=1).cpu().numpy()
    clean, *restyled = (group_accuracies(row, np.array(labels)).mean() for row in rows)
    chance = 1 / len(set(labels))
    lost = [
        f"{name} ({accuracy:.0%})"
        for name, accuracy in zip(explorer.names, restyled, strict=True)
        if accuracy - chance < _LEAST_KEPT * (clean - chance)
    ]
    if lost and clean - chance >= _LEAST_LEAD:
        log.warning(
            "The validation accuracy falls from %.0f%% to near chance in the styles of %s. If the "
            "classes differ in colour or texture, train with --set keep=colour or keep=texture",
            *(100 * clean, listing(lost)),
        )
