"""A back-test of the diagnosis: its estimate, its range, its verdict, and the interval of labels.

    python benchmarks/estimators.py --digits DIGITS --pacs PACS --out FOLDER

It trains short runs, and keeps them and their answers in FOLDER, so it can be repeated.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

import numpy as np
import sites

from modekit.cli.show import table
from modekit.core.centring import Centring
from modekit.core.run import Run
from modekit.theory.diagnosis.assess import Known, assess
from modekit.theory.diagnosis.estimators import Calibration, cot
from modekit.theory.diagnosis.labels import from_random_sample, narrowed
from modekit.theory.diagnosis.results import Assessment
from modekit.train import load_run
from modekit.train.hardware.cpu import keep_freed_memory

# The estimates were designed on these models of PACS, and on all of the digits.
DESIGN = ("erm-cartoon",)
LABELS, DRAWS = 50, 1000


@dataclass(frozen=True)
class Pair:
    case: sites.Case
    validation: float
    plain: dict[str, float]
    alone: Assessment
    refereed: Assessment | None
    opinion: sites.Opinion | None

    @property
    def part(self) -> str:
        design = self.case.data == "digits" or self.case.model in DESIGN
        return f"{self.case.data}, {'design' if design else 'test'}"


def pairs_of(name: str, data: Path, out: Path) -> Iterator[Pair]:
    cases, card = sites.cases(name, data, out), Run(out / name).card()
    calibration = Calibration.of(card)
    known = Known(Centring(load_run(out / name).source_features(), len(card.classes)))
    for case, opinion in zip_longest(cases, sites.opinions(name, data, out)):
        found = case.seen.predictions
        plain = {"validation": calibration.accuracy, "confidence": found.confidence.mean()}
        plain["COT"] = cot(found.probabilities, calibration.class_mix)
        judged = opinion and replace(known, referee=opinion[0], opinions=opinion[1:])
        refereed = judged and assess(card, case.seen, None, 0, judged)
        alone = assess(card, case.seen, None, 0, known)
        yield Pair(case, calibration.accuracy, plain, alone, refereed, opinion)


def summary(scored: list[tuple[Assessment, float]]) -> list[str]:
    """The mean error, the ranges that hold the truth, and their mean width."""
    if not scored:
        return [""] * 3
    error = fmean(abs(found.estimated_accuracy - truth) for found, truth in scored)
    held = sum(f.accuracy_range[0] <= truth <= f.accuracy_range[1] for f, truth in scored)
    width = fmean(np.ptp(found.accuracy_range) for found, _ in scored)
    return [f"{100 * error:.1f}", f"{held}/{len(scored)}", f"{100 * width:.1f}"]


def report(pairs: list[Pair]) -> None:
    def shown(found: Assessment | None) -> str:
        if found is None:
            return ""
        value, low, high = (
            round(100 * v) for v in (found.estimated_accuracy, *found.accuracy_range)
        )
        return f"{found.verdict} {value} ({low}-{high})"

    table(
        ["model", "site", "validation", "true", "alone", "with the referee"],
        [
            [
                *(p.case.model, f"{p.case.kind} {p.case.name}"),
                *(round(100 * p.validation), round(100 * p.case.accuracy)),
                *(shown(p.alone), shown(p.refereed)),
            ]
            for p in pairs
        ],
        left=2,
    )
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.part, pair.case.kind].append(pair)
        groups[pair.part, "~all"].append(pair)
    rows = [
        [
            *(part, kind.lstrip("~")),
            *(
                f"{100 * fmean(abs(p.plain[k] - p.case.accuracy) for p in own):.1f}"
                for k in own[0].plain
            ),
            *summary([(p.alone, p.case.accuracy) for p in own]),
            *summary([(p.refereed, p.case.accuracy) for p in own if p.refereed]),
        ]
        for (part, kind), own in sorted(groups.items())
    ]
    print("\nErrors and widths, in points")
    names = [*pairs[0].plain, "alone", "held", "width", "refereed", "held", "width"]
    table(["", "sites", *names], rows, left=2)
    for name, lost in (("under 5", (-1, 0.05)), ("over 20", (0.2, 1))):
        own = [p for p in pairs if lost[0] < p.validation - p.case.accuracy < lost[1]]
        for kind in ("alone", "refereed"):
            verdicts = [found.verdict for p in own if (found := getattr(p, kind))]
            counts = ", ".join(f"{verdicts.count(v)} {v}" for v in ("near", "shifted", "far"))
            print(f"Of the sites that lost {name} points, {kind}: {counts}")


def report_labels(pairs: list[Pair]) -> None:
    """Each natural site's sample of 500 stands for an endless site, from which all are drawn."""
    random, rows = np.random.default_rng(0), []
    for pair in (p for p in pairs if p.case.kind == "natural" and p.opinion):
        predicted = pair.case.seen.predictions.predicted
        right, agrees = (
            predicted == pair.case.labels,
            predicted == pair.opinion[1].argmax(1),
        )
        row = [pair.case.name]
        for refereed in (False, True):
            low, high = np.transpose(
                [
                    narrowed(right[s[:LABELS]], agrees[s[:LABELS]], agrees[s]).interval
                    if refereed
                    else from_random_sample(right[s[:LABELS]]).interval
                    for s in random.integers(len(right), size=(DRAWS, len(right)))
                ]
            )
            covered = (low <= right.mean()) & (right.mean() <= high)
            row += [f"{covered.mean():.1%}", f"{100 * (high - low).mean():.1f}"]
        rows.append(row)
    print(f"\n{LABELS} labels, over {DRAWS} draws")
    table(["site", "coverage", "width", "with the referee", "width"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--digits", "--pacs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=sites.MODELS, choices=sites.MODELS)
    given = parser.parse_args()
    keep_freed_memory()
    folders = {name: getattr(given, sites.MODELS[name][0]) for name in given.models}
    pairs = [p for name, data in folders.items() if data for p in pairs_of(name, data, given.out)]
    report(pairs)
    report_labels(pairs)


if __name__ == "__main__":
    main()
