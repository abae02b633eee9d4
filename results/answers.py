"""Prints the table of answers in docs/results.md, from the records in this folder."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from scipy.stats import ttest_1samp

from modekit.train.sweep import table

SWEEPS = {"PACS": ["pacs"], "held-out": ["held-out"], "digits": ["search", "extras"]}


class Comparison(NamedTuple):
    label: str
    data: str
    variant: str
    baseline: str
    target: str | None = None


QUESTIONS = {
    "Is MODE above ERM?": [
        ("MODE-F", "PACS", "mode-f", "erm"),
        ("MODE-F, on sketch alone", "PACS", "mode-f", "erm", "sketch"),
        ("MODE-A", "PACS", "mode-a", "erm"),
        ("MODE-A, on sketch alone", "PACS", "mode-a", "erm", "sketch"),
        ("Random mixing", "PACS", "random", "erm"),
        ("MODE-F", "held-out", "mode-f", "erm"),
        ("MODE-F", "digits", "mode-f", "erm"),
        ("MODE-F, at equal time", "digits", "mode-f", "erm-long"),
    ],
    "Does the search beat random mixing?": [
        ("At equal steps", "PACS", "mode-f", "random"),
        ("At equal steps", "digits", "mode-f", "random"),
        ("At equal time", "digits", "mode-f", "random-long"),
        ("At equal time, with `share=0.3`", "digits", "mode-f-share", "random-share"),
        ("At equal time, three times as long", "digits", "mode-f-thrice", "random-thrice"),
    ],
    "Does the fast search match the exact one?": [
        ("With the same 8 providers", "digits", "mode-f-providers", "mode-f-exact"),
        ("With its default of 4", "digits", "mode-f", "mode-f-exact"),
        ("At equal time", "digits", "mode-f-thrice", "mode-f-exact"),
    ],
    "Is another search better?": [
        ("`share=0.3`, at about equal time", "digits", "mode-f-share", "mode-f"),
        ("`share=0.3`, at about equal time", "held-out", "share-long", "mode-f"),
        ("`beta=0.6`", "digits", "mode-f-beta", "mode-f"),
        ("`beta=0.6`", "held-out", "share-beta", "share"),
        ("8 providers", "digits", "mode-f-providers", "mode-f"),
        ("A warm-up", "digits", "mode-f-warm-up", "mode-f"),
    ],
    "What else helps?": [
        ("Frozen statistics, for ERM", "PACS", "erm-best", "erm"),
        ("Frozen statistics, for ERM", "held-out", "erm-frozen", "erm"),
        ("Frozen statistics, for MODE-F", "held-out", "mode-f-frozen", "mode-f"),
        ("Frozen statistics, with `share=0.3`", "held-out", "share-frozen", "share"),
        ("Frozen statistics in place of MODE-F", "PACS", "erm-best", "mode-f"),
        ("Frozen statistics in place of MODE-F", "held-out", "erm-frozen", "mode-f"),
        ("Stronger augmentation", "held-out", "share-augment", "share"),
        ("SWAD", "held-out", "share-swad", "share"),
        ("SWAD", "digits", "mode-f-swad", "mode-f"),
        ("MixStyle on top", "held-out", "share-mixstyle", "share"),
        ("MixStyle on top", "digits", "mode-f-mixstyle", "mode-f"),
        ("Both mechanisms", "digits", "both", "mode-f"),
    ],
    "Is a rival above MODE-F?": [
        ("CCFP", "digits", "ccfp", "mode-f"),
        ("MixStyle", "digits", "mixstyle", "mode-f"),
        ("FACT", "digits", "fact", "mode-f"),
        ("MODE-A", "PACS", "mode-a", "mode-f"),
        ("MODE-A", "digits", "mode-a", "mode-f"),
        ("DSU", "digits", "dsu", "mode-f"),
    ],
}


@cache
def accuracies(data: str) -> dict[str, dict[tuple[str, int], float]]:
    """In points: for each variant, by target and seed."""
    rows = table([Path(__file__).parent / name for name in SWEEPS[data]]).rows
    return {row.method: {(c.target, c.seed): 100 * c.accuracy for c in row.chosen} for row in rows}


def gaps(comparison: Comparison) -> list[float]:
    """One difference for each target and seed that both sides have."""
    runs = accuracies(comparison.data)
    ours, theirs = runs[comparison.variant], runs[comparison.baseline]
    pairs = [pair for pair in ours if pair in theirs and comparison.target in (None, pair[0])]
    return [ours[pair] - theirs[pair] for pair in pairs]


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
    yield "| question | data | variant | against | pairs | points | 95% interval | answer |"
    yield "|---" * 8 + "|"
    for question, comparisons in QUESTIONS.items():
        yield f"| **{question}** " + "| " * 7 + "|"
        for each in (Comparison(*fields) for fields in comparisons):
            differences = gaps(each)
            sides = f"`{each.variant}`", f"`{each.baseline}`"
            cells = each.label, each.data, *sides, str(len(differences)), *judge(differences)
            yield f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("\n".join(lines()))
