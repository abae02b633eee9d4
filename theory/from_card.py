"""The diagnosis of a site by any model, from its card alone."""

from dataclasses import replace

from modekit.core.files import StrPath
from modekit.core.model import Model
from modekit.theory.diagnosis.assess import assess_site
from modekit.theory.diagnosis.site import open_site
from modekit.theory.results import Diagnosis


def diagnose(
    model: Model, target: StrPath, *, baseline: StrPath | None = None, seed: int = 0
) -> Diagnosis:
    """Say how far a site is from a model's sources, and estimate the accuracy there.

    Args:
        model: A loaded run or a `Predictor`.
        target: Any folder of images, or a CSV table. It needs no labels.
        baseline: Images to compare with in place of the sources, such as an accepted week's.
        seed: Decides which images are sampled.

    Returns:
        The verdict, the estimate and the distances, without Theorem 2's terms.

    Raises:
        InputError: Fewer than 50 images of the target or the baseline can be read.
    """
    found = assess_site(model, open_site(target, model.card.classes, seed), baseline, seed)
    note = "Theorem 2's terms need the run and its images, so they are left out."
    return Diagnosis.of(replace(found, notes=[*found.notes, note]))
