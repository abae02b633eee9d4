"""The site that a user means, for a run: a folder, a domain of its data, or its own target."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from modekit.core.data.site import Site, open_site
from modekit.core.errors import InputError, unknown
from modekit.core.files import StrPath
from modekit.train.data.dataset import Dataset
from modekit.train.runs.load import TrainedModel


def find_site(
    model: TrainedModel,
    target: StrPath | None,
    seed: int,
    data: StrPath | None = None,
    reading: Mapping[str, Any] = {},
) -> Site:
    """`data` is the new place of the run's data set. An adapted run's own target is its site."""
    return replace(_find(model, target, seed, data, reading), reading=reading, data=data)


def _find(
    model: TrainedModel,
    target: StrPath | None,
    seed: int,
    data: StrPath | None,
    reading: Mapping[str, Any],
) -> Site:
    manifest, classes = model.run.manifest(), model.card.classes
    target = target or (manifest.adapt or {}).get("target")
    name = model.settings.target if target is None else str(target)
    if name is None:
        raise InputError("This run has no target of its own. Give --target DOMAIN or FOLDER.")
    root = Path(data or manifest.data)
    if (target is not None and Path(name).exists()) or not root.exists():
        return open_site(name, classes, seed, reading)
    dataset = Dataset(root, model.settings.data).index
    try:
        domain = dataset.find_domain(name)
    except InputError:
        if (root / name).is_dir():  # a site without labels, beside the domains
            return open_site(root / name, classes, seed, reading)
        raise unknown("folder or domain", name, dataset.domain_names) from None
    return Site.of(domain, dataset.only([domain]), seed)
