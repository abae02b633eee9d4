"""The diagnosis of a site by a run, with every term of Theorem 2. This needs torch."""

from dataclasses import replace
from pathlib import Path

from modekit.core.console import log
from modekit.core.errors import InputError, unknown
from modekit.core.files import StrPath
from modekit.theory.bound.measure import measure_bound
from modekit.theory.bound.theorem import Constants
from modekit.theory.diagnosis.assess import assess_site
from modekit.theory.diagnosis.site import Site, open_site
from modekit.theory.results import Diagnosis
from modekit.theory.transport import MAX_POINTS
from modekit.train.fit.domains import index_for
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import TrainedModel, load_run

__all__ = ["bound"]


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
) -> Diagnosis:
    """Estimate Theorem 2's terms for a run and a target, beside all that `diagnose` gives.

    Args:
        run: A run's folder or a loaded run. By default the newest under `runs/`.
        target: A domain of the run's data, or any folder. By default the run's own target.
        baseline: Images that the verdict compares with in place of the sources.
        data: The new place of a data set that has moved.
        samples: The most styles on a side of a distance: 300, or 128 where a network encodes them.
        network_samples: The most validation images on which risks and slopes are measured.
        constants: What epsilon assumes.
        device: `auto`, `cpu` or `cuda`.
        seed: Decides every sample.

    Returns:
        A diagnosis with all its fields.

    Raises:
        InputError: The run or its images cannot be opened, or the target has under 50 images.
    """
    for name, count in (("--samples", samples), ("--network-samples", network_samples)):
        if count is not None and not 10 <= count <= MAX_POINTS // 2:
            raise InputError(f"{name} must lie between 10 and {MAX_POINTS // 2}, not {count}.")
    model = run if isinstance(run, TrainedModel) else load_run(run, device=device)
    images = RunImages(model.run, model.card.frame, data).required()
    site = _find_site(model, images, target, seed)
    found = assess_site(model, site, baseline, seed)
    terms, explored = measure_bound(
        model, images, site.paths, samples, network_samples, constants or Constants(), seed
    )
    if explored is not None:
        found = replace(found, clouds=found.clouds | {("explored", "explored"): explored})
    return Diagnosis.of(found, terms)


def _find_site(model: TrainedModel, images: RunImages, target: StrPath | None, seed: int) -> Site:
    name = model.settings.target if target is None else str(target)
    if name is None:
        raise InputError("This run has no target of its own. Give --target DOMAIN or FOLDER.")
    if target is not None and Path(name).exists():
        log.info("Target: the images in %s", Path(name).absolute())
        return open_site(name, model.card.classes, seed)
    dataset = index_for(model.settings, images.data)
    try:
        domain = dataset.find_domain(name)
    except InputError:
        if (images.data / name).is_dir():  # a site without labels, beside the domains
            return open_site(images.data / name, model.card.classes, seed)
        raise unknown("folder or domain", name, dataset.domain_names) from None
    return Site.of(domain, dataset.only([domain]), seed)
