"""The learner that joins finished runs into one model, whose logits are the mean of theirs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from modekit.core.console import log
from modekit.core.run import Run
from modekit.train.config.settings import Settings
from modekit.train.data.sources import Sources
from modekit.train.fit.head import Head
from modekit.train.fit.learner import Fitted
from modekit.train.fit.target import Target
from modekit.train.methods.registry import build_method
from modekit.train.models.joined import Normalised
from modekit.train.probe import features
from modekit.train.probe.fit import Probe
from modekit.train.probe.members import members_of
from modekit.train.runs.load import load_run


@dataclass(frozen=True)
class Parts:
    """Finished `runs` on the same split, each with the factor of its calibrated logits."""

    runs: Sequence[Path]
    factors: Sequence[float]


def joined_name(first: Settings, second: Settings) -> str | None:
    """The backbone of their average, which takes the first's images. None if there can be none."""
    (height, width), own = first.frame.size, second.frame.size
    alike = first.fit == second.fit and (first.fit == "squash" or height * own[1] == width * own[0])
    if not alike or ":" in first.backbone + second.backbone or "+" in second.backbone:
        return None
    return f"{first.backbone}+{second.backbone}@{own[0]}x{own[1]}"


class Average(Head):
    """It is stored as a head on all their backbones, and so exports and adapts as one does."""

    def __init__(self, settings: Settings, parts: Parts) -> None:
        super().__init__(settings)
        self._parts, self._parent = parts, None

    @torch.no_grad()
    def prepare(self, sources: Sources, fresh: bool) -> None:
        dataset = sources.dataset
        counts = len(dataset.classes), len(dataset.domain_names), len(dataset)
        self._method = build_method(self.settings, *counts).to(self.device).eval()
        joined, weights, biases = self._method.classifier, [], []
        slots = iter(features.members(joined))
        for run, factor in zip(self._parts.runs, self._parts.factors, strict=True):
            model = load_run(run, device="cpu")
            for member in features.members(classifier := model.method.classifier):
                _copy(member, next(slots))
            weights.append(factor / model.card.temperature * classifier.head.weight)
            biases.append(factor / model.card.temperature * classifier.head.bias)
        self._head = torch.vstack([torch.hstack(weights).T, torch.stack(biases).sum(dim=0)]).numpy()
        self.members = members_of(joined, self.settings, dataset.classes, names=False)

    def fit(self, run: Run, sources: Sources, target: Target | None) -> Fitted:
        log.info("Averaging into one model: %s", self.settings.backbone)
        began = time.perf_counter()
        found = [member.features(sources, sources.validation) for member in self.members]
        probe = Probe(self._head, 1, None, np.hstack(found))
        return self._store(run, sources, sources.validation, probe, time.perf_counter() - began)


def _copy(member: Normalised, slot: Normalised) -> None:
    slot.network.load_state_dict(member.network.state_dict())
    slot.mean.copy_(member.mean)
    slot.std.copy_(member.std)
