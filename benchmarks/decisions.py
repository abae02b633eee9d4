"""Whether `export --recall`, `--cost` and `evaluate --against` keep their word at real sites.

    python benchmarks/decisions.py RUN... [--seeds 5,6,7,8,9] [--draws 200] [--keep FOLDER]

Each run is a head (`--method probe`) with a `--target`, which is fitted again with each seed.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.special import softmax

from modekit.core.evaluation import operating_point as points
from modekit.core.evaluation import paired
from modekit.core.linear import logits_of
from modekit.core.loading import decode_batches
from modekit.core.run import open_run
from modekit.train.data.dataset import Dataset
from modekit.train.fit.head import Head
from modekit.train.probe.fit import fit_probe
from modekit.train.runs.load import stored_settings


@dataclass(frozen=True)
class Site:
    """`probabilities` are `[seeds, images, classes]`."""

    name: str
    labels: np.ndarray
    probabilities: np.ndarray


def site_of(path: str, seeds: str, keep: Path | None) -> Site:
    run = open_run(path)
    settings = stored_settings(run)
    if keep and (file := keep / f"{run.path.name}-{seeds}.npz").exists():
        return Site(settings.target, **np.load(file))
    dataset, head = Dataset(run.manifest().data, settings.data), Head(settings, None)
    head.prepare(dataset.sources(settings, stores=False), fresh=True)
    target = dataset.domains(settings).target
    batches = decode_batches(map(target.path, range(len(target))), settings.frame)
    features = np.vstack([np.hstack([m.cache(b.images) for m in head.members]) for b in batches])
    found = []
    for seed in map(int, seeds.split(",")):
        own = settings.model_copy(update={"seed": seed})
        sources = dataset.sources(own, stores=False)
        probe = fit_probe(head.members, sources, np.arange(len(sources.dataset)), own)
        found.append(softmax(logits_of(probe.head, features) / probe.temperature, axis=1))
    arrays = {"labels": target.labels_among(run.card().classes), "probabilities": np.float32(found)}
    if keep:
        np.savez(file, **arrays)
    return Site(settings.target, **arrays)


def classes_of(sites: list[Site]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each class of each site: its probability on every image, and which images are of it."""
    for site in sites:
        for label in np.unique(site.labels):
            yield site.probabilities[0, :, label], site.labels == label


def recalls(sites: list[Site], draws: int) -> None:
    """Labels are drawn with replacement, so the recall on all the site's images is the true one."""
    random = np.random.default_rng(0)
    for recall, count in ((0.8, 100), (0.9, 100), (0.9, 300), (0.95, 300)):
        cases = []
        for scores, own in classes_of(sites):
            held = []
            for rows in random.integers(len(own), size=(draws, count)):
                drawn, mine = scores[rows], own[rows]
                if mine.sum() >= points.images_needed(recall):
                    threshold = points.threshold_for_recall(recall, drawn[mine], drawn[~mine])
                    held.append((scores[own] >= threshold).mean() >= recall)
            cases.append(held)
        every, worst = np.concatenate(cases), max(len(c) - sum(c) for c in cases) / draws
        refused = 1 - len(every) / draws / len(cases)
        print(
            f"Recall {recall} from {count} labels: refused {refused:.0%}, held in "
            f"{every.mean():.1%} of the rest; the worst class fails in {worst:.1%} of all"
        )


def costs(sites: list[Site], draws: int, cost: float = 20, count: int = 100) -> None:
    random, found = np.random.default_rng(0), []
    for scores, own in classes_of(sites):

        def paid(threshold: float, scores: np.ndarray = scores, own: np.ndarray = own) -> float:
            return float(np.where(own, cost * (scores < threshold), scores >= threshold).mean())

        for _ in range(draws):
            rows = random.integers(len(own), size=count)
            drawn, mine = scores[rows], own[rows]
            if mine.sum() >= 10:
                ours = points.threshold_for_cost(cost, drawn[mine], drawn[~mine])
                fitted = min(drawn[mine], key=lambda each: paid(each, drawn, mine))
                found.append([paid(each) for each in (ours, fitted, 1 / (1 + cost), 0.5, 0)])
    names = ("--cost", "the least on the labels", "1 / (1 + cost)", "0.5", "flagging all")
    means = (f"{name} {mean:.2f}" for name, mean in zip(names, np.mean(found, axis=0), strict=True))
    print(f"Cost an image, with a miss at {cost:g} and {count} labels: {'; '.join(means)}")


def verdicts(labels: np.ndarray, first: np.ndarray, second: np.ndarray, wide: bool) -> set[str]:
    rows = [(labels >= 0, paired.MARGIN * wide)]
    rows += [(labels == label, paired.CLASS_MARGIN * wide) for label in np.unique(labels)]
    found = paired.differences(first == labels, second == labels, np.arange(len(labels)), rows)
    return {each.verdict for each in found} - {"same", "unclear"}


def comparisons(sites: list[Site]) -> None:
    for wide in (True, False):
        alarms = {}
        for site in sites:
            pairs = combinations(site.probabilities.argmax(axis=2), 2)
            alarms[site.name] = [bool(verdicts(site.labels, *pair, wide)) for pair in pairs]
        every = np.concatenate(list(alarms.values()))
        counts = ", ".join(f"{name} {sum(own)}" for name, own in alarms.items() if any(own))
        print(
            f"Two seeds, {'with' if wide else 'without'} the margins: different in {every.sum()} "
            f"of {len(every)} pairs ({counts})"
        )
    for loss in (0.1, 0.2, 0.3):
        found = [each for site in sites for each in traded(site, loss)]
        print(
            f"{loss:.0%} lost in a class, and won elsewhere: worse in {sum(found)} of {len(found)}"
        )


def traded(site: Site, loss: float) -> Iterator[bool]:
    """Another seed loses that much of a class's recall, and gains as many other images."""
    random, (old, seed) = np.random.default_rng(0), site.probabilities.argmax(axis=2)[:2]
    for label in np.unique(site.labels):
        own, new = site.labels == label, seed.copy()
        count = round(loss * own.sum()) + (seed[own] == label).sum() - (old[own] == label).sum()
        right, wrong = (
            np.flatnonzero(own & (new == label)),
            np.flatnonzero(~own & (new != site.labels)),
        )
        if own.sum() >= 50 and 0 <= count <= min(len(right), len(wrong)):
            gained = random.choice(wrong, count, replace=False)
            new[random.choice(right, count, replace=False)], new[gained] = -1, site.labels[gained]
            yield "worse" in verdicts(site.labels, new, old, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seeds", default="5,6,7,8,9", help="0 to 4 chose the margins")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="a folder for the probabilities, to use again")
    given = parser.parse_args()
    sites = [site_of(run, given.seeds, given.keep) for run in given.runs]
    recalls(sites, given.draws)
    costs(sites, given.draws // 5)
    comparisons(sites)


if __name__ == "__main__":
    main()
