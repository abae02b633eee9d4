"""`modekit train --auto`. Each run adds a line to results/auto.jsonl.

python benchmarks/auto.py DATA [CASE ...] [--targets A,B] [--seed N] [--out FOLDER] [--reuse SWEEP]

DATA has pacs/, digits/ and sites/, with the cases blood/, solar/ and maize/. The runs share one
process and the cache, so the times are those of a first run only with an empty MODEKIT_CACHE.
`--reuse` takes the network on all sources from a sweep of the default, which must have the same
settings. The times then leave it out, and `alone` has each single candidate's balanced accuracy on
the target, which is measured after the choice.
"""

import argparse
import json
import logging
import os
import resource
import shutil
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from common import hardware

from modekit.train import train, train_auto
from modekit.train.auto import search
from modekit.train.auto.recipes import recipes_for
from modekit.train.hardware.cpu import keep_freed_memory

RECORDS = Path(__file__).resolve().parents[1] / "results" / "auto.jsonl"
DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
CASES = ("pacs", "numbers", "shuffled", "ten-shot", "digits")
SITES, TRIAL = ("blood", "solar", "maize"), search.Search.trial


def linked_copy(pacs: Path, folder: Path, case: str, target: str) -> Path:
    """PACS with other class names, or with ten images of each class and source."""
    classes = sorted(path.name for path in (pacs / target).iterdir())
    renamed = {"numbers": list(map(str, range(7))), "shuffled": classes[3:] + classes[:3]}
    for domain in DOMAINS:
        for old, new in zip(classes, renamed.get(case, classes), strict=True):
            files = sorted((pacs / domain / old).iterdir())
            if case == "ten-shot" and domain != target:
                files = files[:: len(files) // 10][:10]
            (folder / domain / new).mkdir(parents=True)
            for file in files:
                (folder / domain / new / file.name).symlink_to(file.resolve())
    return folder


def reuse(run: Path) -> None:
    def trial(self: search.Search, name: str, *fold: Any, **parts: Any) -> Any:
        place = search.trials_of(self.out, name) / search.ALL_SOURCES
        if name.startswith("mode-x") and not fold and not place.exists():
            shutil.copytree(run, place)
        return TRIAL(self, name, *fold, **parts)

    search.Search.trial = trial


def alone(folder: Path, target: str, seed: int, network: Path) -> dict[str, float | None]:
    stored = json.loads((network / "result.json").read_text())
    scores = {"network": stored["target_balanced_accuracy"]}
    portfolio = [recipe.settings for recipe in recipes_for({}, {})]
    for backbone in (each.backbone for each in portfolio if each.method == "probe"):
        with tempfile.TemporaryDirectory() as out:
            probe = train(
                folder, method="probe", backbone=backbone, target=target, seed=seed, out=out
            )
        scores[backbone] = probe.target_balanced_accuracy
    return scores


def measure(data: Path, case: str, target: str, seed: int, keep: Path | None) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = data / ("digits" if case == "digits" else "pacs")
        if case in SITES:
            folder = data / "sites" / case
        elif case not in ("pacs", "digits"):
            folder = linked_copy(folder, Path(scratch, "data"), case, target)
        wall, cpu = time.perf_counter(), time.process_time()
        result = train_auto(
            folder, target=target, settings={"seed": seed}, out=keep or Path(scratch, "run")
        )
    return {
        "case": case,
        "target": target,
        "seed": seed,
        "target_accuracy": result.target_accuracy,
        "target_balanced_accuracy": result.target_balanced_accuracy,
        "reused_network": search.Search.trial is not TRIAL,
        "candidates": [asdict(candidate) for candidate in result.candidates],
        "cpu_seconds": round(time.process_time() - cpu),
        "wall_seconds": round(time.perf_counter() - wall),
        "process_peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "threads": torch.get_num_threads(),
        "load": round(os.getloadavg()[0], 1),
        "hardware": hardware(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--targets", default=",".join(DOMAINS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the runs here")
    parser.add_argument("--reuse", type=Path, metavar="SWEEP")
    given = parser.parse_args()
    if given.reuse and not set(given.cases) <= set(SITES):
        parser.error(f"--reuse is for the cases {', '.join(SITES)}")
    keep_freed_memory()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("modekit").setLevel(logging.INFO)
    for case in given.cases:
        for target in ["mnist_m"] if case == "digits" else given.targets.split(","):
            if given.reuse:
                [run] = given.reuse.glob(f"**/runs/mode-x_{target}_seed{given.seed}_draw0")
                reuse(run)
            found = measure(given.data, case, target, given.seed, given.out and given.out / target)
            if given.reuse:
                found["alone"] = alone(given.data / "sites" / case, target, given.seed, run)
            line = json.dumps(found)
            print(line, flush=True)
            with RECORDS.open("a") as records:
                records.write(line + "\n")
