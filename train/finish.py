"""What follows the last step: the kept weights, the card, the curves and the target's score."""

from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from modekit.core.card import Card, Packed, Source
from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError
from modekit.core.evaluation import evaluate_dataset
from modekit.core.files import write_json, write_text
from modekit.core.images import Pixels
from modekit.core.loading import digest
from modekit.core.model import Model, Probabilities
from modekit.core.profile import sample_size, with_validation
from modekit.core.run import Run
from modekit.core.signature import signatures
from modekit.train.curves import save_curves
from modekit.train.engine.loop import Loop
from modekit.train.engine.state import save_tensors
from modekit.train.engine.validation import fit_temperature, validation_logits
from modekit.train.load import TrainedModel


@dataclass(frozen=True)
class TrainResult:
    """Accuracies are those of the kept checkpoint, which is the one at `kept_step`.

    `final_loss` is the last step's objective. `clean_loss` and `explored_loss` are MODE's means
    over the last epoch. `seconds_per_step` is the median, without evaluation.
    """

    run: Path
    validation_accuracy: float
    target_accuracy: float | None
    final_loss: float
    seconds_per_step: float
    resumed_from_step: int
    steps: int
    kept_step: int
    clean_loss: float | None = None
    explored_loss: float | None = None


def stored_result(run: Run) -> TrainResult:
    figures = run.read(Run.RESULT)
    return TrainResult(run=run.path, **figures | {"resumed_from_step": figures["steps"]})


def finish(loop: Loop, target: DomainDataset | None, resumed_from_step: int) -> TrainResult:
    run, progress, method = loop.run, loop.progress, loop.method
    method.load_state_dict(progress.best_weights)
    method.eval().classifier.bfloat16_features = False
    save_tensors(run / Run.WEIGHTS, progress.best_weights)
    card = _card(loop)
    write_text(run / Run.CARD, card.model_dump_json())
    save_curves(progress, run / Run.CURVES)

    model = _CopyCounter(TrainedModel(card, run, loop.settings, method), loop.sources.digests)
    last_epoch = {
        name: fmean(progress.series[name][-loop.batches.steps_per_epoch :])
        for name in ("clean_loss", "explored_loss")
        if name in progress.series
    }
    assert card.validation_accuracy is not None
    result = TrainResult(
        run=run.path,
        validation_accuracy=card.validation_accuracy,
        target_accuracy=None if target is None else _score_target(model, target),
        final_loss=progress.series["loss"][-1],
        seconds_per_step=median(progress.series["seconds"]),
        resumed_from_step=resumed_from_step,
        steps=progress.step,
        kept_step=progress.best_step,
        **last_epoch,
    )
    write_json(run / Run.RESULT, {k: v for k, v in asdict(result).items() if k != "run"})
    (run / Run.STATE).unlink()
    return result


def _card(loop: Loop) -> Card:
    sources, settings, dataset = loop.sources, loop.settings, loop.sources.dataset
    learned = loop.method.learned_domain_weights()
    weights = loop.batches.sampler.domain_weights if learned is None else learned
    described = {}
    for domain, name in enumerate(dataset.domain_names):
        rows = sources.training[dataset.domains[sources.training] == domain]
        labels, counts = np.unique(dataset.labels[rows], return_counts=True)
        sample = np.random.default_rng(0).permutation(np.flatnonzero(dataset.domains == domain))
        sample = sample[: sample_size(len(dataset.domain_names))]
        described[name] = Source(
            images=len(rows),
            weight=float(weights[domain]),
            class_counts=dict(zip(labels.tolist(), counts.tolist(), strict=True)),
            signatures=Packed.of(signatures(sources.pixels(sample)), "<f2"),
        )
    labels, domains = dataset.labels[sources.validation], dataset.domains[sources.validation]
    logits = validation_logits(loop.method.classifier, sources, settings.batch_size)
    temperature = fit_temperature(logits, torch.from_numpy(labels))
    card = Card(
        classes=dataset.classes,
        size=sources.frame.size,
        fit=sources.frame.fit,
        method=settings.method,
        backbone=settings.backbone,
        temperature=temperature,
        sources=described,
    )
    return with_validation(card, (logits / temperature).softmax(dim=1).numpy(), labels, domains)


class _CopyCounter:
    """A model that counts the source images among those it is shown."""

    def __init__(self, model: Model, digests: np.ndarray) -> None:
        self.card, self.copies = model.card, 0
        self._model, self._digests = model, set(digests.tolist())

    def probabilities(self, images: Pixels) -> Probabilities:
        self.copies += sum(digest(image) in self._digests for image in images)
        return self._model.probabilities(images)


def _score_target(model: _CopyCounter, target: DomainDataset) -> float | None:
    try:
        evaluation = evaluate_dataset(model, target)
    except InputError as error:  # the training is worth keeping all the same
        log.warning("The target was not scored. %s", error)
        return None
    if model.copies:
        log.warning(
            "%d of the target's images are also in the sources, which flatters its accuracy. "
            "'modekit check' lists them",
            model.copies,
        )
    return evaluation.accuracy
