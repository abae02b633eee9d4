"""Filling in the template of the report."""

from operator import attrgetter
from pathlib import Path

from modekit.core.files import StrPath, write_text
from modekit.core.outputs import protect
from modekit.core.pages import render, thumbnail
from modekit.theory.report import figures
from modekit.theory.results import Diagnosis


def write_report(diagnosis: Diagnosis, path: StrPath) -> None:
    """Write a diagnosis as one HTML page that needs no network.

    Args:
        diagnosis: What `diagnose` or `bound` returned.
        path: The file to write, whole or not at all.

    Raises:
        InputError: One of the target's most unusual images, which the page shows, is gone.
    """
    protect(path, "report")
    filters = {"percent": "{:.0%}".format, "number": number, "thumbnail": _thumbnail}
    adaptation = adaptation_rows(diagnosis) if diagnosis.parent else []
    values = {"d": diagnosis, "figures": figures, "adaptation": adaptation}
    write_text(Path(path), render(__package__, "report.html", filters, **values))


def adaptation_rows(d: Diagnosis) -> list[tuple[str, float, float]]:
    """Each term by name, of an adapted run's parent and of the run."""
    assert d.parent and d.explored
    paths = {
        "Lipschitz estimate": "lipschitz",
        "Risk on the sources": "risk",
        "Risk in the target's styles": "restyled_risk.risk",
        "Source term": "terms.source",
        "Exploration term": "terms.exploration",
        "Bound on the target's risk": "bound",
    }
    return [
        ("W to the nearest mixture", d.parent.min_distance, d.explored.min_distance),
        *((name, attrgetter(path)(d.parent), attrgetter(path)(d)) for name, path in paths.items()),
    ]


def _thumbnail(path: str) -> str:
    return thumbnail(path, 160)


def number(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
