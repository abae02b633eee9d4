"""A table as Markdown, LaTeX or CSV. The names in it stay text in each."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Literal

from modekit.core.errors import unknown
from modekit.core.spreadsheet import csv_line
from modekit.train.sweep.summary import Figure, Row, Table

Grid = list[list[str]]  # the first row is the header

_SELECTIONS = {
    "validation": "Selected on the sources' validation images.",
    "leave-one-out": "Selected by leaving one source out.",
    "oracle": "ORACLE: selected on the target, so these are not figures for an unseen domain.",
}
_LATEX = {
    **{sign: "\\" + sign for sign in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    **{"[": "{[}", "*": "{*}", "\n": " ", "\r": " "},  # after a row's \\, these two are its options
}


def caption(table: Table) -> str:
    figures = [figure for row in table.rows for figure in _figures(row) if figure]
    metric = table.metric.replace("-", " ").capitalize()
    sentences = [f"{metric} (%), with the standard error over seeds.", _SELECTIONS[table.selection]]
    if table.baseline:
        sentences.append(f"Cost is a step's time over that of {table.baseline}.")
    if len(table.hardware) > 1:
        sentences.append("The runs had different hardware, so their minutes do not compare.")
    if not all(figure.complete for figure in figures):
        sentences.append("* marks a figure for which runs are missing.")
    return " ".join(sentences)


def grids(table: Table) -> list[Grid]:
    """The accuracies, by data set where there are several; those by target; any chosen settings."""
    sets = list(table.rows[0].sets) if table.rows else []
    against = [f"vs {table.baseline}", "cost"] if table.baseline else []
    main = [["method", *(sets or table.targets), "mean", *against, "minutes"]]
    for row in table.rows:
        cells = [row.method, *map(percent, [*(row.sets or row.targets).values(), row.mean])]
        if table.baseline:
            cells += [percent(row.difference, "+"), _number(row.cost)]
        main.append([*cells, _number(row.minutes)])
    chosen = [["method", "target", "seed", "draw", "step", "settings"]]
    for row in table.rows:
        for each in row.chosen:
            drawn = ", ".join(f"{key}={_number(value)}" for key, value in each.settings.items())
            numbers = map(str, (each.seed, each.draw, each.step))
            chosen.append([row.method, each.target, *numbers, drawn or "defaults"])
    drew = any(each.draw for row in table.rows for each in row.chosen)
    by_target = [["method", *table.targets]]
    by_target += ([row.method, *map(percent, row.targets.values())] for row in table.rows)
    return [main, *[by_target] * bool(sets), *[chosen] * drew]


def is_of_settings(header: list[str]) -> bool:
    return header[1:] == ["target", "seed", "draw", "step", "settings"]


def _figures(row: Row) -> list[Figure | None]:
    return [*row.targets.values(), *row.sets.values(), row.mean, row.difference]


def percent(figure: Figure | None, sign: str = "") -> str:
    if figure is None:
        return ""
    mean = "-" if figure.mean is None else f"{100 * figure.mean:{sign}.1f}"
    error = "" if figure.error is None else f" ± {100 * figure.error:.1f}"
    return mean + error + ("" if figure.complete else "*")


def _number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def _markdown(table: Table) -> Iterator[str]:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(cell.split()))

    yield text(caption(table)) + "\n"
    for header, *rows in grids(table):
        yield "\n"
        for row in [header, ["---"] * len(header), *rows]:
            yield f"| {' | '.join(map(text, row))} |\n"


def _latex(table: Table) -> Iterator[str]:
    """It needs the package booktabs."""
    escapes = str.maketrans(_LATEX)

    def line(row: list[str]) -> str:
        return " & ".join(cell.translate(escapes) for cell in row) + " \\\\\n"

    for header, *rows in grids(table):
        words = is_of_settings(header)
        title = f"Chosen settings. {_SELECTIONS[table.selection]}" if words else caption(table)
        columns = "l" * len(header) if words else "l" + "r" * (len(header) - 1)
        yield f"\\begin{{table}}\n\\centering\n\\caption{{{title.translate(escapes)}}}\n"
        yield f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n{line(header)}\\midrule\n"
        yield from map(line, rows)
        yield "\\bottomrule\n\\end{tabular}\n\\end{table}\n"


def _csv(table: Table) -> Iterator[str]:
    """A line for each figure, as a fraction."""
    columns = "selection,method,figure,target,mean,error,seeds,complete,cost,minutes,chosen"
    yield csv_line(columns.split(","))
    for row in table.rows:
        kinds = [*((table.metric, t) for t in table.targets), *(("mean", s) for s in row.sets)]
        kinds += [("mean", ""), ("difference", "")]
        for (kind, target), figure in zip(kinds, _figures(row), strict=True):
            if figure:
                chosen = [vars(each) for each in row.chosen if each.target == target]
                numbers = (figure.mean, figure.error, figure.seeds, figure.complete)
                rest = (row.cost, row.minutes, json.dumps(chosen) if chosen else "")
                yield csv_line([table.selection, row.method, kind, target, *numbers, *rest])


_FORMATS: dict[str, Callable[[Table], Iterator[str]]] = {
    "markdown": _markdown,
    "latex": _latex,
    "csv": _csv,
}


def format_table(table: Table, format: Literal["markdown", "latex", "csv"] = "markdown") -> str:
    """A table as text. LaTeX needs the package booktabs, and CSV has a line for each figure.

    Raises:
        InputError: The format is none of the three.
    """
    if format not in _FORMATS:
        raise unknown("format", format, _FORMATS)
    return "".join(_FORMATS[format](table))
