"""Comparing an ONNX file, in ONNX Runtime, with the torch model that it came from."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from modekit.core.console import Bar
from modekit.core.images import Frame, Pixels, load_image
from modekit.core.model import Probabilities
from modekit.core.scores import Floats
from modekit.export.novelty import Novelty
from modekit.infer import Predictor
from modekit.train.runs.load import TrainedModel


@dataclass(frozen=True)
class Comparison:
    """`novelty_shifts` are the file's scores less the model's, and empty without such an output.

    `embedding_difference` is the largest, as a share of the largest value in its batch.
    """

    reference: Probabilities
    exported: Probabilities
    difference_alone: float
    novelty_shifts: Floats
    embedding_difference: float = 0

    @property
    def difference(self) -> float:
        return max(float(np.abs(self.reference - self.exported).max()), self.difference_alone)

    @property
    def agreement(self) -> float:
        return float((self.reference.argmax(axis=1) == self.exported.argmax(axis=1)).mean())


def compare(
    model: TrainedModel, novelty: Novelty | None, file: Path, batches: Iterable[Pixels], images: int
) -> Comparison:
    """Both models on the same images. The file also sees some of them in batches of one."""
    predictor = Predictor(file, device="cpu")
    reference, exported, shifts, alone, apart = [], [], list[float](), 0.0, 0.0
    with Bar("Verifying", images) as bar:
        for batch in batches:
            expected, found = model.outputs(batch), predictor.outputs(batch)
            reference.append(expected.probabilities)
            exported.append(found.probabilities)
            if novelty and expected.features is not None and found.novelty is not None:
                shifts.extend(found.novelty - novelty.scores(expected.features))
            if expected.features is not None and found.features is not None:
                scale = float(np.abs(expected.features).max()) or 1
                apart = max(apart, float(np.abs(found.features - expected.features).max()) / scale)
            single = predictor.probabilities(batch[:1])
            alone = max(alone, float(np.abs(single - reference[-1][:1]).max()))
            bar.advance(len(batch))
    return Comparison(
        np.concatenate(reference), np.concatenate(exported), alone, np.array(shifts), apart
    )


def drawn_images(frame: Frame, count: int) -> Pixels:
    """Blotches of every scale, for a run whose own images are out of reach."""
    generator = np.random.default_rng(0)
    blotches = (
        generator.integers(0, 256, (side, side, 3), np.uint8) for side in range(2, count + 2)
    )
    return np.stack([load_image(Image.fromarray(b), Frame(frame.size)) for b in blotches])
