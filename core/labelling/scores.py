"""What a site's labels say of a model, and whether that leaves it in doubt there."""

from dataclasses import dataclass, field

import numpy as np

from modekit.core.card import Card
from modekit.core.scores import ClassScore, Interval, class_scores, clopper_pearson, mostly_missed

_MOST_DROP, _MOST_POSSIBLE_DROP = 0.05, 0.2
_LEVEL_FOR_FOLDS = 0.985


@dataclass(frozen=True)
class SiteScore:
    """What a card knows of the site that its model was adapted to. Without labels that is its name.

    The `labels` were scored by models that had not learned them. The `interval` is at 95%, and is
    None unless they were drawn at random. `in_doubt` is as for the function.
    """

    name: str
    labels: int = 0
    accuracy: float | None = None
    interval: Interval | None = None
    per_class: dict[str, ClassScore] = field(default_factory=dict)
    in_doubt: bool = True

    @classmethod
    def of(cls, card: Card) -> "SiteScore | None":
        if not (site := card.site):
            return None
        if not site.labels:
            return cls(site.name)
        labels, predicted = np.array(site.labels), np.array(site.predicted)
        hits, scores = (
            int((labels == predicted).sum()),
            class_scores(predicted, labels, card.classes),
        )
        interval = (
            interval_with(hits, len(labels), site.skipped, site.out_of_fold)
            if site.random
            else None
        )
        doubt = in_doubt(hits / len(labels), interval, scores, site.source_accuracy)
        return cls(site.name, len(labels), hits / len(labels), interval, scores, doubt)


def interval_with(hits: int, labelled: int, skipped: int, folds: bool = False) -> Interval:
    """At 95%. Skipped images count as wrong at the lower end, and as right at the upper.

    The `folds` of a cross-validation share their labels, so their scores vary more than
    independent ones do. Their interval is therefore taken at a higher level.
    """
    asked, level = labelled + skipped, _LEVEL_FOR_FOLDS if folds else 0.95
    return clopper_pearson(hits, asked, level)[0], clopper_pearson(hits + skipped, asked, level)[1]


def in_doubt(
    accuracy: float,
    interval: Interval | None,
    per_class: dict[str, ClassScore],
    reference: float | None,
) -> bool:
    """Unless random labels show about the `reference` accuracy, and no class is mostly missed."""
    if interval is None or reference is None or mostly_missed(per_class):
        return True
    return reference - accuracy > _MOST_DROP or reference - interval[0] > _MOST_POSSIBLE_DROP
