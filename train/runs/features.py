"""The features of a run's own images."""

from collections.abc import Callable

import numpy as np

from modekit.core.centring import SourceFeatures, sample_rows
from modekit.core.console import Bar
from modekit.core.images import Pixels
from modekit.core.model import Features, Model, outputs_of
from modekit.core.sampling import in_turns
from modekit.core.scores import Integers
from modekit.train.runs.images import RunImages


def balanced_sample(images: RunImages, rows: Integers, count: int) -> Integers:
    """Up to `count` rows, taken in turn from each class of each source, so rare ones are whole."""
    return np.sort(rows[in_turns(images.labels[rows], images.domains[rows])[:count]])


def encode_sources(model: Model, images: RunImages) -> SourceFeatures:
    validate = np.isin(images.rows, images.validation)
    some = sample_rows(images.labels[images.rows], images.domains[images.rows], validate)
    rows = images.rows[some]
    features = features_of(lambda x: np.asarray(outputs_of(model, x).features), images, rows)
    return SourceFeatures(features, images.labels[rows], images.domains[rows], validate[some])


def features_of(
    encode: Callable[[Pixels], Features], images: RunImages, rows: Integers
) -> Features:
    parts = []
    with Bar("Encoding the sources' images", len(rows)) as bar:
        for batch in images.batches(rows):
            parts.append(encode(batch))
            bar.advance(len(batch))
    return np.concatenate(parts)
