"""The plot of a run's losses and validation accuracy."""

from pathlib import Path

import numpy as np

from modekit.core.pictures import drawing
from modekit.train.engine.state import Progress

_POINTS = 60


def save_curves(progress: Progress, path: Path) -> None:
    windows = np.array_split(np.arange(progress.step), min(_POINTS, progress.step))
    rows = progress.evaluations
    steps = [row["step"] for row in rows]
    with drawing(path, 10, 3.8) as canvas:
        canvas.set_layout_engine("none")  # fitting the margins would take longer than drawing
        margins = {"left": 0.07, "right": 0.99, "bottom": 0.13, "top": 0.96}
        losses, accuracies = canvas.subplots(1, 2, gridspec_kw=margins)
        for name in sorted(progress.series.keys() - {"seconds"}):
            if "/" in name:  # one of a group of figures that are no losses
                continue
            values = np.array(progress.series[name])
            means = [values[window].mean() for window in windows]
            losses.plot([window[-1] + 1 for window in windows], means, label=name.replace("_", " "))
        losses.plot(steps, [row["validation_loss"] for row in rows], "ko:", label="validation loss")
        losses.set(xlabel="step", ylabel="loss")
        losses.legend()
        for name in ("accuracy", "balanced_accuracy", "worst_domain"):
            scores = [100 * row[f"validation_{name}"] for row in rows]
            accuracies.plot(steps, scores, "o-", label=name.replace("_", " "))
        accuracies.axvline(progress.best_step, color="grey", linestyle="--", label="kept")
        accuracies.set(xlabel="step", ylabel="on the sources' validation images (%)")
        accuracies.legend()
