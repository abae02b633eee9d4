"""A trial: one learner on one choice of sources, in a folder that is claimed, resumed and recorded.

`train` makes one. `--auto` and `sweep` are plans of many.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import cast

from modekit.core.console import log
from modekit.core.data.index import Data, place_of
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.lineage import Lineage
from modekit.core.predictions import Predictions
from modekit.core.run import Run
from modekit.core.scores import group_accuracies
from modekit.core.stopping import interruptible
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.dataset import Dataset
from modekit.train.data.sources import Sources
from modekit.train.data.split import warn_if_chance
from modekit.train.fit.average import Average, Parts
from modekit.train.fit.fitting import fitted_to, with_range
from modekit.train.fit.head import Head
from modekit.train.fit.learner import Fitted, Learner
from modekit.train.fit.network import Network
from modekit.train.fit.recipe import configure
from modekit.train.fit.result import TrainResult, interval_of, store_result, stored_result
from modekit.train.fit.target import Checkpoint, Checkpoints, Scored, Target, why_not_unseen
from modekit.train.hardware import distributed
from modekit.train.hardware.devices import choose_device, hardware_name, memory_advice
from modekit.train.hardware.seeds import forked_rng
from modekit.train.methods.registry import DEFAULT_METHOD, PROBE, choose_mechanism, find_method
from modekit.train.runs import folder, migrate, resume
from modekit.train.runs.images import record_of
from modekit.train.styles.mechanism import StyleMechanism


def learner_for(settings: Settings, mechanism: StyleMechanism | None = None) -> Learner:
    kind = Head if settings.method == PROBE else Network
    return kind(settings, choose_mechanism(settings, mechanism))


@dataclass(frozen=True)
class Trial:
    """`given` are its settings, as a user writes them. `scored` is for a sweep's record.

    With `parts` it averages those, and learns nothing. A `temporary` model is only scored.
    """

    data: Data | Dataset
    given: Flat
    out: StrPath | None = None
    mechanism: StyleMechanism | None = None
    scored: Scored = "kept"
    parts: Parts | None = None
    temporary: bool = False

    def run(self, resuming: bool) -> TrainResult:
        earlier = self._earlier() if resuming else None
        if earlier:
            settings = resume.resumed_settings(earlier, self.given)
            if earlier.finished:
                log.info("It has already finished")
                return stored_result(earlier, TrainResult)
        else:
            settings = configure(self.given, mechanism=self.mechanism is not None)
            folder.refuse_if_taken(self.out)
        with memory_advice(), forked_rng(), distributed.joined(choose_device(settings.device)):
            return self._run(Dataset.of(self.data, settings.data), settings, earlier)

    def _earlier(self) -> Run | None:
        place = self.data.place if isinstance(self.data, Dataset) else place_of(self.data)
        data = place and str(place.resolve())
        run = resume.find_run(
            self.out, lambda manifest: manifest.data == data and not manifest.adapt
        )
        if run and run.manifest().adapt:
            raise InputError(f"{run.path} is an adaptation. Resume it with 'modekit adapt'.")
        return run

    def _run(self, dataset: Dataset, settings: Settings, earlier: Run | None) -> TrainResult:
        dataset = dataset.as_begun(earlier) if earlier else dataset
        domains = dataset.domains(settings)
        alone = len(domains.sources.domain_names) == 1 and not (earlier or "method" in self.given)
        if alone and settings.init and find_method(settings.method).needs_domains:
            settings = configure(self.given | {"method": DEFAULT_METHOD})
        settings = settings if earlier else with_range(settings, domains.sources)
        learner = (
            Average(settings, self.parts) if self.parts else learner_for(settings, self.mechanism)
        )
        if earlier:
            resume.check_same_mechanism(earlier, learner.mechanism)
            inherited = Lineage.inherited(earlier)
        else:
            inherited = Lineage.at(settings.init) if settings.init else Lineage()
        planned = isinstance(self.data, Dataset)  # a plan gives every setting
        if not planned and (unused := learner.unused(self.given)):
            log.warning("%s has no use for %s", settings.method, listing(unused))
        split = earlier and (earlier / Run.SPLIT).exists()
        sources = dataset.sources(
            settings, learner.stores_pixels, None if split else inherited, asks=not earlier
        )
        sources = resume.with_stored_split(earlier, sources) if earlier and split else sources
        if seen := domains.target and why_not_unseen(domains.target, inherited, sources):
            if self.scored != "kept":
                raise InputError(f"{seen}, and a sweep's table is of unseen domains.")
            log.warning(
                "%s. That is not an unseen domain, so the run gets no target accuracy", seen
            )
        if not earlier:
            learner.settings = fitted_to(learner.settings, sources)
        learner.temporary = self.temporary
        learner.prepare(sources, fresh=not (earlier and (earlier / Run.STATE).exists()))

        with folder.claimed(earlier or self.out, settings.method, bool(earlier)) as run:
            if earlier and run.finished:  # by another process, while this one read the images
                return stored_result(run, TrainResult)
            if distributed.is_main_process() and not earlier:
                _begin(run, dataset, learner, sources, inherited)
            if earlier:
                migrate.drop_teacher(run)
            if distributed.is_main_process() and not split:
                run.write(Run.SPLIT, record_of(sources))
            target, copies = None, cache(partial(dataset.copies, settings, sources))
            if domains.target and not seen:
                target = Target(domains.target, run, settings.seed, self.scored, copies)
            with interruptible(
                resume.resume_command(run, dataset.place or run / Run.TABLE, settings)
            ):
                fitted = learner.fit(run, sources, None if self.scored == "kept" else target)
                if fitted and copies():
                    (inherited + copies()).store(run)
                result = fitted and _finish(run, learner, fitted, sources, target)
                return cast(TrainResult, distributed.all_gather(result)[0])


def _begin(
    run: Run, dataset: Dataset, learner: Learner, sources: Sources, inherited: Lineage
) -> None:
    skipped = {p.path: p.message for p in sources.problems if p.kind == "unreadable"}
    own = {"mechanism": folder.mechanism_name(learner.mechanism), "skipped": skipped}
    run.write(Run.MANIFEST, folder.manifest_of(learner.settings, dataset.place_for(run), **own))
    if inherited:
        inherited.store(run)


def _finish(
    run: Run, learner: Learner, fitted: Fitted, sources: Sources, target: Target | None
) -> TrainResult:
    validation, figures, dataset = fitted.validation, fitted.figures, sources.dataset
    warn_if_chance(validation)
    figures["target_accuracy"] = None
    if target and (found := _try_to_score(target, fitted)):
        figures = figures | {
            "target_accuracy": found.accuracy,
            "target_balanced_accuracy": found.balanced_accuracy,
            "target_interval": interval_of(found, "target"),
            "target_per_class": found.per_class(dataset.classes),
        }
        if target.scored != "kept":
            by_source = group_accuracies(validation.correct, validation.domains).mean()
            kept = Checkpoint(
                step=figures["kept_step"], validation=by_source, **target.scores(found)
            )
            every = sorted([*fitted.others, kept], key=lambda each: each.step)
            hardware = hardware_name(learner.device)
            run.write(
                Run.CHECKPOINTS,
                Checkpoints(checkpoints=every, seconds=fitted.seconds, hardware=hardware),
            )
    result = TrainResult(
        run=run.path,
        validation_accuracy=validation.accuracy,
        validation_interval=interval_of(validation, "validation"),
        per_class=validation.per_class(dataset.classes),
        per_domain=validation.per_domain(dataset.domain_names),
        per_domain_interval=validation.per_domain_interval(dataset.domain_names),
        **figures,
    )
    store_result(run, result)
    return result


def _try_to_score(target: Target, fitted: Fitted) -> Predictions | None:
    try:
        return target.predict(fitted.model)
    except InputError as error:  # the training is worth keeping all the same
        log.warning("The target was not scored. %s", error)
        return None
