"""A model as its own referee: its predictions again, with the site's mean taken off."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from modekit.core.centring import Centring
from modekit.core.linear import logits_of
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats
from modekit.theory.diagnosis.estimators import Calibration, logarithms


@dataclass(frozen=True)
class SecondOpinion:
    """Two readings of a site, as probabilities for each image.

    `centred` takes the site to have all classes, and any lean of the predictions for the model's
    fault. `plain` takes the lean for the site's true mix.
    """

    centred: Floats
    plain: Floats

    @classmethod
    def of(
        cls, found: Predictions, calibration: Calibration, centring: Centring | None
    ) -> "SecondOpinion":
        """Without the sources' features it centres the logits, which a linear head's are."""
        if centring and found.features is not None:
            heads = (centring.head(found.features, share) for share in (1, 0))
            return cls(*(softmax(logits_of(head, found.features), axis=1) for head in heads))
        plain = calibration.applied(found.probabilities)
        logits, usual = logarithms(plain), logarithms(calibration.probabilities).mean(axis=0)
        return cls(softmax(logits - logits.mean(axis=0) + usual, axis=1), plain)

    def beliefs(self, found: Predictions) -> tuple[float, float]:
        """How often the model is right: by the centred reading, and at the most hopeful."""
        own, agrees = (np.arange(len(found)), found.predicted), self.centred.argmax(axis=1)
        hopeful = max(self.plain[own].mean(), (agrees == found.predicted).mean())
        return float(self.centred[own].mean()), float(hopeful)
