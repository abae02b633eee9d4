"""The training loop. It knows no method by name, and never sees the target."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from modekit.core.console import Bar, log
from modekit.core.errors import InputError, ModekitError, listing
from modekit.core.files import write_text
from modekit.core.run import Run
from modekit.train import distributed
from modekit.train.data.batches import Batches
from modekit.train.data.sources import Sources
from modekit.train.engine.board import Board
from modekit.train.engine.interrupt import Interrupted, deferred_signals
from modekit.train.engine.method import Losses, Method, updater_for
from modekit.train.engine.state import Progress, Stateful, load_state, save_state, snapshot
from modekit.train.engine.swad import Swad, Valley, find_valley
from modekit.train.engine.update import rate_factor
from modekit.train.engine.validation import selection_score, shared_logits, validation_scores
from modekit.train.settings import Settings

_SECONDS_BETWEEN_SAVES = 120
_GPU_STEPS_BETWEEN_READINGS = 20  # reading a loss makes the host wait for the GPU
_STEPS_IN_STATUS = 20
_MOST_EVALUATIONS = 100
_SWAD_PERIOD, _LEAST_SWAD_EVALUATIONS, _MOST_SWAD_BATCHES = 100, 20, 500


def reseed(seed: int, *occasion: int) -> None:
    """Make what follows a function of the seed and the occasion, so no generator is saved."""
    state = np.random.SeedSequence(seed, spawn_key=occasion).generate_state(1)
    torch.manual_seed(int(state[0]))


def evaluation_period(settings: Settings, steps: int, per_epoch: int) -> int:
    if settings.evaluate_every:
        return settings.evaluate_every
    if settings.swad.enabled:
        return max(1, min(_SWAD_PERIOD, steps // _LEAST_SWAD_EVALUATIONS))
    return per_epoch * math.ceil(steps / per_epoch / _MOST_EVALUATIONS)


@dataclass
class Loop:
    """`watch` is called after each evaluation. What it returns is recorded, and steers nothing."""

    run: Run
    settings: Settings
    method: Method
    sources: Sources
    batches: Batches
    steps: int
    watch: Callable[[], dict[str, float]] = dict
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self._updater = updater_for(self.method, self.settings)
        self._parts: dict[str, Stateful] = {"optimizer": self._updater}
        self._swad: Swad | None = None
        self._board: Board | None = None
        if self.settings.swad.enabled:
            self._swad = self._parts["swad"] = Swad(self.method.classifier, self.settings.swad)
        self._unread: list[Losses] = []
        self._read_at = self._saved_at = time.perf_counter()

    def start(self) -> None:
        """Take up the run's saved state, or prepare the method and save the first."""
        [resuming] = distributed.anyones((self.run / Run.STATE).exists())
        if resuming:
            self.progress = load_state(self.run / Run.STATE, self.method, self._parts)
            log.info("Resuming at step %d", self.progress.step)
        else:
            reseed(self.settings.seed, 1)
            self.method.prepare(self.batches.sample)
            distributed.follow_leader(self.method.state_dict().values())
            self._save()

    def train(self) -> None:
        """Take the steps that are left, and leave the weights to keep in `progress`."""
        if self.settings.tensorboard and distributed.leads():
            self._board = Board(self.run / Run.BOARD, self.progress.step)
        try:
            self._take_steps()
        finally:
            if self._board:
                self._board.close()
        if self._swad:
            self._keep_average(self._swad)

    def _take_steps(self) -> None:
        progress, per_epoch = self.progress, self.batches.steps_per_epoch
        on_gpu = self.method.classifier.mean.is_cuda
        period = evaluation_period(self.settings, self.steps, per_epoch)
        self.method.train()
        self._read_at = time.perf_counter()
        with deferred_signals() as stop, Bar("Training", self.steps, progress.step) as bar:
            ended = self._valley_closed()
            while progress.step < self.steps and not ended:
                factor = rate_factor(self.settings.optimizer, progress.step, self.steps, per_epoch)
                self._updater.scale_rates(factor)
                self._step()
                if not on_gpu or len(self._unread) == _GPU_STEPS_BETWEEN_READINGS:
                    self._read_losses()
                bar.advance(status=self._status())

                evaluating = progress.step % period == 0 or progress.step == self.steps
                if evaluating:
                    self._evaluate(factor * self.settings.optimizer.lr)
                    ended = self._valley_closed()
                overdue = time.perf_counter() - self._saved_at > _SECONDS_BETWEEN_SAVES
                stopping, overdue = distributed.anyones(stop.is_set(), overdue)
                if evaluating or stopping or overdue:
                    self._save()
                if stopping:
                    where = f"step {progress.step} of {self.steps}"
                    raise Interrupted(f"Stopped at {where}, and saved.")

    def _step(self) -> None:
        seed, step = self.settings.seed, self.progress.step
        reseed(seed, 2, step)
        batch = self.batches[step]
        if distributed.size() > 1:  # they share one draw of the batch, and no other draw
            reseed(seed, 2, step, distributed.rank())
        losses = self.method.step(batch, self._updater)
        distributed.follow_leader(self.method.buffers())
        self._check_names(losses)
        self._unread.append({name: value.detach() for name, value in losses.items()})
        if self._swad:
            self._swad.add_step()
        self.progress.step += 1

    def _check_names(self, losses: Losses) -> None:
        earlier = self._unread[0].keys() if self._unread else self.progress.series.keys()
        names = ((earlier or losses.keys()) - {"seconds"}) | {"loss"}
        numbers = all(
            isinstance(value, torch.Tensor) and not value.ndim for value in losses.values()
        )
        if losses.keys() != names or not numbers:
            raise InputError(
                f"Every step of {self.settings.method} must return {listing(sorted(names))}, each "
                f"a tensor with no dimensions. Step {self.progress.step + 1} did not."
            )

    def _read_losses(self) -> None:
        if not self._unread:
            return
        series, count, names = self.progress.series, len(self._unread), list(self._unread[0])
        values = torch.stack([losses[name].float() for name in names for losses in self._unread])
        distributed.average([values])
        for name, steps in zip(names, values.view(-1, count).tolist(), strict=True):
            series.setdefault(name, []).extend(steps)
        self._unread.clear()
        self._require_finite(math.isfinite(sum(series["loss"][-count:])))
        if self._board:
            for step in range(self.progress.step - count, self.progress.step):
                self._board.add(step + 1, {name: series[name][step] for name in names})
        before, self._read_at = self._read_at, time.perf_counter()
        series.setdefault("seconds", []).extend([(self._read_at - before) / count] * count)

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            raise ModekitError(
                f"The loss or the weights turned NaN or infinite by step {self.progress.step}. "
                f"Start a new run with a lower --lr than {self.settings.optimizer.lr:g}, or with "
                f"--set precision=fp32. The last good state is kept in {self.run / Run.STATE}."
            )

    def _status(self) -> str:
        shown = {"loss": "loss", "explored_loss": "explored"}
        return "  ".join(
            f"{title} {fmean(self.progress.series[name][-_STEPS_IN_STATUS:]):.3f}"
            for name, title in shown.items()
            if name in self.progress.series
        )

    def _evaluate(self, rate: float) -> None:
        self._read_losses()
        progress = self.progress
        since = int(progress.evaluations[-1]["step"]) if progress.evaluations else 0
        logits = shared_logits(self.method.classifier, self.sources, self.batches.size)
        self._require_finite(bool(logits.isfinite().all()))
        scores = validation_scores(logits, self.sources)
        row = {
            "step": progress.step,
            "epoch": progress.step / self.batches.steps_per_epoch,
            "lr": rate,
            **{name: fmean(values[since:]) for name, values in progress.series.items()},
            **scores,
        }
        row["seconds_per_step"] = row.pop("seconds")
        progress.evaluations.append(row)
        if self._swad:
            self._swad.end_segment(self._validation_losses())
        elif (score := selection_score(row, self.settings.select_by)) >= progress.best_score:
            progress.best_step, progress.best_score = progress.step, score
            progress.best_weights = snapshot(self.method)
        row |= self.watch()
        if self._board:
            self._board.add(progress.step, scores | {"lr": rate})
        if distributed.leads():
            lines = (json.dumps(row) + "\n" for row in progress.evaluations)
            write_text(self.run / Run.METRICS, "".join(lines))
        log.info(
            "Step %d of %d: loss %.3f, validation accuracy %.1f%%",
            *(progress.step, self.steps, row["loss"], 100 * row["validation_accuracy"]),
        )

    def _validation_losses(self) -> list[float]:
        return [row["validation_loss"] for row in self.progress.evaluations]

    def _valley_closed(self) -> bool:
        valley = self._swad and find_valley(self._validation_losses(), self.settings.swad)
        return bool(valley and valley.closed)

    def _keep_average(self, swad: Swad) -> None:
        progress, losses = self.progress, self._validation_losses()
        reseed(self.settings.seed, 3)
        count = min(_MOST_SWAD_BATCHES, self.batches.steps_per_epoch)
        swad.apply(self.batches[step].images for step in range(count))
        last = len(losses) - 1
        valley = find_valley(losses, self.settings.swad) or Valley(last, last, closed=False)
        ends = [0, *(int(row["step"]) for row in progress.evaluations)]
        progress.averaged_from, progress.best_step = ends[valley.first] + 1, ends[valley.last + 1]
        progress.best_weights = snapshot(self.method)
        log.info("SWAD: the mean of steps %d to %d", progress.averaged_from, progress.best_step)

    def _save(self) -> None:
        self._read_losses()
        tensors = self.method.state_dict().values()
        self._require_finite(all(tensor.isfinite().all() for tensor in tensors))
        if distributed.leads():
            save_state(self.run / Run.STATE, self.method, self._parts, self.progress)
        self._read_at = self._saved_at = time.perf_counter()
