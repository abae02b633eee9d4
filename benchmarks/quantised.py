"""A run's int8 file against its fp32 file: the accuracy on a labelled folder, and the speed.

python benchmarks/quantised.py RUN FOLDER [--images 1000]
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
from common import hardware

from modekit.core.data.index import index_dataset
from modekit.core.loading import decode_batches
from modekit.export import export
from modekit.infer import Predictor

_BATCH = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1000)
    given = parser.parse_args()
    files = {"fp32": given.run / "model.onnx", "int8": given.run / "model-int8.onnx"}
    for precision, file in files.items():
        if not file.exists():
            print(export(given.run, precision=precision), flush=True)
    models = [Predictor(file, device="cpu", threads=1) for file in files.values()]
    card, dataset = models[0].card, index_dataset(given.folder)
    rows = np.random.default_rng(0).permutation(len(dataset))[: given.images]

    answers, seconds = ([], []), ([], [])
    for batch in decode_batches(map(dataset.path, rows), card.frame, _BATCH):
        for model, own, times in zip(models, answers, seconds, strict=True):
            start = time.thread_time()
            own.extend(model.probabilities(batch.images).argmax(axis=1))
            times.append(time.thread_time() - start)
    right = np.array(answers) == dataset.labels_among(card.classes)[rows]
    print(f"{hardware()}; {card.backbone}, {len(rows)} images, processor time of one thread")
    for (precision, file), correct, times in zip(files.items(), right, seconds, strict=True):
        size, rate = file.stat().st_size / 1e6, len(rows) / sum(times)
        print(f"{precision}: {correct.mean():.2%}, {size:.0f} MB, {rate:.1f} images a second")
    lost = right[0].astype(int) - right[1]
    print(f"Points lost: {100 * lost.mean():.2f} ± {100 * lost.std() / len(rows) ** 0.5:.2f}")
    print(f"The same label: {np.equal(*answers).mean():.1%}")
    print(f"Speed-up, the median over batches: {median(np.divide(*seconds)):.2f}")


if __name__ == "__main__":
    main()
