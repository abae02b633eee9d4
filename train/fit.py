"""From labelled domains and settings to a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, cast

import torch

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.images import Fit, Frame
from modekit.core.run import Run, open_run
from modekit.train import distributed, folder, plan
from modekit.train.audit import Audit
from modekit.train.configure import Flat, gather, merge, resolve
from modekit.train.data.batches import Batches
from modekit.train.data.record import record_of
from modekit.train.data.sources import Sources, load_sources
from modekit.train.engine.board import require_tensorboard
from modekit.train.engine.interrupt import interruptible
from modekit.train.engine.loop import Loop, reseed
from modekit.train.engine.method import Method, Setup, use_bfloat16
from modekit.train.finish import TrainResult, finish, stored_result
from modekit.train.hardware import choose_device, memory_advice, uses_bfloat16
from modekit.train.load import load_run, stored_settings
from modekit.train.methods import OTHER_MECHANISMS, OTHER_METHODS, find_method
from modekit.train.models.classifier import Parent
from modekit.train.settings import Selection, Settings
from modekit.train.styles.mechanism import StyleMechanism


def train(
    data: StrPath,
    *,
    target: str | None = None,
    sources: str | Sequence[str] | None = None,
    method: str | type[Method] | None = None,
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
    swad: bool | None = None,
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
    `method` may be a subclass of `Method`, and `mechanism` replaces MODE's own.
    """
    if method is not None and not isinstance(method, str):
        method = OTHER_METHODS.name_for(method)
    flags = {
        **{"target": target, "sources": sources, "method": method, "backbone": backbone},
        **{"size": size, "fit": fit, "epochs": epochs, "steps": steps, "batch_size": batch_size},
        **{"lr": lr, "seed": seed, "select_by": select_by, "device": device, "init": init},
        "swad": swad,
    }
    named = {key: value for key, value in flags.items() if value is not None}
    given = gather(preset, config, named, settings or {})
    return run_training(data, given, out, resume, mechanism)


def run_training(
    data: StrPath,
    given: Flat,
    out: StrPath | None,
    resume: bool,
    mechanism: StyleMechanism | None = None,
    audit: Literal["last", "every"] | None = None,
) -> TrainResult:
    """`audit` names the further checkpoints to score on the target, for a sweep."""
    earlier = folder.run_to_resume(out, data) if resume else None
    if earlier:
        settings = folder.resumed_settings(earlier, given)
        folder.check_same_code(earlier, settings)
        if earlier.finished:
            log.info("It has already finished")
            return stored_result(earlier)
    else:
        settings = new_settings(given)
        if out is not None:
            folder.refuse_if_taken(Path(out))
    if settings.tensorboard:
        require_tensorboard()
    device, generators = choose_device(settings.device), range(torch.cuda.device_count())
    with memory_advice(), torch.random.fork_rng(generators), distributed.joined(device):
        mechanism = choose_mechanism(settings, mechanism)
        if earlier and (before := earlier.manifest().get("mechanism")) != _name_of(mechanism):
            raise InputError(
                f"Cannot resume {earlier.path} with another mechanism: "
                f"it was {before or 'built in'}."
            )
        return _fit(data, settings, device, out, earlier, mechanism, audit)


def new_settings(given: Flat) -> Settings:
    return resolve(merge(_inherited(given), given))


def choose_mechanism(settings: Settings, given: StyleMechanism | None) -> StyleMechanism | None:
    if given is None and not settings.mechanism:
        return None
    if not find_method(settings.method).takes_mechanism:
        raise InputError(f"The method {settings.method} has no use for a style mechanism.")
    if settings.mechanism is None:
        return given
    if given is not None:
        raise InputError("Give a mechanism as an argument or as a setting, not as both.")
    reseed(settings.seed, 4)
    return OTHER_MECHANISMS.find(settings.mechanism)()


def _fit(
    data: StrPath,
    settings: Settings,
    device: torch.device,
    out: StrPath | None,
    earlier: Run | None,
    mechanism: StyleMechanism | None,
    audited: Literal["last", "every"] | None,
) -> TrainResult:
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
    epochs, steps = plan.choose_length(settings, batches.steps_per_epoch, device)
    settings = settings.model_copy(update={"size": frame.size, "epochs": epochs})
    fresh = not (earlier and (earlier / Run.STATE).exists())
    method = _build_method(settings, sources, fresh, mechanism).to(device)
    plan.warn_of_empty_statistics(settings, method.classifier.backbone)
    optimizer = plan.choose_optimizer(settings, method.classifier.backbone)
    settings = settings.model_copy(update={"optimizer": optimizer})
    use_bfloat16(method, bfloat16 := uses_bfloat16(settings.precision, device))

    with folder.claimed(earlier.path if earlier else out, settings.method) as run:
        if earlier and run.finished:  # by another process, while this one read the images
            return stored_result(run)
        if distributed.leads() and earlier:
            folder.check_same_data(run, record_of(sources))
        elif distributed.leads():
            skipped = {p.path: p.message for p in sources.problems if p.kind == "unreadable"}
            notes = {"mechanism": _name_of(mechanism), "skipped": skipped}
            folder.begin(run, settings, data, record_of(sources), **notes)
        others = f", as one of {distributed.size()} processes" * (distributed.size() > 1)
        hardware = f"{device} in {'bf16' if bfloat16 else 'fp32'}{others}"
        plan.describe(settings, steps, batches.sampler.batch_size, hardware, run.path)
        loop, audit = Loop(run, settings, method, sources, batches, steps), None
        if audited and domains.target is not None:
            audit = Audit(loop, domains.target, every=audited == "every")
            loop.watch = audit.watch
        with interruptible(folder.resume_command(run, data, settings)):
            loop.start()
            first_step = loop.progress.step
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                loop.train()
            result = (
                finish(loop, domains.target, audit, first_step) if distributed.leads() else None
            )
            return cast(TrainResult, distributed.everyones(result)[0])


def _build_method(
    settings: Settings, sources: Sources, fresh: bool, mechanism: StyleMechanism | None
) -> Method:
    classes, domains = sources.dataset.classes, sources.dataset.domain_names
    setup = Setup(settings, sources.frame.size, len(classes), len(domains), fresh, mechanism)
    earlier = load_run(settings.init, device="cpu") if fresh and settings.init else None
    reseed(settings.seed, 0)
    if earlier is None:
        return find_method(settings.method)(setup)

    parent = Parent(earlier.method.classifier, earlier.card.classes, classes)
    try:
        method = find_method(settings.method)(replace(setup, parent=parent))
    except RuntimeError as error:
        raise InputError(
            f"--init: the weights of {settings.init} ({earlier.card.backbone} at "
            f"{earlier.card.size}) do not fit {settings.backbone} at {settings.size}. "
            "Leave out --backbone and --size."
        ) from error
    modules = parent.classifier.inserted.state_dict()
    if modules.keys() == method.classifier.inserted.state_dict().keys():
        method.classifier.inserted.load_state_dict(modules)
    elif modules:
        log.warning("The modules that %s had inserted are not taken over", earlier.card.method)
    if new := [name for row, name in enumerate(classes) if row not in parent.rows()]:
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
