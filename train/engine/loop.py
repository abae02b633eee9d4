"""The training loop. It knows no method by name, and never sees the target."""

import json
import math
import time
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from modekit.core.console import Bar, log
from modekit.core.errors import ModekitError
from modekit.core.files import write_text
from modekit.core.run import Run
from modekit.train.data.batches import Batches
from modekit.train.data.sources import Sources
from modekit.train.engine.interrupt import deferred_signals
from modekit.train.engine.method import Losses, Method
from modekit.train.engine.state import Progress, load_state, save_state, snapshot
from modekit.train.engine.update import Updater, learning_rate
from modekit.train.engine.validation import selection_score, validation_logits, validation_scores
from modekit.train.settings import Settings

_SECONDS_BETWEEN_SAVES = 120
_GPU_STEPS_BETWEEN_READINGS = 20  # reading a loss makes the host wait for the GPU
_STEPS_IN_STATUS = 20
_MOST_EVALUATIONS = 100


def reseed(seed: int, *occasion: int) -> None:
    """Make what follows a function of the seed and the occasion, so no generator is saved."""
    state = np.random.SeedSequence(seed, spawn_key=occasion).generate_state(1)
    torch.manual_seed(int(state[0]))


@dataclass
class Loop:
    run: Run
    settings: Settings
    method: Method
    sources: Sources
    batches: Batches
    steps: int
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self._updater = Updater(self.method.parameters(), self.settings.optimizer)
        self._unread: list[Losses] = []
        self._read_at = self._saved_at = time.perf_counter()

    def start(self) -> None:
        """Take up the run's saved state, or prepare the method and save the first."""
        if (self.run / Run.STATE).exists():
            self.progress = load_state(self.run / Run.STATE, self.method, self._updater)
            log.info("Resuming at step %d", self.progress.step)
        else:
            reseed(self.settings.seed, 1)
            self.method.prepare(self.batches.sample)
            self._save()

    def train(self) -> None:
        progress, per_epoch = self.progress, self.batches.steps_per_epoch
        on_gpu = self.method.classifier.mean.is_cuda
        epochs_apart = math.ceil(self.steps / per_epoch / _MOST_EVALUATIONS)
        period = self.settings.evaluate_every or per_epoch * epochs_apart
        self.method.train()
        self._read_at = time.perf_counter()
        with deferred_signals() as stop, Bar("Training", self.steps, progress.step) as bar:
            for step in range(progress.step, self.steps):
                reseed(self.settings.seed, 2, step)
                rate = learning_rate(self.settings.optimizer, step, self.steps, per_epoch)
                self._updater.set_rate(rate)
                losses = self.method.step(self.batches[step], self._updater)
                self._unread.append({name: value.detach() for name, value in losses.items()})
                progress.step = step + 1

                stopping = stop.is_set()
                evaluating = progress.step % period == 0 or progress.step == self.steps
                if not on_gpu or len(self._unread) == _GPU_STEPS_BETWEEN_READINGS:
                    self._read_losses()
                bar.advance(status=self._status())
                if evaluating:
                    self._evaluate(rate)
                overdue = time.perf_counter() - self._saved_at > _SECONDS_BETWEEN_SAVES
                if evaluating or stopping or overdue:
                    self._save()
                if stopping:
                    raise KeyboardInterrupt(
                        f"Stopped at step {progress.step} of {self.steps}, and saved."
                    )

    def _read_losses(self) -> None:
        if not self._unread:
            return
        series, count = self.progress.series, len(self._unread)
        for name in self._unread[0]:
            values = torch.stack([losses[name] for losses in self._unread]).tolist()
            series.setdefault(name, []).extend(values)
        self._unread.clear()
        self._require_finite(math.isfinite(sum(series["loss"][-count:])))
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
        logits = validation_logits(self.method.classifier, self.sources, self.settings.batch_size)
        self._require_finite(bool(logits.isfinite().all()))
        row = {
            "step": progress.step,
            "epoch": progress.step / self.batches.steps_per_epoch,
            "lr": rate,
            **{name: fmean(values[since:]) for name, values in progress.series.items()},
            **validation_scores(logits, self.sources),
        }
        row["seconds_per_step"] = row.pop("seconds")
        progress.evaluations.append(row)
        if (score := selection_score(row, self.settings.select_by)) >= progress.best_score:
            progress.best_step, progress.best_score = progress.step, score
            progress.best_weights = snapshot(self.method)
        lines = (json.dumps(row) + "\n" for row in progress.evaluations)
        write_text(self.run / Run.METRICS, "".join(lines))
        log.info(
            "Step %d of %d: loss %.3f, validation accuracy %.1f%%",
            *(progress.step, self.steps, row["loss"], 100 * row["validation_accuracy"]),
        )

    def _save(self) -> None:
        self._read_losses()
        tensors = self.method.state_dict().values()
        self._require_finite(all(tensor.isfinite().all() for tensor in tensors))
        save_state(self.run / Run.STATE, self.method, self._updater, self.progress)
        self._read_at = self._saved_at = time.perf_counter()
