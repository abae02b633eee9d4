"""The size and the speed of exported models, beside the first one's.

python benchmarks/models.py MODEL.onnx...
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from common import hardware, interleaved

from modekit.infer import Predictor

IMAGES, ROUNDS = 32, 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    jobs = {}
    for path in parser.parse_args().models:
        model = Predictor(path)
        images = np.random.default_rng(0).integers(0, 256, (IMAGES, *model.card.size, 3), np.uint8)
        jobs[path] = partial(model.probabilities, images)
    rates = {path: IMAGES / median(each) for path, each in interleaved(jobs, ROUNDS).items()}
    first = next(iter(rates.values()))
    print(hardware())
    for path, rate in rates.items():
        megabytes = Path(path).stat().st_size / 1e6
        print(f"{path}: {megabytes:.0f} MB, {rate:.0f} images a second, {rate / first:.2f} times")


if __name__ == "__main__":
    main()
