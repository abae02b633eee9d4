"""Whether exploring styles nearer to the target goes with a larger gain over ERM.

    python benchmarks/exploration.py [SWEEP...]

Each SWEEP must still have its runs. Every run that explores is paired with the `erm` of its target
and seed. The pairs are kept in results/exploration.jsonl, from which the correlations are printed.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from modekit.core.run import Run
from modekit.theory.from_run import bound

RECORDS = Path(__file__).resolve().parents[1] / "results" / "exploration.jsonl"

Record = dict[str, Any]


def pairs(sweep: Path, done: set[str]) -> Iterator[Record]:
    for baseline in sorted(sweep.glob("**/runs/erm_*")):
        for run in sorted(baseline.parent.glob("*" + baseline.name.removeprefix("erm"))):
            name = f"{sweep.name}/{run.name}"
            if (
                run == baseline
                or name in done
                or not (Run(run).finished and Run(baseline).finished)
            ):
                continue
            found = bound(run, samples=64, network_samples=48).explored
            own, erm = (Run(each).read(Run.RESULT, dict) for each in (run, baseline))
            if found and found.distance is not None:
                yield {
                    "run": name,
                    "gain": own["target_balanced_accuracy"] - erm["target_balanced_accuracy"],
                } | {key: getattr(found, key) for key in ("distance", "unexplored", "floor")}


def report(records: list[Record]) -> None:
    """The interval is Fisher's, with the variance of Bonett and Wright (2000)."""
    gains = [each["gain"] for each in records]
    for unit, meaning in (("floor", "the target's floor"), ("unexplored", "that before exploring")):
        rho = spearmanr([each["distance"] / each[unit] for each in records], gains).statistic
        margin = 1.96 * np.sqrt((1 + rho**2 / 2) / (len(records) - 3))
        low, high = np.tanh(np.arctanh(rho) + np.array([-margin, margin]))
        print(f"The distance over {meaning}: {rho:+.2f} ({low:+.2f} to {high:+.2f})")
    print(f"Spearman's correlation with the gain, over {len(records)} pairs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", type=Path)
    records = list(map(json.loads, RECORDS.read_text().splitlines())) if RECORDS.exists() else []
    for sweep in parser.parse_args().sweeps:
        for record in pairs(sweep, {each["run"] for each in records}):
            records.append(record)
            with RECORDS.open("a") as file:
                file.write(json.dumps(record) + "\n")
    report(records)


if __name__ == "__main__":
    main()
