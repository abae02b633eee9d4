"""From a parent, a site and perhaps a teacher and some labels, to a new run."""

import hashlib
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from modekit.core.console import log
from modekit.core.data.reading import GivenRange, Reading, with_range
from modekit.core.errors import InputError
from modekit.core.files import StrPath
from modekit.core.images import stored_range
from modekit.core.labelling.read import read_labels
from modekit.core.lineage import Lineage
from modekit.core.run import Run, open_run, remember
from modekit.core.stopping import interruptible
from modekit.train.adaptation.job import Job
from modekit.train.adaptation.portfolio import Portfolio
from modekit.train.adaptation.request import Request, resume_command
from modekit.train.adaptation.result import AdaptResult, finish
from modekit.train.adaptation.site import read_site
from modekit.train.adaptation.teacher import open_teacher
from modekit.train.adaptation.teaching import consult
from modekit.train.config.layers import gather
from modekit.train.config.settings import Settings
from modekit.train.data.cache import Keep, cache_folder
from modekit.train.data.dataset import Dataset
from modekit.train.data.sources import Sources
from modekit.train.fit.result import stored_result
from modekit.train.hardware import distributed
from modekit.train.hardware.devices import memory_advice
from modekit.train.hardware.seeds import forked_rng
from modekit.train.runs import folder
from modekit.train.runs.description import StoredMethod
from modekit.train.runs.images import RunImages, record_of
from modekit.train.runs.load import TrainedModel, cached_model, load_run
from modekit.train.runs.resume import find_run
from modekit.train.runs.site import find_site


def adapt(
    run: StrPath | None = None,
    *,
    target: StrPath | None = None,
    teacher: StrPath | None = None,
    labels: StrPath | None = None,
    out: StrPath | None = None,
    data: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    resume: bool = False,
    **reading: Unpack[Reading],
) -> AdaptResult:
    """Adapt a run to a site. With labels, they choose among several remedies and score the best.

    Args:
        run: The parent. By default the last one finished from this folder.
        target: The site: any folder of images, or a domain of the run's data. By default the
            run's own target. Its folders' names are never read as labels.
        teacher: A run or an ONNX file, whose answers on the site are learned. It must have done
            well on held-out sources, or have been adapted to this site with labels.
        labels: A CSV file from `label`. All are learned, and scored by cross-validation.
        out: A new or empty folder for the run. By default one under `runs/`.
        data: The new place of the sources' data set, if it has moved.
        settings: By the keys of `--set`, such as `device` or `most_images`. `steps` has the
            network trained in any case, and 0 in none.
        resume: Go on with the adaptation at `out`, or with the newest.
        reading: How to read the site and its labels, as for `check`. The run keeps a `pixel_range`.

    Returns:
        What `train` returns, the scores before and after, and which model the run kept.

    Raises:
        InputError: An input is wrong, or there is nothing to learn from but the site's images.
        ModekitError: Training diverged, ran out of memory or was interrupted.
    """
    if distributed.launched():
        raise InputError("adapt runs in one process. Start it without torchrun.")
    paths = {"parent": run, "target": target, "teacher": teacher, "labels": labels, "data": data}
    places = {key: path and _absolute(path) for key, path in paths.items()}
    request = Request.model_validate(
        places
        | {"given": gather(None, None, settings or {}), "reading": reading, "portfolio": True}
    )
    if earlier := find_run(out, lambda manifest: bool(manifest.adapt)) if resume else None:
        request = request.resumed(earlier)
    else:
        folder.refuse_if_taken(out)
    if earlier and earlier.finished:
        log.info("It has already finished")
        result = stored_result(earlier, AdaptResult)
    else:
        request.parent = _absolute(open_run(request.parent).path)
        with memory_advice(), forked_rng():
            result = _adapt(request, earlier or out, resuming=bool(earlier))
    remember(result.run)
    return result


def _adapt(request: Request, out: StrPath | None, resuming: bool) -> AdaptResult:
    parent = load_run(request.parent, device=str(request.given.get("device", "auto")))
    if (given := request.reading.get("pixel_range")) is not None:
        parent = _with_range(parent, given, request.data)
    card, options = parent.card, request.options()
    if not isinstance(parent.method, StoredMethod):
        raise InputError(f"{card.method} changes the network in a way that adapt cannot fine-tune.")
    settings = request.settings(parent.settings, tuple(card.sources), bool(card.adapted))
    cache = cache_folder(settings.data.cache)
    whole = find_site(parent, request.target, 0, request.data, request.reading)
    request.target = request.target or whole.name
    labels = read_labels(request.labels, whole, card.classes) if request.labels else None
    teacher = (
        open_teacher(request.teacher, cache, parent.device, given) if request.teacher else None
    )
    probe, own = cached_model(parent, cache), Lineage.of(parent)
    sources = _sources(parent, request, settings, own, stores_pixels=not probe)
    seen = own + Lineage.of(teacher.model) if teacher else own
    keep: Keep = "scratch" if probe else "stored"
    site = read_site(whole, labels, card.frame, options.most_images, cache, keep, seen)
    teaching = consult(teacher, site, parent, request.data, request.portfolio) if teacher else None
    del teacher  # its network

    with folder.claimed(out, "adapted", resuming) as run, interruptible(resume_command(run.path)):
        if run.finished:  # by another process that resumed it, while this one read the images
            return stored_result(run, AdaptResult)
        plan = seen if teaching else own, request.trains, request.portfolio
        job = Job(run, settings, options, parent, sources, site, teaching, *plan)
        _begin_or_check(job, request)
        log.info("Run: %s", run.path)
        began = time.perf_counter()
        portfolio = Portfolio(job, probe or parent, parent.source_features(request.data))
        return finish(portfolio, portfolio.outcome(), time.perf_counter() - began)


def _with_range(parent: TrainedModel, given: GivenRange, data: str | None) -> TrainedModel:
    changed, images = with_range(parent, given), RunImages(parent.run, parent.card.frame, data)
    found = changed.card.pixel_range
    if found != parent.card.pixel_range and any(
        map(stored_range, images.paths[:: 1 + len(images.paths) // 50])
    ):
        raise InputError(
            "--pixel-range: the sources have more than 8 bits too, and another range. A model has "
            "one. Convert the site's images to the sources' range, or to 8 bits."
        )
    own = parent.settings.data.model_copy(update={"pixel_range": found})
    return replace(changed, settings=parent.settings.model_copy(update={"data": own}))


def _absolute(path: StrPath) -> str:
    """A name that is no path, such as a domain's, stays as it is."""
    return str(Path(path).resolve()) if Path(path).exists() else os.fspath(path)


def _sources(
    parent: TrainedModel, request: Request, settings: Settings, seen: Lineage, stores_pixels: bool
) -> Sources | None:
    card = parent.card
    images = RunImages(parent.run, card.frame, request.data)
    if request.data is None and not images.present:
        gone = f"The sources' images, such as {images.paths[0]}, are not there"
        if not (request.teacher or request.labels or (parent.run / Run.FEATURES).is_file()):
            raise InputError(
                f"{gone}. Name their new place with --data. Without them, adapt can still learn "
                "from a --teacher or from --labels."
            )
        log.warning(
            "%s. It learns from the site alone, and may forget the sources. See --data", gone
        )
        return None
    own = settings.model_copy(update={"seed": parent.settings.seed})
    dataset = Dataset(images.required().data, own.data)
    sources = dataset.sources(own, stores_pixels, seen, asks=False)
    if sources.dataset.classes != card.classes:
        raise InputError(f"The classes in {images.data} are no longer the run's. Train again.")
    return sources


def _begin_or_check(job: Job, request: Request) -> None:
    run, parent, site = job.run, job.parent, job.site
    split = record_of(job.sources) if job.sources else parent.run.split()
    teacher = job.teaching and job.teaching.record and job.teaching.record.digest
    images = site.shard.keys["digest"].tolist(), site.labels.tolist()
    seen = [*images, split.model_dump(exclude={"ids"}), teacher, bool(job.sources)]
    inputs = hashlib.sha256(ascii([*seen, folder.model_digest(parent.run.path)]).encode())
    if request.inputs not in (None, inputs.hexdigest()):
        raise InputError(
            f"Cannot resume {run.path}, as the parent, the teacher, the labels or the images have "
            "changed. Restore them, or start a new run."
        )
    asked = request.model_dump(mode="json") | {"inputs": inputs.hexdigest()}
    data = request.data or parent.run.manifest().data
    run.write(Run.MANIFEST, folder.manifest_of(job.settings, data, adapt=asked))
    run.write(Run.SPLIT, split)
