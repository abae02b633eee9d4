"""`modekit train --auto` on PACS and on the digits. Each run adds a line to results/auto.jsonl.

python benchmarks/auto.py DATA [CASE ...] [--targets A,B]

DATA has pacs/ and digits/. The runs share one process and the cache, so the times are those of a
first run only with an empty MODEKIT_CACHE.
"""

import argparse
import json
import logging
import os
import resource
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch
from common import hardware

from modekit.train import train_auto
from modekit.train.hardware.cpu import keep_freed_memory

RECORDS = Path(__file__).resolve().parents[1] / "results" / "auto.jsonl"
DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
CASES = ("pacs", "numbers", "shuffled", "ten-shot", "digits")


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


def measure(data: Path, case: str, target: str, keep: Path | None) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = data / ("digits" if case == "digits" else "pacs")
        if case not in ("pacs", "digits"):
            folder = linked_copy(folder, Path(scratch, "data"), case, target)
        wall, cpu = time.perf_counter(), time.process_time()
        result = train_auto(folder, target=target, out=keep or Path(scratch, "run"))
    return {
        "case": case,
        "target": target,
        "target_accuracy": result.target_accuracy,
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
    parser.add_argument("--out", type=Path, help="keep the run of a single case here")
    given = parser.parse_args()
    keep_freed_memory()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("modekit").setLevel(logging.INFO)
    for case in given.cases:
        for target in ["mnist_m"] if case == "digits" else given.targets.split(","):
            line = json.dumps(measure(given.data, case, target, given.out))
            print(line, flush=True)
            with RECORDS.open("a") as records:
                records.write(line + "\n")
