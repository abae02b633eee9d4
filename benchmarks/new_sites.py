"""`diagnose` and `adapt` on the target that each run held out. It writes results/new-sites.jsonl.

    python benchmarks/new_sites.py RUN...
    python benchmarks/new_sites.py RUN... --coverage DRAWS    # of the interval of 50 labels
    python benchmarks/new_sites.py            # prints the tables from the records

Half of a target is the site, and the other half scores, in three draws. Each draw is repeated with
a site that is 90% one class: the commonest, then the second, then the third. A source's validation
images stand for its own unseen images, and are taken out of what they are compared with.

Each image is encoded once, and the commands' own functions then work on the features. Training
with MODE-X is left out, as with `adapt --steps 0`. The remedies and the estimate were designed on
the targets in `DESIGN`.
"""

import argparse
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from common import hardware

from modekit.cli.show import table
from modekit.core.card import Card, Packed
from modekit.core.centring import Centring
from modekit.core.comparison import held_out_accuracy, trust
from modekit.core.data.dataset import DomainDataset, Entry
from modekit.core.data.site import SAMPLE, Site
from modekit.core.labelling.scores import interval_with
from modekit.core.lineage import Mask
from modekit.core.linear import logits_of
from modekit.core.loading import decode
from modekit.core.model import Model
from modekit.core.scores import Floats, Integers, group_accuracies
from modekit.theory.diagnosis.assess import Known, assess
from modekit.theory.diagnosis.observation import Observation, observe, predict_all
from modekit.train import TrainedModel, load_run
from modekit.train.adaptation import refit
from modekit.train.adaptation.views import MEASURED_IMAGES, normalised, suits_centring
from modekit.train.auto.search import is_search
from modekit.train.models.head import head_of
from modekit.train.runs.images import RunImages
from modekit.train.runs.site import find_site

RECORDS = Path(__file__).resolve().parents[1] / "results" / "new-sites.jsonl"
DESIGN = ("bccd", "cellavision", "mono", "plantvillage")
LABELS, DRAWS, LEAST_IMAGES = (10, 20, 50, 100), 3, 20

Record = dict[str, Any]


def part(seen: Observation, rows: Integers) -> Observation:
    own = {"signatures": seen.signatures[rows], "learned": np.zeros(len(rows), bool)}
    paths = [seen.paths[row] for row in rows]
    return replace(seen, paths=paths, predictions=seen.predictions[rows], **own)


def halves(labels: Integers, draw: int, skewed: bool) -> tuple[Integers, Integers]:
    random = np.random.default_rng(draw)
    site, scoring = np.split(random.permutation(len(labels)), [len(labels) // 2])
    if skewed:
        counts = np.bincount(labels)
        main = labels[site] == np.argsort(-counts, kind="stable")[draw % len(counts)]
        site = random.permutation([*site[main], *site[~main][: max(1, round(main.sum() / 9))]])
    return site, scoring


def diagnosed(card: Card, seen: Observation, known: Known) -> Record:
    found = {"images": len(seen.paths), "truth": seen.predictions.accuracy}
    for name, own in (("run", known), ("file", replace(known, centring=None))):
        d = assess(card, seen, None, 0, own)
        found[name] = [d.verdict, d.estimated_accuracy, *d.accuracy_range]
    return found


def views_of(
    model: TrainedModel, seen: Observation, site: Integers, centring: Centring, with_norms: bool
) -> list[tuple[refit.View, Floats]]:
    """Each with its features of the whole target."""
    features, head = (
        seen.predictions.features,
        head_of(model.method.classifier.head, model.card.temperature),
    )
    found = [("", features)]
    if with_norms and not suits_centring(model):
        pixels = decode(seen.paths, model.card.frame).images
        images = RunImages(model.run, model.card.frame)
        usual = images.pixels(
            np.random.default_rng(0).permutation(images.training)[:MEASURED_IMAGES]
        )
        if other := normalised(model, pixels[site[:MEASURED_IMAGES]], usual):
            parts = np.array_split(pixels, len(pixels) // 32)
            found.append(("normalised", np.concatenate([other.features(x) for x in parts])))
    return [(refit.View(name, own[site], head, centring, site >= 0), own) for name, own in found]


def with_labels(
    views: list[tuple[refit.View, Floats]], labels: Integers
) -> tuple[str, Integers, Mask]:
    """With the first images labelled: the remedy, its predictions, and its out-of-fold hits."""
    rows, every = np.arange(len(labels)), np.ones(len(labels), bool)
    own = [replace(view, unseen=every) for view, _ in views]
    options = [each for view in own for each in refit.candidates(view, rows, labels)]
    logits = logits_of(own[0].head, own[0].features[rows])
    options.append(refit.Candidate("parent", own[0], own[0].head, logits))
    chosen, _, logits = refit.choose(options, labels, every)
    [features] = (found for view, found in views if view.name == chosen.view.name)
    right = logits.argmax(axis=1) == labels
    return chosen.name, logits_of(chosen.head, features).argmax(axis=1), right


def adapted(
    model: TrainedModel,
    seen: Observation,
    site: Integers,
    scoring: Integers,
    centring: Centring,
    with_norms: bool,
) -> Record:
    labels, before = seen.predictions.labels, seen.predictions.predicted

    def score(predicted: Integers) -> float:
        return float(group_accuracies((predicted == labels)[scoring], labels[scoring]).mean())

    views = views_of(model, seen, site, centring, with_norms)
    view, features = views[0]
    after = logits_of(centring.head(view.features, refit.SHARE), features).argmax(axis=1)
    lost = refit.lost_class(before[site], after[site], len(model.card.classes))
    refused = trust(model) == 1 or refit.why_not_centre(
        view, model.card.validation_accuracy, suits_centring(model)
    )
    refused = refused or lost is not None
    found: Record = {"parent": score(before), "0": score(before if refused else after)}
    found["centred anyway"] = score(after)
    for view, features in views[1:]:
        head = centring.head(view.features, refit.SHARE)
        found["0, normalised"] = score(logits_of(head, features).argmax(axis=1))
    for count in LABELS:
        remedy, predicted, _ = with_labels(views, labels[site[:count]])
        found |= {str(count): score(predicted), f"remedy {count}": remedy}
    return found


def own_images(model: TrainedModel, quick: Model) -> Iterator[tuple[Card, Observation]]:
    images, card = RunImages(model.run, model.card.frame), model.card
    for domain, (name, source) in enumerate(card.sources.items()):
        rows = images.validation[images.domains[images.validation] == domain]
        if len(rows) >= LEAST_IMAGES:
            entries = [Entry(images.paths[r], card.classes[images.labels[r]], name) for r in rows]
            seen = observe(quick, Site.of(name, DomainDataset.of(Path(), "", entries), 0))
            stored = source.signatures.array()
            same = np.isclose(stored[:, None], seen.signatures, 2e-3, 1e-4).all(axis=2).any(axis=1)
            others = source.model_copy(update={"signatures": Packed.of(stored[~same], "<f2")})
            yield card.model_copy(update={"sources": card.sources | {name: others}}), seen


def about_run(model: TrainedModel) -> Record:
    kind = f"{model.card.method} on {model.card.backbone}"
    return {"model": "auto" if is_search(model.run.path) else kind, "target": model.settings.target}


def measure(run: Path, adapts: bool, with_norms: bool) -> Iterator[Record]:
    model = load_run(run, device="cpu")
    card, sources = model.card, model.source_features()
    quick = model.cached()
    seen, centring = observe(quick, find_site(model, None, 0)), Centring(sources, len(card.classes))
    known, labels = Known(centring, held_out_accuracy(model)), seen.predictions.labels
    about = about_run(model) | {"validation": card.validation_accuracy}
    for draw in range(DRAWS):
        for kind in ("target", "skewed"):
            site, scoring = halves(labels, draw, kind == "skewed")
            if len(site) >= LEAST_IMAGES:
                found = diagnosed(card, part(seen, site), known)
                found |= adapted(model, seen, site, scoring, centring, with_norms) if adapts else {}
                yield about | {"site": kind, "draw": draw} | found
    centring.sources = sources[~sources.validate]
    for without, own in own_images(model, quick):
        found = diagnosed(without, part(own, np.arange(len(own.paths))), known)
        kept = centring.shift(own.predictions.features) <= refit.SHIFTED
        yield about | {"site": "own", "source": own.site, "kept": kept} | found
    yield about | {"site": "hardware", "hardware": hardware()}


def cover(run: Path, draws: int) -> Iterator[Record]:
    """For each draw of 50 labels: the cross-validated hits, and the other half's accuracy."""
    model = load_run(run, device="cpu")
    site, card, found = find_site(model, None, 0), model.card, []
    every = predict_all(model.cached(), site.dataset, site.order[:SAMPLE], "Reading")
    centring = Centring(model.source_features(), len(card.classes))
    head = head_of(model.method.classifier.head, card.temperature)
    for draw in range(DRAWS, DRAWS + draws):
        own, scoring = halves(every.labels, draw, False)
        view = refit.View("", every.features[own], head, centring, own >= 0)
        _, predicted, right = with_labels([(view, every.features)], every.labels[own[:50]])
        found.append([int(right.sum()), float((predicted == every.labels)[scoring].mean())])
    yield about_run(model) | {"site": "coverage", "labels": len(right), "draws": found}


def grouped(records: list[Record], key: Callable[[Record], Any]) -> list[tuple[Any, list[Record]]]:
    return [(name, list(own)) for name, own in groupby(sorted(records, key=key), key)]


def report(records: list[Record]) -> None:
    def points(values: Any) -> str:
        return f"{100 * fmean(values):.1f}"

    rows, sites = [], [each for each in records if "truth" in each]
    kinds = [*grouped(sites, lambda r: (r["model"], r["site"]))]
    kinds += grouped(sites, lambda r: (r["model"], "all"))
    targets = [each for each in sites if each["site"] == "target"]
    kinds += grouped(targets, lambda r: (r["model"], "design" if r["target"] in DESIGN else "test"))
    for names, own in sorted(kinds, key=lambda kind: kind[0]):
        for form in ("run", "file"):
            lost = [r for r in own if r["validation"] - r["truth"] > 0.15]
            figures = [
                points(abs(r[form][1] - r["truth"]) for r in own),
                sum(r[form][2] <= r["truth"] <= r[form][3] for r in own),
                points(r[form][3] - r[form][2] for r in own),
                sum(r[form][0] == "near" for r in own),
                f"{sum(r[form][0] == 'near' for r in lost)}/{len(lost)}",
            ]
            rows.append([*names, form, len(own), *figures])
    table(["model", "sites", "as", "pairs", "error", "held", "width", "near", "of lost"], rows, 3)
    columns, rows = ["parent", "0", "centred anyway", "0, normalised", *map(str, LABELS)], []
    for names, own in grouped([r for r in sites if "0" in r], lambda r: (r["model"], r["site"])):
        means = {
            target: [fmean(r.get(name, np.nan) for r in draws) for name in columns]
            for target, draws in grouped(own, lambda r: r["target"])
        }
        means["mean"] = np.mean(list(means.values()), axis=0).tolist()
        for target, values in means.items():
            worst = min(r["0"] - r["parent"] for r in own if target in (r["target"], "mean"))
            rows.append([*names, target, *(points([value]) for value in [*values, worst])])
    print("\nBalanced accuracy, by the number of labels")
    table(["model", "sites", "target", *columns, "worst draw, at 0"], rows, 3)
    for name, own in grouped([r for r in records if "draws" in r], lambda r: r["model"]):
        for widened in (False, True):
            found = [
                (*interval_with(hits, r["labels"], 0, widened), truth)
                for r in own
                for hits, truth in r["draws"]
            ]
            covered = sum(low <= truth <= high for low, high, truth in found)
            width = points(high - low for low, high, _ in found)
            kind = "as stated" if widened else "not widened"
            print(f"{name}, 50 labels, {kind}: covers {covered} of {len(found)}, {width} wide")


def _job(record: Record) -> tuple[object, ...]:
    return record["model"], record["target"], record["site"] == "coverage"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--coverage", type=int, default=0, help="draws of 50 labels, for each run")
    parser.add_argument("--no-adapt", action="store_true")
    parser.add_argument("--no-norms", action="store_true", help="leave that remedy out, for speed")
    parser.add_argument("--records", type=Path, default=RECORDS)
    given = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    lines = given.records.read_text().splitlines() if given.records.exists() else []
    records = list(map(json.loads, lines))
    for run in given.runs:
        new = list(
            cover(run, given.coverage)
            if given.coverage
            else measure(run, not given.no_adapt, not given.no_norms)
        )
        others = [r for r in records if _job(r) != _job(new[0])]
        records = [
            json.loads(json.dumps(r), parse_float=lambda x: round(float(x), 4))
            for r in others + new
        ]
        given.records.write_text("".join(json.dumps(each) + "\n" for each in records))
    report(records)


if __name__ == "__main__":
    main()
