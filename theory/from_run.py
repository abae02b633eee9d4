"""The diagnosis of a site by a run, with every term of Theorem 2. This needs torch."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from modekit.core.console import log
from modekit.core.data.reading import Reading, with_range
from modekit.core.data.site import require_enough
from modekit.core.errors import InputError
from modekit.core.files import StrPath
from modekit.core.run import Run
from modekit.theory.bound.measure import measure_bound
from modekit.theory.bound.theorem import Constants
from modekit.theory.diagnosis.job import assess_site
from modekit.theory.results import Diagnosis
from modekit.theory.transport import MAX_POINTS
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import TrainedModel, load_run
from modekit.train.runs.site import find_site

__all__ = ["bound"]

_PROVIDERS, _LEAST_IMAGES = 256, 50


def bound(
    run: StrPath | TrainedModel | None = None,
    *,
    target: StrPath | None = None,
    baseline: StrPath | None = None,
    data: StrPath | None = None,
    samples: int | None = None,
    network_samples: int = 128,
    constants: Constants | None = None,
    device: str = "auto",
    seed: int = 0,
    **reading: Unpack[Reading],
) -> Diagnosis:
    """Estimate Theorem 2's terms for a run and a target, beside all that `diagnose` gives.

    Args:
        run: A run's folder or a loaded run. By default the last one finished from this folder.
        target: A domain of the run's data, or any folder. By default the run's own target.
        baseline: Images that the verdict compares with in place of the sources.
        data: The new place of a data set that has moved.
        samples: The most styles on a side of a distance: 300, or 128 where a network encodes them.
        network_samples: The most validation images on which risks and slopes are measured.
        constants: What epsilon assumes.
        device: `auto`, `cpu` or `cuda`.
        seed: Decides every sample.
        reading: How to read the target, as for `check`.

    Returns:
        A diagnosis with all its fields.

    Raises:
        InputError: The run or its images cannot be opened, or the target has under 50 images.
    """
    for name, count in (("--samples", samples), ("--network-samples", network_samples)):
        if count is not None and not 10 <= count <= MAX_POINTS // 2:
            raise InputError(f"{name} must lie between 10 and {MAX_POINTS // 2}, not {count}.")
    model = run if isinstance(run, TrainedModel) else load_run(run, device=device)
    model = with_range(model, reading.get("pixel_range"))
    images = RunImages(model.run, model.card.frame, data).required()
    site = find_site(model, target, seed, data, reading)
    require_enough(len(site.order), _LEAST_IMAGES, f"{site.name} has {len(site.order)} images")
    found = assess_site(model, site, baseline, seed)
    require_enough(found.sampled, _LEAST_IMAGES, f"{found.sampled} of its images can be read")
    asked = site.paths, samples, network_samples, constants or Constants(), seed
    adaptation = model.run.manifest().adapt
    providers = _providers(model, data) if adaptation else []
    terms, explored = measure_bound(model, images, *asked, providers)
    if explored is not None:
        found = replace(found, clouds=found.clouds | {("explored", "explored"): explored})
    result = Diagnosis.of(found, terms)
    if adaptation and Run(Path(adaptation["parent"])).finished:
        parent = load_run(adaptation["parent"], device=str(model.device))
        own = RunImages(parent.run, parent.card.frame, images.data).required()
        result = replace(result, parent=measure_bound(parent, own, *asked)[0].as_parent())
    return result


def _providers(model: TrainedModel, data: StrPath | None) -> list[str]:
    """Images of an adapted run's own site, from the end that the target's sample reaches last."""
    result = model.run.read(Run.RESULT, dict)
    trained = result["kept_step"] and result.get("remedy", "trained").startswith("trained")
    if not trained or not model.explorer():
        return []
    try:
        return find_site(model, None, 0, data).paths[-_PROVIDERS:]
    except InputError as error:
        log.warning("The terms leave out the styles of the site that it was adapted to. %s", error)
        return []
