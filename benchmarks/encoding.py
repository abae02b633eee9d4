"""Encoding for a probe: its rate beside the bare backbone's, and its memory as the data grows.

python benchmarks/encoding.py rate FOLDER [--backbone clip]
python benchmarks/encoding.py memory (Linux)
"""

import argparse
import sys
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
import torch
from common import hardware, run
from PIL import Image

from modekit.core.data.index import index_dataset
from modekit.core.loading import decode
from modekit.train.data.augment import to_float
from modekit.train.data.cache import load_shard
from modekit.train.hardware.cpu import OneDnnLinear
from modekit.train.methods.registry import resolve
from modekit.train.models.classifier import build_classifier
from modekit.train.probe.features import feature_caches

_IMAGES_A_ROUND, _BATCH = 64, 8
_TINY = "mlp-768"  # as many features as CLIP has, for next to no arithmetic


def encoder(backbone: str, cache: Path, **given: object):
    """The classifier, its frame, and a function from files to features, as a probe gets them."""
    settings = resolve({"method": "probe", "backbone": backbone, **given})
    classifier = build_classifier(backbone, settings.size, 2, settings.model).eval()
    [features] = feature_caches(classifier, backbone, settings.size, cache)

    def encode(paths: list[str]) -> np.ndarray:
        shard = load_shard("images", paths, settings.frame, cache, "none")
        return features.lookup(shard.keys["digest"], shard.pixels.__getitem__)

    return classifier, settings.frame, encode


def rate(folder: Path, backbone: str, rounds: int, scratch: Path) -> None:
    """Processor time, so that decoding counts in full although a thread of its own does it."""
    classifier, frame, encode = encoder(backbone, scratch)
    dataset, seconds = index_dataset(folder), []
    rows = np.random.default_rng(0).permutation(len(dataset))[: rounds * _IMAGES_A_ROUND]

    @torch.inference_mode()
    def bare(images: torch.Tensor) -> None:
        for batch in images.split(_BATCH):
            classifier.features(batch)

    for part in np.array_split(rows, rounds):
        paths = [dataset.path(row) for row in part]
        ready, times = to_float(torch.from_numpy(decode(paths, frame).images)), [process_time()]
        bare(ready)
        times.append(process_time())
        with OneDnnLinear():
            bare(ready)
        times.append(process_time())
        encode(paths)
        seconds.append(np.diff([*times, process_time()]))
    plain, onednn, ours = np.sum(seconds, axis=0)
    print(f"{backbone}, from files to the cache: {len(rows) / ours:.1f} images a core-second")
    print(f"Of the bare backbone's rate: {plain / ours:.0%}, and {onednn / ours:.0%} in oneDNN")


def memory(scratch: Path) -> None:
    generator, drawn = np.random.default_rng(0), 0
    (scratch / "images").mkdir()
    for count in (10_000, 100_000):
        for number in range(drawn, count):
            pixels = generator.integers(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(scratch / "images" / f"{number}.bmp")
        drawn = count
        _, peak = run([sys.executable, __file__, "encode", scratch / "images"])
        print(f"{count:,} images: {peak:.0f} MiB, with {count * 768 * 4 / 2**20:.0f} of features")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["rate", "memory", "encode"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--backbone", default="clip")
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args()
    print(f"{hardware()}; threads: {torch.get_num_threads()}")
    with tempfile.TemporaryDirectory() as name:
        if given.job == "rate":
            rate(given.folder, given.backbone, given.rounds, Path(name))
        elif given.job == "memory":
            memory(Path(name))
        else:
            *_, encode = encoder(_TINY, Path(name), size=8)
            encode([str(path) for path in given.folder.iterdir()])


if __name__ == "__main__":
    main()
