"""Prints the table of comparisons in docs/results.md, from the records in this folder."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from scipy.stats import ttest_1samp

from modekit.train.sweep import table


class Comparison(NamedTuple):
    label: str
    sweep: str
    variant: str
    baseline: str


COMPARISONS = [
    ("MODE-X above ERM?", "sites", "mode-x", "erm"),
    ("", "pacs", "mode-x", "erm"),
    ("", "few-images", "mode-x", "erm"),
    ("", "families-digits", "mode-x", "erm"),
    ("MODE-X above TrivialAugment?", "sites", "mode-x", "trivial"),
    ("MODE-X above MODE-F?", "pacs", "mode-x", "mode-f"),
    ("The paper's MODE above ERM?", "pacs", "mode-f", "erm"),
    ("", "pacs", "mode-a", "erm"),
    ("", "search", "mode-f", "erm"),
    ("Its search above random mixing?", "pacs", "mode-f", "random"),
    ("The same, at equal time", "search", "mode-f", "random-long"),
    ("The same, in runs three times as long", "search", "mode-f-thrice", "random-thrice"),
    ("The fast search as good as the exact one?", "search", "mode-f", "mode-f-exact"),
    ("Frozen batch-norm statistics?", "pacs", "erm-best", "erm"),
    ("", "held-out", "erm-frozen", "erm"),
    ("SWAD?", "held-out", "share-swad", "share"),
    ("Stronger augmentation?", "held-out", "share-augment", "share"),
]


@cache
def accuracies(sweep: str) -> dict[str, dict[tuple[str, int], float]]:
    """In points: for each variant, by target and seed."""
    metric = "balanced-accuracy" if sweep == "sites" else "accuracy"
    rows = table(Path(__file__).parent / sweep, metric=metric).rows
    return {row.method: {(c.target, c.seed): 100 * c.accuracy for c in row.chosen} for row in rows}


def gaps(comparison: Comparison) -> list[float]:
    """One difference for each target and seed that both sides have."""
    runs = accuracies(comparison.sweep)
    ours, theirs = runs[comparison.variant], runs[comparison.baseline]
    return [ours[pair] - theirs[pair] for pair in ours if pair in theirs]


def judge(differences: list[float]) -> tuple[str, str, str]:
    """The mean, its 95% interval by Student's t, and what that interval allows one to claim."""
    if not differences:
        return "", "", "not run"
    mean = f"{fmean(differences):+z.1f}"
    if len(differences) == 1:
        return mean, "", "unclear"
    low, high = ttest_1samp(differences, 0).confidence_interval()
    answer = "**above**" if low > 0 else "**below**" if high < 0 else "unclear"
    return mean, f"{low:+.1f} to {high:+.1f}", answer


def lines() -> Iterator[str]:
    yield "| question | sweep | variant | against | pairs | points | 95% interval | answer |"
    yield "|---" * 8 + "|"
    for each in map(Comparison._make, COMPARISONS):
        differences, sides = gaps(each), (f"`{each.variant}`", f"`{each.baseline}`")
        cells = each.label, each.sweep, *sides, str(len(differences)), *judge(differences)
        yield f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("\n".join(lines()))
