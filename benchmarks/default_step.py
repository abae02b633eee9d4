"""What a step of the default recipe costs, in steps of ERM with that recipe.

    python benchmarks/default_step.py [METHOD...]

The steps include drawing and augmenting the batch. MODE-X rotates and zooms every image.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median, quantiles

import torch
from common import hardware, interleaved
from steps import our_step

from modekit.core.data.shapes import draw_shapes
from modekit.train.data.dataset import Dataset
from modekit.train.fit.fitting import fitted_to
from modekit.train.fit.recipe import configure
from modekit.train.hardware.cpu import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["mode-x"])
    parser.add_argument("--rounds", type=int, default=15)
    given, steps = parser.parse_args(), {}
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        draw_shapes(Path(folder), each=10)
        for method in ("erm", *given.methods):
            own = {"geometry": "scale,turns"} if method == "mode-x" else {}
            settings = configure({"method": method, "backbone": "dinov2", "device": "cpu"} | own)
            sources = Dataset(folder, settings.data).sources(settings)
            steps[method] = our_step(fitted_to(settings, sources), sources, torch.device("cpu"))
    interleaved(steps, 2)  # warm-up
    seconds = interleaved(steps, given.rounds)
    print(f"{hardware()}; ERM's step takes {median(seconds['erm']):.2f} s")
    for method in given.methods:
        ratios = [own / erm for own, erm in zip(seconds[method], seconds["erm"], strict=True)]
        low, middle, high = quantiles(ratios)
        print(f"{method}: {middle:.2f}, with quartiles of {low:.2f} and {high:.2f}")


if __name__ == "__main__":
    main()
