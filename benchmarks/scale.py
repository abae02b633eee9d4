"""Time and memory as the data grows: indexing, the way to the first step, and predicting.

python benchmarks/scale.py (Linux)
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from common import hardware, modekit, run
from PIL import Image

_PICTURES = 100_000
INDEX = "import sys; from modekit.core.data.index import index_dataset; index_dataset(sys.argv[1])"


def fill(root: Path, count: int, pictures: list[Path]) -> None:
    """Five domains of fifty classes, as hard links."""
    for domain in range(5):
        for label in range(50):
            folder = root / f"site{domain}" / f"class{label}"
            folder.mkdir(parents=True)
            for number in range(domain * 50 + label, count, 250):
                (folder / f"frame_{number:08}.bmp").hardlink_to(pictures[number % len(pictures)])


def until_first_step(data: Path, out: Path) -> tuple[float, float]:
    """Seconds, and peak megabytes that the system cannot reclaim, until a run's first step."""
    options = ["--backbone", "convnet", "--size", 64, "--method", "erm", "--steps", 10**6]
    command = modekit("train", data, *options, "--out", out, "--set", f"data.cache={out}-cache")
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen([str(part) for part in command], stderr=subprocess.DEVNULL) as process:
        while not (out / "state.safetensors").exists():
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(status.split("RssAnon:")[1].split()[0]) / 1024)
            time.sleep(0.05)
        process.kill()
    return time.perf_counter() - start, peak


def main() -> None:
    print(hardware())
    print(f"modekit --help: {median(run(modekit('--help'))[0] for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as name:
        scratch, generator = Path(name), np.random.default_rng(0)
        pictures = [scratch / f"{number}.bmp" for number in range(_PICTURES)]
        for path in pictures:
            Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8)).save(path)
        sets = {count: scratch / f"set{count}" for count in (10_000, 100_000, 600_000)}
        for count, folder in sets.items():
            fill(folder, count, pictures)
        seconds, peak = run([sys.executable, "-c", INDEX, sets.pop(600_000)])
        print(f"Index of 600,000 files: {seconds:.1f} s, {peak:.0f} MB")

        tiny, model = ["--backbone", "convnet", "--size", 16, "--steps", 1], scratch / "model.onnx"
        run(
            modekit(
                "train", sets[10_000], *tiny, "--out", scratch / "tiny", "--set", "data.cache=off"
            )
        )
        run(modekit("export", scratch / "tiny", "--out", model))
        for count, folder in sets.items():
            seconds, peak = until_first_step(folder, scratch / f"run{count}")
            print(f"First step on {count:,} images: {seconds:.1f} s, {peak:.0f} MB not reclaimable")
            seconds, peak = run(modekit("predict", model, folder, "--out", scratch / "out.csv"))
            print(f"Predicting {count:,} images: {seconds:.1f} s, {peak:.0f} MB")


if __name__ == "__main__":
    main()
