"""Copies a small data set out of a large one, for `results/few-images.toml`.

    python benchmarks/few_images.py PACS FOLDER

Each source keeps 40 images of each class. The domain `others` has up to 60 more of each.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

from modekit.core.data.index import index_dataset

SOURCES, KEPT, OTHERS = ("art_painting", "cartoon", "photo"), 40, 60

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path)
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    dataset, random = index_dataset(given.pacs), np.random.default_rng(0)
    for source in SOURCES:
        in_source = dataset.domains == dataset.domain_names.index(source)
        for label, name in enumerate(dataset.classes):
            rows = random.permutation(np.flatnonzero(in_source & (dataset.labels == label)))
            for number, row in enumerate(rows[: KEPT + OTHERS]):
                folder = given.out / (source if number < KEPT else "others") / name
                folder.mkdir(parents=True, exist_ok=True)
                path = Path(dataset.path(row))
                shutil.copyfile(path, folder / f"{source}-{number}{path.suffix}")
