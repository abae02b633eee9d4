"""What follows the last step: the kept weights, the card, the curves and the target's score."""

from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from torch import Tensor

from modekit.core.card import Card, Packed, Source
from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError
from modekit.core.files import write_json, write_text
from modekit.core.model import Model
from modekit.core.predictions import Predictions
from modekit.core.profile import sample_size, with_validation
from modekit.core.run import Run
from modekit.core.signature import signatures
from modekit.train.audit import Audit
from modekit.train.curves import save_curves
from modekit.train.engine.loop import Loop
from modekit.train.engine.method import Setup, use_bfloat16
from modekit.train.engine.state import save_tensors
from modekit.train.engine.validation import fit_temperature, logits_of, validation_scores
from modekit.train.load import NEEDS_CODE, Plain, TrainedModel
from modekit.train.methods import METHODS
from modekit.train.plugins import short_name
from modekit.train.target import TargetScore, score_target

_IMAGES_COMPARED = 8


@dataclass(frozen=True)
class TrainResult:
    """Accuracies are those of the kept checkpoint, which is the one at `kept_step`.

    With SWAD it is the mean of the weights from `averaged_from_step` to that step.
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
    averaged_from_step: int | None = None


def stored_result(run: Run) -> TrainResult:
    figures = run.read(Run.RESULT)
    return TrainResult(run=run.path, **figures | {"resumed_from_step": figures["steps"]})


def finish(
    loop: Loop, target: DomainDataset | None, audit: Audit | None, resumed_from_step: int
) -> TrainResult:
    run, progress, method, sources = loop.run, loop.progress, loop.method, loop.sources
    method.load_state_dict(progress.best_weights)
    use_bfloat16(method.eval(), False)
    logits = logits_of(method.classifier, sources, sources.validation, loop.batches.size)
    card = _card(loop, logits)
    note = None if loop.settings.method in METHODS else {NEEDS_CODE: _needs_code(loop)}
    save_tensors(run / Run.WEIGHTS, progress.best_weights, note)
    write_text(run / Run.CARD, card.model_dump_json())
    save_curves(progress, run / Run.CURVES)

    model = TrainedModel(card, run, loop.settings, method)
    score = None if target is None else _score_target(model, target, loop)
    if audit and score:
        audit.write(score, validation_scores(logits, sources)["validation_mean_domain"])
    last_epoch = {
        name: fmean(progress.series[name][-loop.batches.steps_per_epoch :])
        for name in ("clean_loss", "explored_loss")
        if name in progress.series
    }
    assert card.validation_accuracy is not None
    result = TrainResult(
        run=run.path,
        validation_accuracy=card.validation_accuracy,
        target_accuracy=None if score is None else score.whole,
        final_loss=progress.series["loss"][-1],
        seconds_per_step=median(progress.series["seconds"]),
        resumed_from_step=resumed_from_step,
        steps=progress.step,
        kept_step=progress.best_step,
        averaged_from_step=progress.averaged_from,
        **last_epoch,
    )
    write_json(run / Run.RESULT, {k: v for k, v in asdict(result).items() if k != "run"})
    (run / Run.STATE).unlink()
    return result


def _card(loop: Loop, logits: Tensor) -> Card:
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
    temperature = fit_temperature(logits, torch.from_numpy(labels))
    card = Card(
        classes=dataset.classes,
        size=sources.frame.size,
        fit=sources.frame.fit,
        method=short_name(settings.method),
        backbone=settings.backbone,
        temperature=temperature,
        sources=described,
    )
    probabilities = (logits / temperature).softmax(dim=1).numpy()
    return with_validation(card, Predictions.of(probabilities, labels, domains))


@torch.no_grad()
def _needs_code(loop: Loop) -> bool:
    """Whether a user's method has changed the network, so that its weights alone are not it."""
    setup = Setup(
        loop.settings, loop.sources.frame.size, len(loop.sources.dataset.classes), 1, fresh=False
    )
    plain, images = Plain(setup).eval(), loop.batches.sample(_IMAGES_COMPARED)
    try:
        plain.load_weights(loop.progress.best_weights)
    except RuntimeError:
        return True
    theirs, ours = plain.to(images.device).classifier(images), loop.method.classifier(images)
    return not torch.allclose(theirs, ours, atol=1e-4)


def _score_target(model: Model, target: DomainDataset, loop: Loop) -> TargetScore | None:
    try:
        score = score_target(model, target, loop.sources.digests, loop.settings.seed)
    except InputError as error:  # the training is worth keeping all the same
        log.warning("The target was not scored. %s", error)
        return None
    if score.copies:
        log.warning(
            "%d of the target's images are also in the sources, which flatters its accuracy. "
            "'modekit check' lists them",
            score.copies,
        )
    return score
