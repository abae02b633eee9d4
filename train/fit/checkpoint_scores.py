"""The target's scores at other checkpoints than the kept one, which a sweep's rules choose from."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from modekit.core.data.dataset import DomainDataset
from modekit.core.files import write_json
from modekit.core.run import Run
from modekit.train.data.sources import Sources
from modekit.train.engine.state import Progress
from modekit.train.engine.training import Training
from modekit.train.engine.validation import Scores
from modekit.train.fit.card import bare_card
from modekit.train.fit.target_score import TargetScore, score_target
from modekit.train.hardware.devices import hardware_name
from modekit.train.models.folding import folded_for_eval
from modekit.train.runs.load import TrainedModel

Scored = Literal["last", "every"]


@dataclass(frozen=True)
class CheckpointScores:
    run: Run
    training: Training
    sources: Sources
    target: DomainDataset
    scored: Scored

    def watch(self, progress: Progress) -> Scores:
        settings, method = self.training.settings, self.training.method
        last_and_not_kept = progress.step == self.training.steps != progress.best_step
        if settings.swad.enabled or not (self.scored == "every" or last_and_not_kept):
            return {}
        with folded_for_eval(method.classifier):
            model = TrainedModel(bare_card(settings, self.sources), self.run, settings, method)
            score = score_target(model, self.target, self.sources.digests, settings.seed)
        return {"target_reported": score.reported, "target_oracle": score.oracle}

    def write(self, progress: Progress, kept: TargetScore, scores: Scores) -> None:
        """`scores` are the kept checkpoint's. SWAD's average is its run's only checkpoint."""
        validation = scores["validation_mean_domain"]
        checkpoints = [
            checkpoint(
                r["step"], r["validation_mean_domain"], r["target_reported"], r["target_oracle"]
            )
            for r in progress.evaluations
            if "target_reported" in r and r["step"] != progress.best_step
        ]
        checkpoints.append(checkpoint(progress.best_step, validation, kept.reported, kept.oracle))
        seconds = sum(progress.series["seconds"])
        write_checkpoints(self.run, checkpoints, seconds, self.training.method.classifier.device)


def checkpoint(step: float, validation: float, reported: float, oracle: float) -> dict[str, Any]:
    return {"step": int(step), "validation": validation, "reported": reported, "oracle": oracle}


def write_checkpoints(
    run: Run, checkpoints: list[dict[str, Any]], seconds: float, device: torch.device
) -> None:
    document = {
        "checkpoints": sorted(checkpoints, key=lambda each: each["step"]),
        "seconds": seconds,
        "hardware": hardware_name(device),
    }
    write_json(run / Run.CHECKPOINTS, document)
