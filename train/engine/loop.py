"""The training loop. It knows no method by name, and never sees the target."""

import time
from collections.abc import Callable
from dataclasses import replace

from modekit.core.console import Bar, log
from modekit.core.errors import ModekitError
from modekit.core.run import Run
from modekit.core.stopping import Interrupted, deferred_signals
from modekit.train.engine.head import fit_head
from modekit.train.engine.method import Losses
from modekit.train.engine.metrics import Metrics
from modekit.train.engine.selection import selector_for
from modekit.train.engine.state import Diverged, Progress, load_state, require_finite, save_state
from modekit.train.engine.training import Training, evaluation_period
from modekit.train.engine.update import lr_factor
from modekit.train.engine.validation import Scores
from modekit.train.hardware import distributed, seeds

_SECONDS_BETWEEN_SAVES = 120


class Loop:
    """Takes up a run's saved state, if it has one.

    `watch` is called after each evaluation. What it returns is recorded, and steers nothing.
    """

    def __init__(
        self, training: Training, run: Run, watch: Callable[[Progress], Scores] | None = None
    ) -> None:
        self._training, self._run, self._watch = training, run, watch
        self._method, self._settings = training.method, training.settings
        self._selector = selector_for(training)
        self._state = {"optimizer": training.updater, **self._selector.state}
        self._saved_at = time.perf_counter()
        self._progress = Progress()
        [self._resuming] = distributed.any_rank((run / Run.STATE).exists())
        if self._resuming:
            self._progress = load_state(run / Run.STATE, self._method, self._state)
            log.info("Resuming at step %d", self._progress.step)
        self.first_step = self._progress.step

    def train(self) -> Progress:
        """Take the steps that are left. The result has the weights to keep."""
        try:
            with Metrics(self._progress, self._run, self._settings) as metrics:
                if not self._resuming:
                    self._start(metrics)
                self._take_steps(metrics)
            self._selector.after_training(self._progress)
        except Diverged:
            raise ModekitError(
                f"The loss or the weights turned NaN or infinite by step {self._progress.step}. "
                f"Start a new run with a lower --lr than {self._settings.optimizer.lr:g}, or with "
                f"--set precision=fp32. The last good state is kept in {self._run / Run.STATE}."
            ) from None
        return self._progress

    def _start(self, metrics: Metrics) -> None:
        seeds.reseed(self._settings.seed, seeds.PREPARE)
        self._method.prepare(self._training.batches.sample)
        if self._settings.model.fit_head and not self._settings.init:
            fit_head(self._method.classifier.train(), self._training.batches)
        distributed.broadcast(self._method.state_dict().values())
        if self._training.scores_start:
            self._evaluate(metrics, lr=0)
        self._save(metrics)

    def _take_steps(self, metrics: Metrics) -> None:
        progress, steps, optimizer = self._progress, self._training.steps, self._settings.optimizer
        per_epoch = self._training.batches.steps_per_epoch
        period = evaluation_period(self._settings, steps, per_epoch)
        self._method.train()
        metrics.restart_clock()
        with deferred_signals() as stop, Bar("Training", steps, progress.step) as bar:
            ended = self._selector.ends_training(progress)
            while progress.step < steps and not ended:
                if progress.step % per_epoch == 0:
                    self._start_epoch(progress.step // per_epoch)
                factor = lr_factor(optimizer, progress.step, steps, per_epoch)
                self._training.updater.scale_rates(factor)
                metrics.add_step(self._step())
                bar.advance(status=metrics.status())

                evaluating = progress.step % period == 0 or progress.step == steps
                if evaluating:
                    self._evaluate(metrics, factor * optimizer.lr)
                    ended = self._selector.ends_training(progress)
                overdue = time.perf_counter() - self._saved_at > _SECONDS_BETWEEN_SAVES
                stopping, overdue = distributed.any_rank(stop.is_set(), overdue)
                if evaluating or stopping or overdue:
                    self._save(metrics)
                if stopping:
                    raise Interrupted(f"Stopped at step {progress.step} of {steps}, and saved.")

    def _start_epoch(self, epoch: int) -> None:
        seeds.reseed(self._settings.seed, seeds.EPOCH, epoch)
        self._method.before_epoch(epoch, self._training.batches.in_order())

    def _step(self) -> Losses:
        seed, step = self._settings.seed, self._progress.step
        seeds.reseed(seed, seeds.STEP, step)
        batch = replace(self._training.batches[step], progress=step / self._training.steps)
        if distributed.world_size() > 1:  # they share one draw of the batch, and no other draw
            seeds.reseed(seed, seeds.STEP, step, distributed.rank())
        losses = self._method.step(batch, self._training.updater)
        distributed.broadcast(self._method.buffers())
        self._progress.step += 1
        self._selector.after_step(self._progress.step)
        return losses

    def _evaluate(self, metrics: Metrics, lr: float) -> None:
        progress, training = self._progress, self._training
        metrics.read_losses()
        scores = training.validation.evaluate(self._method.classifier)
        epoch = progress.step / training.batches.steps_per_epoch
        metrics.add_evaluation(scores, epoch, lr, training.steps)
        self._selector.after_evaluation(progress)
        if self._watch:
            progress.evaluations[-1] |= self._watch(progress)
        metrics.write()

    def _save(self, metrics: Metrics) -> None:
        metrics.read_losses()
        finite = [tensor.isfinite().all() for tensor in self._method.state_dict().values()]
        require_finite(all(finite))
        if distributed.is_main_process():
            save_state(self._run / Run.STATE, self._method, self._state, self._progress)
        self._saved_at = time.perf_counter()
        metrics.restart_clock()
