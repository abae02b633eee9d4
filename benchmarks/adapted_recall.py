"""Whether `export --recall` holds after `adapt --labels`, and at what false alarms.

    python benchmarks/adapted_recall.py RUN... [--labels 100] [--recall 0.9] [--draws 40]

Each run has a `--target`. Each draw refits its head as `adapt` does, sets the threshold on the
cross-validated predictions, and scores it on the site's other images.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from modekit.core.centring import Centring
from modekit.core.evaluation import operating_point as points
from modekit.core.linear import logits_of
from modekit.core.predictions import predict_rows
from modekit.train import load_run
from modekit.train.adaptation import refit
from modekit.train.data.dataset import Dataset
from modekit.train.models.head import head_of


def view_of(run: str, count: int) -> tuple[refit.View, np.ndarray, tuple[str, ...]]:
    model = load_run(run, device="cpu")
    card, settings = model.card, model.settings
    target = Dataset(model.run.manifest().data, settings.data).domains(settings).target
    found = predict_rows(model.cached(), target, np.arange(len(target)), "", keep_features=True)
    centring = Centring(model.source_features(), len(card.classes))
    head = head_of(model.method.classifier.head, card.temperature)
    view = refit.View("", found.features, head, centring, np.ones(count, bool))
    return view, found.labels, card.classes


def outcomes(
    view: refit.View, labels: np.ndarray, rows: np.ndarray, recalls: list[float]
) -> Iterator[tuple[tuple[float, int], list[float]]]:
    """The recall and the false alarms, those at exactly that recall, and the parent's there."""
    known, rest = labels[rows], np.setdiff1d(np.arange(len(labels)), rows)
    parent = logits_of(view.head, view.features)
    options = [
        *refit.candidates(view, rows, known),
        refit.Candidate("", view, view.head, parent[rows]),
    ]
    chosen, _, logits = refit.choose(options, known, view.unseen)
    if chosen is options[-1]:
        logits = chosen.logits
    final = logits_of(chosen.head, view.features[rest])
    held, new, old = (np.float32(softmax(each, axis=1)) for each in (logits, final, parent[rest]))
    for recall in recalls:
        for label in np.flatnonzero(np.bincount(known) >= points.images_needed(recall)):
            mine, own = known == label, labels[rest] == label
            threshold = points.threshold_for_recall(recall, held[mine, label], held[~mine, label])
            flagged = new[:, label] >= threshold
            exact = [
                (p[~own] >= np.quantile(p[own], 1 - recall, method="lower")).mean()
                for p in (new[:, label], old[:, label])
            ]
            yield (recall, label), [flagged[own].mean(), flagged[~own].mean(), *exact]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--recall", type=float, action="append")
    parser.add_argument("--draws", type=int, default=40)
    given, random, held = parser.parse_args(), np.random.default_rng(0), {}
    for run in given.runs:
        (view, labels, classes), found = view_of(run, given.labels), {}
        if len(labels) <= given.labels:
            print(f"{run}: left out, as its {len(labels)} images leave none to score")
            continue
        for _ in range(given.draws):
            rows = random.permutation(len(labels))[: given.labels]
            for key, figures in outcomes(view, labels, rows, given.recall or [0.9]):
                found.setdefault(key, []).append(figures)
        for (recall, label), own in sorted(found.items()):
            holds = [each[0] >= recall for each in own]
            held.setdefault(recall, []).extend(holds)
            mean, alarms, exact, parent = np.mean(own, axis=0)
            print(
                f"{run}, {classes[label]}={recall}: held in {sum(holds)} of {len(own)}; recall "
                f"{mean:.1%} at {alarms:.1%} false alarms. At exactly {recall}: {exact:.1%}, and "
                f"the parent's {parent:.1%}"
            )
    for recall, holds in sorted(held.items()):
        print(f"Recall {recall}: held in {np.mean(holds):.1%} of {len(holds)}")


if __name__ == "__main__":
    main()
