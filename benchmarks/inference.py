"""From JPEG files to predictions, start-up included, beside the usual script.

    python benchmarks/inference.py RUN FOLDER [--device cuda]

RUN is a ResNet-18 run at 224 pixels, and FOLDER has 2,000 JPEG files or more in class folders.
"""

import argparse
import csv
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from common import hardware, interleaved, modekit, run
from PIL import Image

from modekit.cli.show import table
from modekit.core.data.listing import list_images
from modekit.export import export
from modekit.infer import Predictor
from modekit.infer.runtime import ort
from modekit.train import load_run

PHOTOS = 96


def save_for_torchvision(run_folder: Path, path: Path) -> None:
    classifier = load_run(run_folder, device="cpu").method.classifier
    head = {f"fc.{name}": value for name, value in classifier.head.state_dict().items()}
    torch.save(classifier.backbone.state_dict() | head, path)


def make_photos(paths: list[str], folder: Path) -> None:
    """Twelve megapixels each, with a sensor's noise so that they are as costly as real ones."""
    (folder / "any").mkdir(parents=True)
    grain = np.random.default_rng(0).integers(-8, 9, (3000, 4000, 3), np.int16)
    pixels = np.asarray(Image.open(paths[0]).convert("RGB").resize((4000, 3000)))
    first = folder / "any" / "0.jpg"
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(first, quality=90)
    for number in range(1, PHOTOS):
        first.with_stem(str(number)).hardlink_to(first)


def bare_rate(model: Path, device: str) -> float:
    """Images a second of a default session on ready arrays, at the better of two batch sizes."""
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    session, rates = ort.InferenceSession(model, providers=[provider]), []
    for size in (8, 64):
        feed = {"image": np.random.default_rng(0).integers(0, 256, (size, 224, 224, 3), np.uint8)}
        session.run(None, feed)
        start, images = time.perf_counter(), 0
        while time.perf_counter() - start < 5:
            images += len(session.run(None, feed)[0])
        rates.append(images / (time.perf_counter() - start))
    return max(rates)


def accuracy(predictions: Path) -> float:
    with predictions.open() as file:
        rows = list(csv.DictReader(file))
    return sum(Path(row["path"]).parent.name == row["label"] for row in rows) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    paths = list(list_images([str(given.folder)], []))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        files = {
            precision: export(
                given.run, out=scratch / f"{precision}.onnx", precision=precision
            ).path
            for precision in ("fp32", "int8" if given.device == "cpu" else "fp16")
        }
        save_for_torchvision(given.run, scratch / "weights.pt")
        make_photos(paths, scratch / "photos")
        usual = [sys.executable, Path(__file__).with_name("usual_script.py")]

        print(f"{hardware()}, on {given.device}")
        for folder, count in ((given.folder, len(paths)), (scratch / "photos", PHOTOS)):
            base, _ = run([*usual, folder, scratch / "weights.pt", scratch / "usual.csv"])
            rows = [["usual script", f"{count / base:.1f}", "1.00", ""]]
            for precision, model in files.items():
                out = scratch / "out.csv"
                seconds, _ = run(
                    modekit("predict", model, folder, "--out", out, "--device", given.device)
                )
                score = f"{accuracy(out):.2%}" if folder == given.folder else ""
                rows.append([precision, f"{count / seconds:.1f}", f"{base / seconds:.2f}", score])
                if precision == "fp32" and folder == given.folder:
                    share = count / seconds / bare_rate(model, given.device)
                    print(f"fp32 reaches {share:.0%} of the bare session's rate")
            table([f"{count} images of {folder.name}", "a second", "speed-up", "accuracy"], rows)
        for precision, model in files.items():
            predictor = Predictor(model, device=given.device, batch_size=1)
            times = interleaved({"one": lambda p=predictor: p.predict(paths[0])}, 50)["one"]
            print(f"One image, from its file, in {precision}: {1000 * median(times):.1f} ms")


if __name__ == "__main__":
    main()
