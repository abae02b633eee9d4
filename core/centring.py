"""The features of a model's sources, and a head on them that is moved to a site's mean.

Much of what a new site does to a model is one shift of all its features. A head that is fitted with
each source's own shift taken off, and is then centred on the site, judges the model there and
adapts it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from modekit.core.errors import InputError
from modekit.core.files import StrPath, replacing
from modekit.core.linear import calibrate, one_hot, ridge
from modekit.core.model import Features
from modekit.core.run import Run
from modekit.core.sampling import in_turns
from modekit.core.scores import Floats, Integers

SHIFTED = 0.1  # of `shift`: a source's own images stay near 0, and other sites lie above 0.3

_TRAINING_IMAGES, _IMAGES_A_CLASS, _MOST_IMAGES, _VALIDATION_IMAGES = 1000, 5, 5000, 300
_LEAST_SCALE = 0.2  # of the mean, so that a nearly constant feature is not blown up
_LEAST_SOURCE_IMAGES = 10


@dataclass(frozen=True)
class SourceFeatures:
    """A sample of the sources' images. The model did not learn those that `validate`."""

    features: Features
    labels: Integers
    domains: Integers
    validate: NDArray[np.bool_]

    def __getitem__(self, which: Integers | NDArray[np.bool_]) -> Self:
        return type(self)(*(column[which] for column in vars(self).values()))

    def store(self, run: Run) -> None:
        with replacing(run / Run.FEATURES) as partial:
            np.savez(partial, **vars(self))

    @classmethod
    def stored(cls, run: Run) -> Self | None:
        if not (path := run / Run.FEATURES).is_file():
            return None
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return cls(**arrays)
        except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
            raise InputError(
                f"{path} is damaged. Delete it, and the sources' images are encoded again."
            ) from error


def sample_rows(labels: Integers, domains: Integers, validate: NDArray[np.bool_]) -> Integers:
    """The images whose features are worth having, taken in turn from each class of each source."""
    rows = in_turns(labels, domains, validate)
    count = np.clip(_IMAGES_A_CLASS * (labels.max() + 1), _TRAINING_IMAGES, _MOST_IMAGES)
    return np.union1d(rows[~validate[rows]][:count], rows[validate[rows]][:_VALIDATION_IMAGES])


def source_features(model: object, data: StrPath | None = None) -> SourceFeatures | None:
    """None for an ONNX file, and for a run that stored none and whose images are gone."""
    own = getattr(model, "source_features", None)
    return own(data) if own else None


def floored(spread: Floats) -> Floats:
    """Divisors that standardise features of these deviations, to a mean square length of 1."""
    scale = spread + _LEAST_SCALE * spread.mean() + 1e-12
    return scale * (np.linalg.norm(spread / scale) or 1)


class Centring:
    """A ridge regression on standardised features, of which each source's offset was taken off.

    The offsets come from an additive model of source and class, so an uneven mix of classes does
    not enter them. `accuracy` is that of the head on the validation images.
    """

    def __init__(self, sources: SourceFeatures, classes: int) -> None:
        self.sources, self._classes = sources, classes
        domains = np.unique(sources.domains, return_inverse=True)[1]
        present, labels = np.unique(sources.labels, return_inverse=True)
        of_domain = one_hot(domains, domains.max() + 1)
        of_class = one_hot(labels, len(present)) - 1 / len(present)
        effects = np.linalg.lstsq(np.hstack([of_domain, of_class]), sources.features, 1e-5)[0]
        offsets = effects[: of_domain.shape[1]]
        self._centred, self._mean = sources.features - offsets[domains], offsets[domains].mean(0)
        self._class_means = np.zeros((classes, len(self._mean)), np.float32)
        self._class_means[present] = effects[len(offsets) :]
        self.scale = floored(self._centred.std(axis=0))

    @cached_property
    def _fitted(self) -> tuple[Floats, float]:
        """The calibrated weights, which learned all the images, and the accuracy without some."""
        validate, labels = self.sources.validate, self.sources.labels
        logits = self._centred[validate] @ self._ridge(~validate)
        weights = self._ridge(np.ones_like(validate)) / calibrate([logits], [labels[validate]])[0]
        return weights, float((logits.argmax(axis=1) == labels[validate]).mean())

    @property
    def accuracy(self) -> float:
        return self._fitted[1]

    def _ridge(self, rows: NDArray[np.bool_]) -> Floats:
        labels, inputs = self.sources.labels[rows], self._centred[rows] / self.scale
        counts = np.bincount(labels)
        roots = np.sqrt(len(labels) / np.count_nonzero(counts) / counts[labels])[:, None]
        targets = one_hot(labels, self._classes) - 1 / self._classes
        weights = ridge(roots * inputs, roots * targets, 1)
        return (weights / self.scale[:, None]).astype(np.float32)

    def head(self, site: Features, share: float = 1, mix: Floats | None = None) -> Floats:
        """Centred a `share` of the way from the sources' mean to the site's.

        The site's mean is taken to be that of even classes, or of this `mix` of them.
        """
        centre = site.mean(axis=0) - (0 if mix is None else mix @ self._class_means)
        weights = self._fitted[0]
        return np.vstack([weights, -(share * centre + (1 - share) * self._mean) @ weights])

    def spread(self, site: Features) -> float:
        """The part of the site's variance that lies between classes, over that of the sources."""

        def part(features: Floats) -> float:
            whole = (features / self.scale).var(axis=0).sum()
            return float((features @ self._fitted[0]).var(axis=0).sum() / max(whole, 1e-12))

        return part(site) / max(part(self._centred), 1e-12)

    def shift(self, site: Features, references: SourceFeatures | None = None) -> float:
        """The squared distance from the site's mean to the nearest source's, over its variance.

        What another mix of classes would explain is left out, and so is what chance gives.
        """
        known, shifts = references or self.sources, []
        sizes = np.bincount(known.domains)
        for domain in np.flatnonzero(sizes >= min(_LEAST_SOURCE_IMAGES, sizes.max())):
            own = known[known.domains == domain]
            inputs, labels = own.features / self.scale, np.unique(own.labels, True, True)[2]
            means = np.stack([inputs[labels == k].mean(axis=0) for k in range(labels.max() + 1)])
            axes = np.linalg.svd(means - means.mean(axis=0), False)[2][: len(means) - 1]
            gap = (site / self.scale).mean(axis=0) - inputs.mean(axis=0)
            both = np.vstack([gap, inputs - means[labels]])
            squares = ((both - both @ axes.T @ axes) ** 2).sum(axis=1)
            chance = 2 / len(site) + 2 / len(inputs)  # twice its mean
            shifts.append(squares[0] / max(squares[1:].mean(), 1e-12) - chance)
        return max(0.0, float(min(shifts)))
