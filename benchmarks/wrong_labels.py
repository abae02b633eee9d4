"""With 5% of a folder's labels swapped, the share of those that a report lists in the first 10%.

python benchmarks/wrong_labels.py RUN FOLDER...
"""

import argparse
from dataclasses import replace

import numpy as np

from modekit.cli.show import table
from modekit.core.data.index import index_dataset
from modekit.core.evaluation import predict_labelled
from modekit.core.evaluation.labels import suspect_labels
from modekit.train import load_run

DRAWS = 10


def spread(shares: list[float]) -> str:
    return f"{np.mean(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folders", nargs="+")
    given = parser.parse_args()
    model, rows = load_run(given.run), []
    classes = model.card.classes
    for folder in given.folders:
        dataset = index_dataset(folder, model_classes=classes)
        found = predict_labelled(model, dataset, with_features=True)
        count, by_report, by_model = len(found), [], []
        for seed in range(DRAWS):
            random, labels = np.random.default_rng(seed), found.labels.copy()
            swapped = random.choice(count, count // 20, replace=False)
            labels[swapped] += random.integers(1, len(classes), len(swapped))
            labels %= len(classes)
            listed = suspect_labels(replace(found, labels=labels), dataset, classes)
            first = {suspect.path for suspect in listed[: count // 10]}
            by_report.append(np.mean([dataset.path(row) in first for row in found.rows[swapped]]))
            doubted = np.argsort(found.probabilities[np.arange(count), labels])[: count // 10]
            by_model.append(np.isin(swapped, doubted).mean())
        rows.append([folder, count, f"{found.accuracy:.1%}", spread(by_report), spread(by_model)])
    table(["folder", "images", "accuracy", "the report", "the model alone"], rows)


if __name__ == "__main__":
    main()
