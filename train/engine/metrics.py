"""A run's losses, times and scores: read from the device, logged and written."""

import json
import math
import time
from statistics import fmean
from typing import Self

import torch

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.files import write_text
from modekit.core.run import Run
from modekit.train.config.settings import Settings
from modekit.train.engine.board import Board
from modekit.train.engine.method import Losses
from modekit.train.engine.state import Progress, require_finite
from modekit.train.engine.validation import Scores
from modekit.train.hardware import distributed

_GPU_STEPS_BETWEEN_READINGS = 20  # reading a loss makes the host wait for the GPU
_STEPS_IN_STATUS = 20


class Metrics:
    """Fills the `series` and the `evaluations` of a run's progress."""

    def __init__(self, progress: Progress, run: Run, settings: Settings) -> None:
        self._progress, self._run, self._method = progress, run, settings.method
        self._unread: list[Losses] = []
        self._board = None
        if settings.tensorboard and distributed.is_main_process():
            self._board = Board(run / Run.BOARD, progress.step)
        self.restart_clock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._board:
            self._board.close()

    def restart_clock(self) -> None:
        """The time until now counts for no step."""
        self._read_at = time.perf_counter()

    def add_step(self, losses: Losses) -> None:
        self._check_names(losses)
        self._unread.append({name: value.detach() for name, value in losses.items()})
        if losses["loss"].is_cpu or len(self._unread) == _GPU_STEPS_BETWEEN_READINGS:
            self.read_losses()

    def read_losses(self) -> None:
        if not self._unread:
            return
        series, count, names = self._progress.series, len(self._unread), list(self._unread[0])
        values = torch.stack([losses[name].float() for name in names for losses in self._unread])
        distributed.average([values])
        for name, steps in zip(names, values.view(-1, count).tolist(), strict=True):
            series.setdefault(name, []).extend(steps)
        self._unread.clear()
        require_finite(math.isfinite(sum(series["loss"][-count:])))
        if self._board:
            for step in range(self._progress.step - count, self._progress.step):
                self._board.add(step + 1, {name: series[name][step] for name in names})
        before, self._read_at = self._read_at, time.perf_counter()
        series.setdefault("seconds", []).extend([(self._read_at - before) / count] * count)

    def add_evaluation(self, scores: Scores, epoch: float, lr: float, steps: int) -> None:
        """A row with the scores, and the mean of each loss since the row before."""
        step, rows = self._progress.step, self._progress.evaluations
        since = int(rows[-1]["step"]) if rows else 0
        means = {name: fmean(values[since:]) for name, values in self._progress.series.items()}
        if means:  # a parent is scored before any step
            means["seconds_per_step"] = means.pop("seconds")
        rows.append({"step": step, "epoch": epoch, "lr": lr, **means, **scores})
        if self._board:
            self._board.add(step, scores | {"lr": lr})
        shown = [f"loss {means['loss']:.3f}"] if means else []
        shown += [f"validation accuracy {scores['validation_accuracy']:.1%}"] if scores else []
        log.info("Step %d of %d: %s", step, steps, ", ".join(shown))

    def write(self) -> None:
        if distributed.is_main_process():
            lines = (json.dumps(row) + "\n" for row in self._progress.evaluations)
            write_text(self._run / Run.METRICS, "".join(lines))

    def status(self) -> str:
        series, shown = self._progress.series, {"loss": "loss", "explored_loss": "explored"}
        return "  ".join(
            f"{title} {fmean(series[name][-_STEPS_IN_STATUS:]):.3f}"
            for name, title in shown.items()
            if name in series
        )

    def _check_names(self, losses: Losses) -> None:
        earlier = self._unread[0].keys() if self._unread else self._progress.series.keys()
        names = ((earlier or losses.keys()) - {"seconds"}) | {"loss"}
        numbers = all(
            isinstance(value, torch.Tensor) and not value.ndim for value in losses.values()
        )
        if losses.keys() != names or not numbers:
            raise InputError(
                f"Every step of {self._method} must return {listing(sorted(names))}, each "
                f"a tensor with no dimensions. Step {self._progress.step} did not."
            )
