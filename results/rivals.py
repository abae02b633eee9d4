"""Prints the table of all methods in docs/results.md, from the records in digits/."""

from collections.abc import Iterator
from itertools import zip_longest
from math import ceil
from pathlib import Path

from modekit.train.sweep import table
from modekit.train.sweep.render import percent

SWEEP = Path(__file__).parent / "digits"
SIDE_BY_SIDE = 4


def entries() -> list[str]:
    """Three cells for each method, the most accurate first."""
    found = []
    for row in table(SWEEP).rows:
        mean, error = row.mean.mean, row.mean.error
        if mean is None or error is None or not row.mean.complete:
            raise SystemExit(f"{row.method} lacks runs. Finish the sweep first.")
        found.append((mean, f"`{row.method}` | {percent(row.mean)} | {row.cost:.1f}"))
    return [cells for _, cells in sorted(found, reverse=True)]


def lines() -> Iterator[str]:
    methods = entries()
    height = ceil(len(methods) / SIDE_BY_SIDE)
    columns = [methods[top : top + height] for top in range(0, len(methods), height)]
    yield "| method | accuracy | cost " * len(columns) + "|"
    yield "|---" * 3 * len(columns) + "|"
    for line in zip_longest(*columns, fillvalue="| |"):
        yield f"| {' | '.join(line)} |"


if __name__ == "__main__":
    print("\n".join(lines()))
