"""Filling in the template of the report."""

from importlib.resources import files
from pathlib import Path

from modekit.core.files import StrPath, write_text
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
    from jinja2 import Environment, StrictUndefined

    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"percent": "{:.0%}".format, "number": number}
    template = files("modekit.theory.report").joinpath("report.html").read_text("utf-8")
    write_text(Path(path), environment.from_string(template).render(d=diagnosis, figures=figures))


def number(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
