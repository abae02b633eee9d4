"""OpenVINO beside ONNX Runtime on exported models, without decoding.

python benchmarks/openvino_rate.py FOLDER MODEL.onnx...

It needs `pip install openvino`. Where a CPU has bfloat16, that is OpenVINO's default.
"""

import argparse
import random
import sys
from functools import partial
from statistics import median

import numpy as np
from common import hardware, interleaved

from modekit.cli.show import table
from modekit.core import load_image
from modekit.core.data.listing import list_images
from modekit.core.loading import cores
from modekit.infer import Predictor

sys.modules["openvino_telemetry"] = None  # or its import reports to Intel
import openvino  # noqa: E402

BATCH = 8


def compare(path: str, files: list[str], rounds: int, threads: int) -> list[list[str]]:
    predictor = Predictor(path, device="cpu", batch_size=BATCH, threads=threads)
    images = np.stack([load_image(file, predictor.card.frame) for file in files])
    batches = np.split(images, range(BATCH, len(images), BATCH))
    runs = {"ONNX Runtime": predictor.probabilities}
    for name, precision in (("f32", {"INFERENCE_PRECISION_HINT": "f32"}), ("default", {})):
        options = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False, **precision}
        compiled = openvino.Core().compile_model(path, "CPU", options)
        runs[f"OpenVINO, {name}"] = lambda batch, model=compiled: model(batch)[0]
    answers = {name: np.concatenate(list(map(run, batches))) for name, run in runs.items()}
    timed = interleaved({name: partial(run, batches[0]) for name, run in runs.items()}, rounds)
    expected, base = answers["ONNX Runtime"], np.array(timed["ONNX Runtime"])
    return [
        [
            path,
            name,
            f"{len(batches[0]) / median(timed[name]):.1f}",
            f"{median(base / timed[name]):.2f}",
            f"{np.abs(found - expected).max():.1g}",
            f"{(found.argmax(axis=1) == expected.argmax(axis=1)).mean():.1%}",
        ]
        for name, found in answers.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", type=int, default=32, help="on which the answers are compared")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=cores())
    given = parser.parse_args()
    files = list(list_images([given.folder], []))
    files = random.Random(0).sample(files, min(given.images, len(files)))
    print(f"{hardware()}, OpenVINO {openvino.get_version()}")
    rows = [r for path in given.models for r in compare(path, files, given.rounds, given.threads)]
    columns = ["model", "runtime", "a second", "times", "largest difference", "same label"]
    table(columns, rows, left=2)


if __name__ == "__main__":
    main()
