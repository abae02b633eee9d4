"""The diagnosis of a site by any model, from its card alone."""

from typing import Unpack

from modekit.core.data.index import Data
from modekit.core.data.reading import Reading, with_range
from modekit.core.data.site import Site, open_site
from modekit.core.files import StrPath
from modekit.core.model import Model, as_model
from modekit.theory.diagnosis.job import assess_site
from modekit.theory.results import Diagnosis


def diagnose(
    model: Model | StrPath,
    target: Data | Site,
    *,
    baseline: StrPath | None = None,
    referee: Model | StrPath | None = None,
    labels: StrPath | None = None,
    history: StrPath | None = None,
    seed: int = 0,
    **reading: Unpack[Reading],
) -> Diagnosis:
    """Say how a site differs from a model's sources, and estimate the accuracy there.

    Args:
        model: A run or an ONNX file, loaded or by its path.
        target: Any folder of images, or a CSV table. It needs no labels.
        baseline: Images to compare with in place of the sources, such as an accepted week's.
        referee: A stronger model with the same classes, whose answers judge this one's.
        labels: The CSV file of `label`, filled in. The range then has a stated coverage.
        history: A `.jsonl` file, to which this check is added. The rates of the classes are
            held against its earlier checks, and a report draws them all.
        seed: Decides which images are sampled.
        reading: How to read the images and the tables, as for `check`.

    Returns:
        The verdict, the changes, the estimate and the advice, without Theorem 2's terms.

    Raises:
        InputError: No image of the target can be read, the referee has other classes, the labels
            name an unknown image or class, or the history is another model's.
    """
    given = reading.get("pixel_range")
    model = with_range(as_model(model), given)
    referee = None if referee is None else with_range(as_model(referee), given)
    site = open_site(target, model.card.classes, seed, reading)
    return Diagnosis.of(assess_site(model, site, baseline, seed, referee, labels, history))
