"""What `modekit adapt` gains. Each run adds a line to results/adapt.jsonl.

python benchmarks/adaptation.py RUN SITE [--teacher MODEL] [--classes A,B] [KEY=VALUE ...]

SITE is a folder of labelled images. It adapts on up to 1,000 of them, copied without their labels,
and scores on up to 1,500 others. The teacher also serves `diagnose` as the parent's referee.
"""

import argparse
import json
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import hardware, unlabelled_copy

from modekit.core.data.index import index_dataset
from modekit.core.predictions import predict_rows
from modekit.theory import diagnose
from modekit.train import adapt, load_run
from modekit.train.data.cache import cache_folder
from modekit.train.hardware.cpu import keep_freed_memory
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import cached_model

RECORDS = Path(__file__).resolve().parents[1] / "results" / "adapt.jsonl"
LEARNED, SCORED = 1000, 1500


def measure(given: argparse.Namespace, out: Path) -> dict[str, object]:
    parent = load_run(given.run)
    dataset = index_dataset(given.site, model_classes=parent.card.classes, require_labels=False)
    rows = np.random.default_rng(0).permutation(len(dataset))
    if given.classes:
        rows = rows[[dataset.entries[row].label in given.classes.split(",") for row in rows]]
    images = RunImages(parent.run, parent.card.frame)
    trained = {Path(images.paths[row]).resolve() for row in images.training}
    rows = rows[[Path(dataset.path(row)).resolve() not in trained for row in rows]]
    learned, others = np.split(rows, [min(LEARNED, len(rows) * 6 // 10)])
    site = unlabelled_copy(map(dataset.path, learned), out / "site")
    settings = dict(text.split("=") for text in given.settings)
    start = time.perf_counter()
    result = adapt(
        given.run, target=site, teacher=given.teacher, out=out / "run", settings=settings
    )
    seconds = time.perf_counter() - start
    models = [parent, load_run(result.run)]
    if parent.card.method == "probe":
        models = [cached_model(model, cache_folder(model.settings.data.cache)) for model in models]
    before, after = (predict_rows(m, dataset, others[:SCORED], "Scoring") for m in models)
    estimate = given.teacher and diagnose(parent, site, referee=given.teacher)
    return {
        "parent": f"{parent.card.method} on {parent.card.backbone}",
        "site": given.site.name,
        "classes": given.classes,
        "teacher": given.teacher and given.teacher.name,
        "settings": settings,
        "learned": len(learned),
        "scored": len(after),
        "before": round(before.accuracy, 4),
        "after": round(after.accuracy, 4),
        "sources_before": round(result.before.source_accuracy, 4),
        "sources_after": round(result.after.source_accuracy, 4),
        "kept": result.kept,
        "estimate": estimate and [estimate.estimated_accuracy, *estimate.accuracy_range],
        "seconds": round(seconds),
        "threads": torch.get_num_threads(),
        "hardware": hardware(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("site", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--teacher", type=Path)
    parser.add_argument("--classes", help="keep only these at the site")
    parser.add_argument("--out", type=Path, help="keep the site and the run here")
    arguments = parser.parse_intermixed_args()
    logging.basicConfig(level=logging.WARNING)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        line = json.dumps(measure(arguments, arguments.out or Path(scratch)))
    print(line)
    with RECORDS.open("a") as records:
        records.write(line + "\n")
