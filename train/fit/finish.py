"""What follows the last step: the kept weights, the card, the curves and the target's score."""

from statistics import fmean, median

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.run import Run
from modekit.train.data.sources import Sources
from modekit.train.data.split import warn_if_chance
from modekit.train.engine.method import use_bfloat16
from modekit.train.engine.state import Progress
from modekit.train.engine.training import Training
from modekit.train.fit.card import make_card
from modekit.train.fit.checkpoint_scores import CheckpointScores
from modekit.train.fit.result import TrainResult, interval_of, store_result
from modekit.train.fit.target_score import try_to_score
from modekit.train.runs.curves import save_curves
from modekit.train.runs.load import TrainedModel
from modekit.train.runs.save import save_model

_IMAGES_COMPARED = 8


def finish(
    run: Run,
    training: Training,
    progress: Progress,
    sources: Sources,
    target: DomainDataset | None,
    checkpoints: CheckpointScores | None,
    resumed_from_step: int,
) -> TrainResult:
    method, settings = training.method, training.settings
    if progress.best_step == 0:
        log.warning("No checkpoint validated as well as the parent, so the run keeps its weights")
    method.load_state_dict(progress.best_weights)
    use_bfloat16(method.eval(), False)
    logits = training.validation.logits(method.classifier)
    warn_if_chance(training.validation.predictions(logits))
    card = make_card(training, sources, logits)
    card = save_model(run, method, settings, card, training.batches.sample(_IMAGES_COMPARED))
    save_curves(progress, run / Run.CURVES)
    method.after_training(training.validation.shuffled())

    model = TrainedModel(card, run, settings, method)
    score = None if target is None else try_to_score(model, target, sources.digests, settings.seed)
    if checkpoints and score:
        checkpoints.write(progress, score, training.validation.scores(logits))
    last_epoch = {
        name: fmean(progress.series[name][-training.batches.steps_per_epoch :])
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
        validation_interval=interval_of(card.validation_accuracy, len(logits), "validation"),
        target_interval=interval_of(score.whole, score.images, "target") if score else None,
        **last_epoch,
    )
    store_result(run, result)
    return result
