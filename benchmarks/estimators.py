"""A back-test of the estimators of accuracy, and of the verdict.

    python benchmarks/estimators.py --digits DIGITS --pacs PACS --out FOLDER

It trains short ERM runs, and keeps them and their predictions in FOLDER, so it can be repeated.
"""

import argparse
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from modekit.cli.show import table
from modekit.core.data.index import index_dataset
from modekit.core.predictions import Predictions
from modekit.core.signature import signatures
from modekit.theory.diagnosis.assess import assess
from modekit.theory.diagnosis.estimators import ESTIMATORS, Calibration
from modekit.theory.diagnosis.site import SAMPLE, Observation, Site, observe
from modekit.train import TrainedModel, load_run, train
from modekit.train.runs.images import RunImages

# Each model is scored on all the domains that it did not see.
SOURCES = {
    "digits": ["mnist,usps", "mnist,mnist_m", "mnist_m,usps", "mnist", "mnist_m", "usps"],
    "pacs": [
        "art_painting,cartoon,photo",
        "art_painting,cartoon,sketch",
        "art_painting,photo,sketch",
        "cartoon,photo,sketch",
        "art_painting,photo",
        "cartoon,sketch",
    ],
}
RECIPES: dict[str, dict[str, Any]] = {
    "digits": {"backbone": "convnet", "steps": 400, "settings": {"augment.flip": False}},
    "pacs": {"size": 96, "steps": 150},
}
MODELS_CORRUPTED = 2


def jpeg(image: Image.Image) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=8)
    return Image.open(file)


def noise(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image)
    noisy = np.random.default_rng(int(pixels.sum())).normal(pixels, 40)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "noise": noise,
    "darkness": lambda image: image.point(lambda value: value // 5),
    "jpeg": jpeg,
}


@dataclass(frozen=True)
class Pair:
    data: str
    kind: str
    name: str
    accuracy: float
    estimates: dict[str, float]
    verdict: str
    in_range: bool

    def error(self, estimator: str) -> float:
        return 100 * abs(self.estimates[estimator] - self.accuracy)


def observed(styles: np.ndarray, probabilities: np.ndarray, labels: np.ndarray) -> Observation:
    answers = Predictions.of(probabilities, labels)
    return Observation("", len(labels), [""] * len(labels), styles, answers)


def targets(model: TrainedModel, data: Path, corrupt: bool) -> Iterator[tuple[str, Observation]]:
    dataset = index_dataset(data)
    for domain in dataset.domain_names:
        if domain not in model.card.sources:
            yield f"natural {domain}", observe(model, Site.of(domain, dataset.only([domain]), 0))
    if not corrupt:
        return
    images, generator = RunImages(model.run, model.card.frame).required(), np.random.default_rng(0)

    def seen(rows: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> Observation:
        pixels = np.stack([np.asarray(change(Image.fromarray(p))) for p in images.pixels(rows)])
        answers = [model.probabilities(part) for part in np.array_split(pixels, 16)]
        return observed(signatures(pixels), np.vstack(answers), images.labels[rows])

    rows = generator.permutation(images.validation)
    for name, change in CORRUPTIONS.items():
        yield f"corrupted {name}", seen(rows[:SAMPLE], change)
    for name, ratio in (("mild", 0.8), ("strong", 0.4)):  # of each class to the one before
        kept = generator.random(len(rows)) < ratio ** images.labels[rows]
        yield f"skewed {name}", seen(rows[kept][:SAMPLE], lambda image: image)


def pairs_of(data_name: str, data: Path, out: Path) -> Iterator[Pair]:
    for number, sources in enumerate(SOURCES[data_name]):
        run = out / f"{data_name}-{sources.replace(',', '+')}"
        train(
            data, sources=sources, method="erm", lr=2e-3, out=run, resume=True, **RECIPES[data_name]
        )
        model, stored = load_run(run), run / "observed.npz"
        fields = ("signatures", "probabilities", "labels")
        if not stored.exists():
            found = targets(model, data, number < MODELS_CORRUPTED)
            parts = {t: {"signatures": s.signatures, **vars(s.predictions)} for t, s in found}
            np.savez(stored, **{f"{t}/{f}": part[f] for t, part in parts.items() for f in fields})
        arrays, calibration = np.load(stored), Calibration.of(model.card)
        for target in dict.fromkeys(key.split("/")[0] for key in arrays):
            styles, probabilities, labels = (arrays[f"{target}/{field}"] for field in fields)
            seen = observed(styles, probabilities, labels)
            diagnosis, accuracy = assess(model.card, seen, None, 0), seen.predictions.accuracy
            low, high = diagnosis.accuracy_range
            kind, name = target.split()
            sample = calibration.sample(probabilities, styles)
            estimates = {key: f(sample, calibration) for key, f in ESTIMATORS.items()}
            name = f"{sources} ({calibration.accuracy:.0%}) -> {name}"
            yield Pair(
                data_name,
                kind,
                name,
                accuracy,
                estimates,
                diagnosis.verdict,
                low <= accuracy <= high,
            )


def report(pairs: list[Pair]) -> None:
    table(
        ["sources (validation) -> target", "verdict", "true", *ESTIMATORS],
        [
            [p.name, p.verdict, *(f"{100 * v:.1f}" for v in (p.accuracy, *p.estimates.values()))]
            for p in pairs
        ],
    )
    groups: dict[str, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(f"{pair.data}, {pair.kind}", []).append(pair)
    print("\nMean absolute error, in points")
    rows = [
        [name, len(group), sum(p.in_range for p in group)]
        + [f"{fmean(p.error(key) for p in group):.1f}" for key in ESTIMATORS]
        for name, group in groups.items()
    ]
    table(["", "pairs", "in the shown range", *ESTIMATORS], rows)
    for data in dict.fromkeys(pair.data for pair in pairs):
        own = [pair for pair in pairs if pair.data == data]
        best = min(ESTIMATORS, key=lambda key: fmean(pair.error(key) for pair in own))
        spread = np.quantile([pair.error(best) for pair in pairs], 0.9)
        print(f"All pairs of {data} choose {best}. Nine in ten of all its errors: {spread:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SOURCES:
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    folders = {name: getattr(given, name) for name in SOURCES if getattr(given, name)}
    report([pair for name, data in folders.items() for pair in pairs_of(name, data, given.out)])


if __name__ == "__main__":
    main()
