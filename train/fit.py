"""From labelled domains and settings to a run."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.images import Fit, Frame
from modekit.core.run import Run, open_run
from modekit.train import folder, plan
from modekit.train.configure import Flat, gather, merge, resolve
from modekit.train.data.batches import Batches
from modekit.train.data.record import record_of
from modekit.train.data.sources import Sources, load_sources
from modekit.train.engine.interrupt import interruptible
from modekit.train.engine.loop import Loop, reseed
from modekit.train.engine.method import Method, Setup
from modekit.train.finish import TrainResult, finish, stored_result
from modekit.train.hardware import choose_device, memory_advice, uses_bfloat16
from modekit.train.load import load_run, stored_settings
from modekit.train.methods import find_method
from modekit.train.settings import Selection, Settings
from modekit.train.styles.mechanism import StyleMechanism


def train(
    data: StrPath,
    *,
    target: str | None = None,
    sources: str | Sequence[str] | None = None,
    method: str | None = None,
    out: StrPath | None = None,
    backbone: str | None = None,
    size: int | str | tuple[int, int] | None = None,
    fit: Fit | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    select_by: Selection | None = None,
    device: str | None = None,
    init: StrPath | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    resume: bool = False,
    mechanism: StyleMechanism | None = None,
) -> TrainResult:
    """Train on the domains in `data`, except `target`, which is scored once at the end.

    The arguments are the flags of `modekit train`, and `settings` takes the keys of `--set`.
    `mechanism` replaces MODE's own.
    """
    flags = {
        **{"target": target, "sources": sources, "method": method, "backbone": backbone},
        **{"size": size, "fit": fit, "epochs": epochs, "steps": steps, "batch_size": batch_size},
        **{"lr": lr, "seed": seed, "select_by": select_by, "device": device, "init": init},
    }
    named = {key: value for key, value in flags.items() if value is not None}
    given = gather(preset, config, named, settings or {})
    earlier = folder.run_to_resume(out, data) if resume else None
    if earlier:
        chosen = folder.resumed_settings(earlier, given)
        if earlier.finished:
            log.info("It has already finished")
            return stored_result(earlier)
    else:
        chosen = resolve(merge(_inherited(given), given))
        if out is not None:
            folder.refuse_if_taken(Path(out))
    _check_mechanism(mechanism, chosen, earlier)
    with memory_advice(), torch.random.fork_rng(range(torch.cuda.device_count())):
        return _fit(data, chosen, out, earlier, mechanism)


def _fit(
    data: StrPath,
    settings: Settings,
    out: StrPath | None,
    earlier: Run | None,
    mechanism: StyleMechanism | None,
) -> TrainResult:
    device = choose_device(settings.device)
    dataset = plan.index_for(settings, data)
    log.info("Layout: %s", dataset.layout)
    domains = plan.choose_domains(dataset, settings)
    frame = Frame(plan.choose_size(settings, device), settings.fit)
    sources = load_sources(domains.sources, frame, settings.data, settings.seed)
    log.info(
        "Sources: %s; %d classes, %d training and %d validation images",
        listing(sources.dataset.domain_names),
        *(len(sources.dataset.classes), len(sources.training), len(sources.validation)),
    )

    batches = Batches(sources, settings, device)
    epochs = settings.epochs or plan.choose_epochs(batches.steps_per_epoch, device)
    steps = settings.steps or epochs * batches.steps_per_epoch
    settled = {"size": frame.size, "epochs": None if settings.steps else epochs}
    settings = settings.model_copy(update=settled)
    fresh = not (earlier and (earlier / Run.STATE).exists())
    method = _build_method(settings, sources, fresh, mechanism).to(device)
    bfloat16 = method.classifier.bfloat16_features = uses_bfloat16(settings.precision, device)

    with folder.claimed(earlier.path if earlier else out, settings.method) as run:
        if earlier and run.finished:  # by another process, while this one read the images
            return stored_result(run)
        if earlier:
            folder.check_same_data(run, record_of(sources))
        else:
            skipped = {p.path: p.message for p in sources.problems if p.kind == "unreadable"}
            notes = {"mechanism": _name_of(mechanism), "skipped": skipped}
            folder.begin(run, settings, data, record_of(sources), **notes)
        hardware = f"{device} in {'bf16' if bfloat16 else 'fp32'}"
        plan.describe(settings, steps, batches.sampler.batch_size, hardware, run.path)
        loop = Loop(run, settings, method, sources, batches, steps)
        command = ["modekit", "train", str(data), "--out", str(run.path), "--resume"]
        with interruptible(shlex.join(command)):
            loop.start()
            first_step = loop.progress.step
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                loop.train()
            return finish(loop, domains.target, first_step)


def _build_method(
    settings: Settings, sources: Sources, fresh: bool, mechanism: StyleMechanism | None
) -> Method:
    classes, domains = sources.dataset.classes, sources.dataset.domain_names
    reseed(settings.seed, 0)
    setup = Setup(settings, sources.frame.size, len(classes), len(domains), fresh, mechanism)
    method = find_method(settings.method)(setup)
    if fresh and settings.init:
        parent = load_run(settings.init, device="cpu")
        try:
            new = method.classifier.inherit(parent.method.classifier, parent.card.classes, classes)
        except RuntimeError as error:
            raise InputError(
                f"--init: the weights of {settings.init} ({parent.card.backbone} at "
                f"{parent.card.size}) do not fit {settings.backbone} at {settings.size}. "
                "Leave out --backbone and --size."
            ) from error
        if new:
            log.info("New classes, which start from scratch: %s", listing(new))
    return method


def _inherited(given: Flat) -> Flat:
    """The defaults that a run takes from the one it starts from."""
    if not given.get("init"):
        return {}
    parent = stored_settings(open_run(given["init"]))
    return {"backbone": parent.backbone, "size": parent.size, "fit": parent.fit}


def _name_of(mechanism: StyleMechanism | None) -> str | None:
    return None if mechanism is None else type(mechanism).__name__


def _check_mechanism(
    mechanism: StyleMechanism | None, settings: Settings, earlier: Run | None
) -> None:
    if mechanism is not None and not find_method(settings.method).takes_mechanism:
        raise InputError(f"The method {settings.method} has no use for a style mechanism.")
    if earlier and (before := earlier.manifest().get("mechanism")) != _name_of(mechanism):
        raise InputError(
            f"Cannot resume {earlier.path} with another mechanism: it was {before or 'built in'}."
        )
