"""Recall against false alarms, as the threshold on one class's probability moves."""

import io

import numpy as np

from modekit.core.pages import data_url
from modekit.core.pictures import figure
from modekit.core.predictions import Predictions

_SIDE, _DPI = 2.3, 130


def curve_url(found: Predictions, label: int, chosen: bool) -> str:
    """With a mark where the model's answers lie, which is red for a `chosen` operating point."""
    from matplotlib.ticker import PercentFormatter
    from sklearn.metrics import roc_curve

    own, flagged, content = found.labels == label, found.predicted == label, io.BytesIO()
    false_alarms, recall, _ = roc_curve(own, found.probabilities[:, label])
    with figure(_SIDE, _SIDE) as canvas:
        axes = canvas.subplots()
        axes.plot([0, 1], [0, 1], color="#dde3ea", linewidth=1)
        axes.plot(false_alarms, recall, color="#2563a8", clip_on=False)
        point = np.mean(flagged[~own]), np.mean(flagged[own])
        axes.plot(*point, "o", color="#c0392b" if chosen else "#1d2733", clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="false alarms", ylabel="recall")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks([0, 0.5, 1])
            axis.set_major_formatter(PercentFormatter(1))
        canvas.savefig(content, format="png", dpi=_DPI)
    return data_url(content, "png")
