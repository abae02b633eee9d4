"""`--recall` and `--cost`: what was asked for, and the labelled images that decide it."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import floor, inf

import numpy as np

from modekit.core.card import Card, OperatingPoint
from modekit.core.console import log
from modekit.core.data.names import name_key
from modekit.core.errors import InputError, unknown
from modekit.core.evaluation import operating_point as points
from modekit.core.predictions import Predictions
from modekit.core.scores import Integers
from modekit.core.site_predictions import SitePredictions

ByClass = Mapping[str, float] | None

_FEWEST_IMAGES = 10
_ENOUGH_IMAGES = 500


@dataclass(frozen=True)
class Goal:
    """A `recall` or a `cost` for the class of this `name`, whose number is `label`."""

    name: str
    label: int
    recall: float | None
    cost: float | None

    @classmethod
    def of(cls, recall: ByClass, cost: ByClass, classes: tuple[str, ...]) -> "Goal | None":
        if recall and cost:
            raise InputError("--recall and --cost each choose the threshold. Give one of them.")
        if not (given := recall or cost):
            return None
        flag = "--recall" if recall else "--cost"
        if not isinstance(given, Mapping) or len(given) > 1:
            raise InputError(f"{flag} takes one class and its number, not {given}.")
        [(name, value)] = given.items()
        labels = {name_key(each): label for label, each in enumerate(classes)}
        if (label := labels.get(name_key(str(name)))) is None:
            raise unknown("class", str(name), classes)
        if recall and value == 1:
            raise InputError(
                "No number of images can assure a recall of 1, short of flagging every image. "
                f"0.99 takes {points.images_needed(0.99)} labelled images of {classes[label]}."
            )
        if recall and not 0 < value < 1:
            raise InputError(f"--recall is a fraction between 0 and 1, such as 0.95, not {value}.")
        if not 0 < value < inf:
            raise InputError(f"--cost is the false alarms that a miss is worth, not {value}.")
        return cls(classes[label], label, value if recall else None, value if cost else None)

    @property
    def needed(self) -> int:
        return points.images_needed(self.recall) if self.recall else _FEWEST_IMAGES

    def reach(self, labels: Integers) -> int:
        """How many of these images, from the first on, hold plenty of the class."""
        places = np.flatnonzero(labels == self.label)[: max(_ENOUGH_IMAGES, 4 * self.needed)]
        return int(places[-1]) + 1 if len(places) else 0

    def require_enough(self, labels: Integers, site: str | None) -> None:
        own = int((labels == self.label).sum())
        images = f"labelled images of {site}" if site else "validation images"
        remedy = "Label more at the site, and give them to 'adapt --labels' or to --labelled."
        if own < self.needed:
            asked = f"A recall of {self.recall:g}" if self.recall else "--cost"
            total = f" At this rate that is about {round(self.needed * len(labels) / own)} in all."
            most = floor(100 * points.assured_recall(own)) / 100 if self.recall else 0
            raise InputError(
                f"{asked} takes {self.needed} images of {self.name}, and the {len(labels)} "
                f"{images} have {own}.{total if own else ''} {remedy}"
                + (f" These assure a recall of {most:g} at most." if most else "")
            )
        if len(labels) - own < _FEWEST_IMAGES:
            raise InputError(
                f"To count the false alarms takes {_FEWEST_IMAGES} images that are not "
                f"{self.name}, and the {images} have {len(labels) - own}. {remedy}"
            )

    def require_fit(self, stored: SitePredictions, same_answers: bool) -> None:
        """Whether an adapted run's predictions can choose the threshold of this file."""
        if not same_answers:
            raise InputError(
                f"int8 and --pixel-range change the probabilities, so the run's predictions for "
                f"{stored.site} do not hold for this file. Give --labelled other images of the "
                "site, or leave that option out."
            )
        if not stored.random:
            log.warning(
                "'modekit label' did not draw the labelled images of %s. The threshold holds at "
                "the site only if you drew them at random",
                stored.site,
            )

    def choose(
        self, card: Card, found: Predictions, site: str | None
    ) -> tuple[Card, points.PointScores]:
        """The card with the rule, and what it does on the images of the `site`, or the sources."""
        self.require_enough(found.labels, site)
        scores, own = found.probabilities[:, self.label], found.labels == self.label
        if self.recall:
            threshold = points.threshold_for_recall(self.recall, scores[own], scores[~own])
        else:
            assert self.cost
            threshold = points.threshold_for_cost(self.cost, scores[own], scores[~own])
        rule = OperatingPoint(
            label=self.name,
            threshold=threshold,
            recall=self.recall,
            confidence=1 - points.RISK if self.recall else None,
            cost=self.cost,
            site=site,
        )
        card = card.with_rules(operating_point=rule)
        result = points.point_scores(rule, self.label, found.decided(card))
        if result.useless:
            log.warning(
                "The rule is useless: it flags %.0f%% of the images that are not %s",
                *(100 * (result.false_alarms or 0), self.name),
            )
        return card, result
