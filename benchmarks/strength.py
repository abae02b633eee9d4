"""How hard the styles are that each search finds, on a run's own training images.

    python benchmarks/strength.py RUN [RUN ...] [--mechanism-of RUN]

Strength is the rise in mean loss above the uniform mix of 8 providers, as a part of the rise
that the paper's search finds from there (exact, K = 10).
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from modekit.cli.show import table
from modekit.train import load_run
from modekit.train.engine.method import use_bfloat16
from modekit.train.hardware.devices import uses_bfloat16
from modekit.train.runs.images import RunImages
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.fourier import FourierStyle

BATCH = 32
SEARCHES = {
    "uniform mix": SearchOptions(search="exact", providers=8, search_steps=0),
    "exact": SearchOptions(search="exact", providers=8),
    "random": SearchOptions(search="random"),
    "fast, 2 providers": SearchOptions(providers=2),
    "fast, 4 providers": SearchOptions(),
    "fast, 8 providers": SearchOptions(providers=8),
}


def mean_losses(run: Path, mechanism_of: Path | None, count: int) -> dict[str, float]:
    model = load_run(run)
    own = (load_run(mechanism_of) if mechanism_of else model).explorer()
    mechanism = own.mechanism if own else FourierStyle(model.card.size).to(model.device)
    classifier, sources = model.method.classifier, RunImages(model.run, model.card.frame).required()
    use_bfloat16(model.method, uses_bfloat16("auto", model.device))  # as in training
    rows = np.random.default_rng(0).permutation(sources.training)[:count]
    totals = dict.fromkeys(SEARCHES, 0.0)
    for seed, part in enumerate(np.array_split(rows, max(1, count // BATCH))):
        images = model.tensor(sources.pixels(part))
        labels = torch.from_numpy(sources.labels[part]).to(model.device)
        domains = torch.from_numpy(sources.domains[part]).to(model.device)
        for name, options in SEARCHES.items():
            explorer = Explorer(mechanism, options, model.card.size, len(model.card.sources))
            torch.manual_seed(seed)
            found = explorer.search(classifier, explorer.palette(images, domains), labels)
            with torch.no_grad():
                losses = F.cross_entropy(classifier(found.images), labels, reduction="sum")
            totals[name] += losses.item() / len(rows)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--mechanism-of", type=Path, help="search with this run's mechanism")
    parser.add_argument("--images", type=int, default=256)
    given = parser.parse_args()
    for run in given.runs:
        losses = mean_losses(run, given.mechanism_of, given.images)
        base, top = losses["uniform mix"], losses["exact"]
        rows = [
            [n, f"{loss:.2f}", f"{(loss - base) / (top - base):.0%}"] for n, loss in losses.items()
        ]
        table([str(run), "mean loss", "strength"], rows)


if __name__ == "__main__":
    main()
