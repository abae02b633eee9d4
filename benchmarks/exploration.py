"""Whether exploring styles nearer to the target goes with a larger gain over ERM.

    python benchmarks/exploration.py [SWEEP DATA...]

SWEEP names a sweep in results/, whose records give the gains. Its variants that draw their styles
at random are measured, as those styles need no trained network: MODE-X's are as at its first step.
The distances are kept in results/exploration.jsonl, from which the correlations are printed.
"""

import argparse
import json
import runpy
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr

from modekit.core.loading import decode
from modekit.theory.transport import wasserstein
from modekit.train.config.settings import Settings
from modekit.train.data.augment import to_float
from modekit.train.data.batches import Batches
from modekit.train.data.dataset import Dataset
from modekit.train.fit.fitting import fitted_to
from modekit.train.methods.mode.mode_x import ModeX
from modekit.train.methods.mode.objective import Mode
from modekit.train.methods.registry import build_method, resolve
from modekit.train.sweep.variants import read_variants

RESULTS = Path(__file__).resolve().parents[1] / "results"
RECORDS = RESULTS / "exploration.jsonl"
GROUPS = {
    "Real sites and PACS": ("sites", "pacs"),
    "Real sites": ("sites",),
    "PACS": ("pacs",),
    "Sets of families, on cartoon": ("families-held-out",),
    "Sets of families, on MNIST-M": ("families-digits",),
}
_IMAGES, _DRAWS = 256, 4
_NO_NETWORK = {"backbone": "mlp-8", "model.pretrained": False, "model.freeze_stages": 0}

Record = dict[str, Any]
accuracies = runpy.run_path(str(RESULTS / "answers.py"))["accuracies"]


@torch.no_grad()
def distances(dataset: Dataset, settings: Settings) -> Record:
    """From the target's amplitude spectra to those of ERM's batches, and of the explored images."""
    sources, target = dataset.sources(settings, asks=False), dataset.domains(settings).target
    settings = resolve(fitted_to(settings, sources).flat() | _NO_NETWORK)
    method = build_method(settings, 2, len(sources.dataset.domain_names), len(sources.dataset))
    assert target and isinstance(method, Mode)
    explorer, steps = method.explorer, count()
    batches = Batches(sources.examples(sources.training), settings, torch.device("cpu"))
    generator, size = np.random.default_rng(0), min(_IMAGES, len(target))
    found: dict[str, list[float]] = {"unexplored": [], "explored": []}
    for _ in range(_DRAWS):
        paths = [target.path(row) for row in generator.permutation(len(target))[:size]]
        pixels = torch.from_numpy(decode(paths, settings.frame).images)
        theirs = explorer.mechanism.split(to_float(pixels))[0].numpy()
        images: dict[str, list[torch.Tensor]] = {name: [] for name in found}
        for _ in range(0, size, batches.size):
            torch.manual_seed(step := next(steps))  # all variants restyle the same images
            batch = batches[step]
            images["unexplored"].append(batch.images)
            batch = method.at_another_site(batch) if isinstance(method, ModeX) else batch
            images["explored"].append(explorer.palette(batch.images, batch.domains).corner(1))
        for name, parts in images.items():
            ours = explorer.mechanism.split(torch.cat(parts)[:size])[0].numpy()
            found[name].append(wasserstein(theirs, ours))
    return {name: fmean(each) for name, each in found.items()}


def pairs(sweep: str, data: Path) -> Iterator[Record]:
    """One for each target and each way of drawing styles."""
    prefix = f"{data.name}/" if (RESULTS / sweep / "sets").exists() else ""
    file = RESULTS / f"{sweep}.toml"
    variants = read_variants({}, None, file, {"device": "cpu"}, {}, None, False)[1]
    dataset, seen = Dataset(data, variants[0].settings.data), set()
    for variant in variants:
        options = variant.settings.options
        way = options.get("families", ()), options.get("chain")
        if options.get("search") != "random" or "adain" in way[0] or way in seen:
            continue
        seen.add(way)
        for name in sorted({name for name, _ in accuracies(sweep).get(variant.name, ())}):
            if name.startswith(prefix):
                settings = resolve(variant.given | {"target": name.removeprefix(prefix)})
                about = {"sweep": sweep, "variant": variant.name, "target": name}
                yield about | distances(dataset, settings)


def gain(pair: Record) -> float:
    """Over ERM, as the mean over the seeds that both have."""
    ours, erm = (accuracies(pair["sweep"])[name] for name in (pair["variant"], "erm"))
    return fmean(ours[run] - erm[run] for run in ours.keys() & erm if run[0] == pair["target"])


def lines(records: list[Record]) -> Iterator[str]:
    """The interval is Fisher's, with the variance of Bonett and Wright (2000)."""
    yield "| runs | pairs | brought nearer | rank correlation | 95% interval |"
    yield "|---" * 5 + "|"
    for name, sweeps in GROUPS.items():
        if len(own := [each for each in records if each["sweep"] in sweeps]) < 4:
            continue
        ratios = np.array([each["explored"] / each["unexplored"] for each in own])
        rho = spearmanr(ratios, list(map(gain, own))).statistic
        margin = 1.96 * np.sqrt((1 + rho**2 / 2) / (len(own) - 3))
        low, high = np.tanh(np.arctanh(rho) + np.array([-margin, margin]))
        figures = len(own), sum(ratios < 1), f"{rho:+.2f}", f"{low:+.2f} to {high:+.2f}"
        yield f"| {name} | {' | '.join(map(str, figures))} |"


def stored() -> list[Record]:
    return list(map(json.loads, RECORDS.read_text().splitlines())) if RECORDS.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?")
    parser.add_argument("data", nargs="*", type=Path)
    given = parser.parse_args()
    for data in given.data:
        records = [*stored(), *pairs(given.sweep, data)]
        latest = {(each["sweep"], each["variant"], each["target"]): each for each in records}
        RECORDS.write_text("".join(json.dumps(each) + "\n" for each in latest.values()))
    print("\n".join(lines(stored())))


if __name__ == "__main__":
    main()
