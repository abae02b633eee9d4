"""The target's scores at other checkpoints than the kept one, which a sweep's rules choose from."""

from dataclasses import dataclass
from typing import Any

from modekit.core.card import Card
from modekit.core.data.dataset import DomainDataset
from modekit.core.files import write_json
from modekit.core.run import Run
from modekit.train.engine.loop import Loop
from modekit.train.hardware import hardware_name
from modekit.train.load import TrainedModel
from modekit.train.models.frozen import frozen
from modekit.train.target import TargetScore, score_target


@dataclass(frozen=True)
class Audit:
    """Scores the last checkpoint, and with `every` all the others too."""

    loop: Loop
    target: DomainDataset
    every: bool

    def watch(self) -> dict[str, float]:
        loop, progress = self.loop, self.loop.progress
        last_and_not_kept = progress.step == loop.steps != progress.best_step
        if loop.settings.swad.enabled or not (self.every or last_and_not_kept):
            return {}
        sources, settings = loop.sources, loop.settings
        card = Card(
            classes=sources.dataset.classes,
            size=sources.frame.size,
            fit=sources.frame.fit,
            method=settings.method,
            backbone=settings.backbone,
        )
        with frozen(loop.method.classifier):
            model = TrainedModel(card, loop.run, settings, loop.method)
            score = score_target(model, self.target, sources.digests, settings.seed)
        return {"target_reported": score.reported, "target_oracle": score.oracle}

    def write(self, kept: TargetScore, validation: float) -> None:
        """`validation` is the kept checkpoint's. SWAD's average is its run's only checkpoint."""
        progress = self.loop.progress

        def checkpoint(step: float, validation: float, *parts: float) -> dict[str, Any]:
            names = ("step", "validation", "reported", "oracle")
            return dict(zip(names, (int(step), validation, *parts), strict=True))

        checkpoints = [
            checkpoint(
                r["step"], r["validation_mean_domain"], r["target_reported"], r["target_oracle"]
            )
            for r in progress.evaluations
            if "target_reported" in r and r["step"] != progress.best_step
        ]
        checkpoints.append(checkpoint(progress.best_step, validation, kept.reported, kept.oracle))
        document = {
            "checkpoints": sorted(checkpoints, key=lambda each: each["step"]),
            "seconds": sum(progress.series["seconds"]),
            "hardware": hardware_name(self.loop.method.classifier.mean.device),
        }
        write_json(self.loop.run / Run.CHECKPOINTS, document)
