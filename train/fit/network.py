"""The learner that trains a network, step by step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

import torch

from modekit.core.console import log
from modekit.core.run import Run
from modekit.train.config import space
from modekit.train.config.settings import OptimizerSettings, Settings
from modekit.train.data.batches import Batches, batch_size
from modekit.train.data.examples import Batch
from modekit.train.data.sources import Sources
from modekit.train.engine.board import require_tensorboard
from modekit.train.engine.loop import Loop
from modekit.train.engine.method import in_bfloat16, updater_for, use_bfloat16
from modekit.train.engine.state import Progress
from modekit.train.engine.training import Training, evaluation_period
from modekit.train.engine.validation import Scores, Validation
from modekit.train.fit import summary
from modekit.train.fit.card import bare_card, make_card
from modekit.train.fit.learner import Cost, Fitted, Learner, Work, timed, weight_bytes
from modekit.train.fit.parent import build_from_parent, open_parent, say_what_differs
from modekit.train.fit.restyled import with_restyled
from modekit.train.fit.target import Checkpoint, Target
from modekit.train.hardware import distributed
from modekit.train.hardware.devices import tuned_convolutions, uses_bfloat16
from modekit.train.methods.registry import build_method, find_method
from modekit.train.models.backbones import first_weights, is_transformer, small_side
from modekit.train.models.folding import folded_for_eval
from modekit.train.runs.curves import save_curves
from modekit.train.runs.load import TrainedModel
from modekit.train.runs.save import save_model

_USUAL_EPOCHS, _MOST_EPOCHS = 3, 30
_TRANSFORMER_LR, _WITH_LAYER_DECAY = 2e-5, 1e-4
_IMAGES_COMPARED = 8
_MEAN_LOSSES: tuple[str, ...] = ("clean_loss", "explored_loss")
_MOST_TIMED_IMAGES = 256


class Network(Learner):
    stores_pixels = True

    def prepare(self, sources: Sources, fresh: bool) -> None:
        settings, device = self.settings, self.device
        if settings.tensorboard:
            require_tensorboard()
        batches = Batches(sources.examples(sources.training), settings, device)
        epochs, steps = self._length(settings, batches.steps_per_epoch)
        settings = settings.model_copy(update={"epochs": epochs})
        parent = open_parent(settings.init, sources) if fresh and settings.init else None
        method = build_from_parent(settings, sources, fresh, self.mechanism, parent).to(device)
        use_bfloat16(method, uses_bfloat16(settings.precision, device))
        optimizer = _optimizer(settings, method.classifier.backbone)
        self.settings = settings = settings.model_copy(update={"optimizer": optimizer})
        if fresh and settings.init:
            say_what_differs(settings.init, settings)
        validation = Validation(sources.examples(sources.validation), batches.size, device)
        # A parent that lacks a class could win by never predicting a rare one.
        competes = parent is not None and not parent.new_classes()
        parts = updater_for(method, settings), batches, validation
        self._training = Training(settings, method, *parts, steps, competes)
        summary.warn_of_empty_statistics(self._training)

    def fit(self, run: Run, sources: Sources, target: Target | None) -> Fitted | None:
        training, settings, method = self._training, self.settings, self._training.method
        summary.summarise(training, run.path)

        def watch(progress: Progress) -> Scores:
            """SWAD's average is its run's only checkpoint."""
            last = progress.step == training.steps != progress.best_step
            if not target or settings.swad.enabled or not (last or target.scored == "every"):
                return {}
            with folded_for_eval(method.classifier):
                model = TrainedModel(bare_card(settings, sources), run, settings, method)
                return {f"target_{k}": v for k, v in target.scores(target.predict(model)).items()}

        loop = Loop(training, run, watch)
        with tuned_convolutions():
            progress = loop.train()
        if not distributed.is_main_process():
            return None
        if progress.best_step == 0:
            log.warning(
                "No checkpoint validated as well as the parent, so the run keeps its weights"
            )
        method.load_state_dict(progress.best_weights)
        trained_in_bfloat16 = method.classifier.bfloat16_features
        use_bfloat16(method.eval(), False)
        logits = training.validation.logits(method.classifier)
        card = make_card(training, sources, logits)
        if not self.temporary:
            with in_bfloat16(method, trained_in_bfloat16):
                card = with_restyled(card, method.classifier, training.validation.shuffled())
        card = save_model(run, method, settings, card, training.batches.sample(_IMAGES_COMPARED))
        if not self.temporary:
            save_curves(progress, run / Run.CURVES)
            with in_bfloat16(method, trained_in_bfloat16):
                method.after_training(training.validation.shuffled())
        series, last_epoch = progress.series, slice(-training.batches.steps_per_epoch, None)
        figures: dict[str, object] = {
            **{k: fmean(series[k][last_epoch]) for k in _MEAN_LOSSES if k in series},
            "final_loss": series["loss"][-1],
            "seconds_per_step": median(series["seconds"]),
            "resumed_from_step": loop.first_step,
            "steps": progress.step,
            "kept_step": progress.best_step,
            "averaged_from_step": progress.averaged_from,
        }
        others = [
            Checkpoint.model_validate(
                {key.removeprefix("target_"): value for key, value in row.items()}
                | {"validation": row["validation_mean_domain"]}
            )
            for row in progress.evaluations
            if "target_reported" in row and row["step"] != progress.best_step
        ]
        model, validation = (
            TrainedModel(card, run, settings, method),
            training.validation.predictions(logits),
        )
        return Fitted(model, validation, figures, sum(series["seconds"]), others)

    def cost(self, classes: int, domains: int) -> Cost:
        settings, device = self.settings, self.device
        method = build_method(
            settings, classes, domains, _MOST_TIMED_IMAGES, mechanism=self.mechanism
        )
        use_bfloat16(method.to(device), uses_bfloat16(settings.precision, device))
        size, update = (
            batch_size(settings, domains, _MOST_TIMED_IMAGES),
            updater_for(method, settings),
        )
        images = torch.rand(size, 3, *settings.frame.size, device=device)

        def draw(rows: torch.Tensor) -> Batch:
            return Batch(images[rows % size], rows % classes, rows % domains, rows=rows, draw=draw)

        batch = draw(torch.arange(size, device=device))
        training = timed(lambda step: method.step(replace(batch, step=step), update)["loss"])
        with torch.no_grad():
            scoring = timed(lambda _: method.eval().classifier(images))
        return Cost(training / size, scoring / size, weight_bytes(method))

    def seconds(self, cost: Cost, trials: Sequence[Work]) -> float:
        total = 0.0
        for work in trials:
            size, per_epoch, steps = self.plan(work)
            evaluations = math.ceil(steps / evaluation_period(work.settings, steps, per_epoch))
            scored = (evaluations + 1) * work.settings.data.validation * sum(work.sources.values())
            scored += (1 + evaluations * work.every_checkpoint) * sum(work.scores.values())
            total += steps * size * cost.training + scored * cost.scoring
        return total

    def plan(self, work: Work) -> tuple[int, int, int]:
        """The batch size, the steps of an epoch, and all steps."""
        images = round((1 - work.settings.data.validation) * sum(work.sources.values()))
        size = batch_size(work.settings, len(work.sources), images)
        return (
            size,
            (per_epoch := math.ceil(images / size)),
            self._length(work.settings, per_epoch)[1],
        )

    def space(self) -> space.Space:
        common = space.DIGITS if small_side(self.settings.backbone) else space.PHOTOS
        return {**common, **find_method(self.settings.method).space_with(self.settings.options)}

    def _length(self, settings: Settings, per_epoch: int) -> tuple[int | None, int]:
        """The epochs, unless the length is given in steps, and the steps."""
        if settings.steps:
            return None, settings.steps
        least, most = settings.default_steps
        steps = min(max(_USUAL_EPOCHS * per_epoch, least), most)
        fitting = round(steps / per_epoch) if self.device.type != "cuda" else _MOST_EPOCHS
        epochs = settings.epochs or max(1, min(_MOST_EPOCHS, fitting))
        return epochs, epochs * per_epoch


def _optimizer(settings: Settings, backbone: torch.nn.Module) -> OptimizerSettings:
    """A pretrained transformer forgets what it knew at the rates that suit a ResNet."""
    optimizer = settings.optimizer
    if optimizer.backbone_factor or not (first_weights(settings) and is_transformer(backbone)):
        return optimizer
    most = _WITH_LAYER_DECAY if optimizer.layer_decay < 1 else _TRANSFORMER_LR
    factor = min(1, most / optimizer.lr) if optimizer.name != "sgd" else 1
    return optimizer.model_copy(update={"backbone_factor": factor})
