"""The report's pictures, each as a data URL."""

import io
from typing import TYPE_CHECKING

import numpy as np

from modekit.core.pages import data_url
from modekit.core.pictures import figure
from modekit.core.scores import Floats
from modekit.theory.bound.results import CurvePoint
from modekit.theory.diagnosis.results import PastCheck
from modekit.theory.transport import SourceDistance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POINTS_DRAWN = 250
_MOST_IN_LEGEND = 12
_MOST_RATES, _MOST_TICKS = 6, 8


def _png(canvas: "Figure") -> str:
    content = io.BytesIO()
    canvas.savefig(content, format="png", dpi=150)
    return data_url(content, "png")


def _short(name: str) -> str:
    return name if len(name) <= 30 else f"...{name[-27:]}"


def distances(found: dict[str, SourceDistance]) -> str:
    rows = list(found.values())
    with figure(7, 1.1 + 0.4 * len(rows)) as canvas:
        axes = canvas.subplots()
        errors = np.abs([np.subtract(row.interval, row.distance) for row in rows]).T
        places, floors = range(len(rows)), [(row.floor + row.target_floor) / 2 for row in rows]
        axes.barh(places, [r.distance for r in rows], xerr=errors, color="#8fb4d9", label="W")
        axes.barh(places, floors, height=0.4, color="#33475b", label="floor: sampling alone")
        axes.set_yticks(places, map(_short, found))
        axes.invert_yaxis()
        canvas.legend(loc="outside upper right", ncols=2, frameon=False)
        return _png(canvas)


def style_map(clouds: dict[tuple[str, str], Floats]) -> str:
    """Signatures on their first two principal axes."""
    points = np.concatenate([cloud[:_POINTS_DRAWN] for cloud in clouds.values()])
    centre = points.mean(axis=0)
    principal = np.linalg.svd(points - centre, full_matrices=False)[2][:2]
    markers = {"source": {"s": 12, "alpha": 0.55}, "explored": {"s": 16, "marker": "x", "c": "k"}}
    markers["target"] = {"s": 18, "marker": "^", "c": "crimson", "alpha": 0.7}
    with figure(7, 4.5) as canvas:
        axes = canvas.subplots()
        drawn = {}
        for (kind, name), cloud in clouds.items():
            x, y = principal @ (cloud[:_POINTS_DRAWN] - centre).T
            dots = axes.scatter(x, y, linewidths=0.7, **markers[kind])  # type: ignore[arg-type]
            if kind != "source" or len(clouds) <= _MOST_IN_LEGEND:
                drawn[dots] = kind if kind == name else f"{kind}: {_short(name)}"
        axes.set(xlabel="first principal axis", ylabel="second principal axis")
        canvas.legend(drawn, drawn.values(), loc="outside right upper", frameon=False)
        return _png(canvas)


def history(checks: list[PastCheck]) -> str:
    """The checks in their order. Of many classes, those whose rates vary most."""
    places, flagged = range(len(checks)), any(each.unknown is not None for each in checks)
    rates = {name: [each.share(name) for each in checks] for name in checks[-1].predicted}
    names = sorted(rates, key=lambda name: -np.ptp(rates[name]))[:_MOST_RATES]
    with figure(7, 1.7 * (3 + flagged) + 0.6) as canvas:
        panels = canvas.subplots(3 + flagged, sharex=True)
        values = np.array([(each.estimated_accuracy, *each.accuracy_range) for each in checks]).T
        panels[0].errorbar(places, values[0], abs(values[1:] - values[0]), fmt="o-", capsize=2)
        panels[1].plot(places, [each.look_shift for each in checks], "o-")
        lines = [panels[2].plot(places, rates[name], "o-")[0] for name in names]
        panels[2].legend(lines, map(_short, names), bbox_to_anchor=(1, 1), loc=2, frameon=False)
        if flagged:
            panels[3].plot(places, np.array([each.unknown for each in checks], float), "o-")
        titles = "Estimated accuracy", "Change of the look", "Predicted classes", "Unknown images"
        for axes, title in zip(panels, titles, strict=False):
            axes.set_title(title, loc="left", fontsize=10)
            axes.set_ylim(-0.04, 1.04)
            axes.yaxis.set_major_formatter("{x:.0%}")
        ticks = places[:: 1 + (len(checks) - 1) // _MOST_TICKS]
        panels[-1].set_xticks(ticks, [f"{checks[i].time:%Y-%m-%d}" for i in ticks], rotation=30)
        return _png(canvas)


def trade_off(points: list[CurvePoint], over: str, own: float) -> str:
    values = [getattr(point, over) for point in points]
    with figure(7, 2.8) as canvas:
        terms, risk = canvas.subplots(1, 2)
        terms.plot(values, [point.bound for point in points], "k-", label="bound")
        terms.plot(values, [point.terms.source for point in points], label="source term")
        terms.plot(values, [point.terms.exploration for point in points], label="exploration term")
        terms.plot(values, [point.terms.epsilon for point in points], ":", label="epsilon")
        risk.plot(values, [point.risk for point in points], "o-", color="crimson", label="risk")
        for axes in (terms, risk):
            axes.axvline(own, color="grey", linestyle="--", linewidth=1)
            axes.set(xlabel=over, ylim=(0, 1.05 * axes.get_ylim()[1]))
        canvas.legend(loc="outside upper center", ncols=5, frameon=False)
        return _png(canvas)
