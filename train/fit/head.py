"""The learner of `--method probe`, which solves for a head on cached features."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.core import centring
from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.core.predictions import Predictions
from modekit.core.run import Run
from modekit.core.scores import Integers
from modekit.train.config.settings import Flat
from modekit.train.data.sampler import balancing_weights
from modekit.train.data.sources import Sources
from modekit.train.engine.method import Method
from modekit.train.engine.validation import fit_temperature
from modekit.train.fit.card import full_card
from modekit.train.fit.learner import Cost, Fitted, Learner, Work, timed, weight_bytes
from modekit.train.fit.parent import build_from_parent, open_parent
from modekit.train.fit.target import Target
from modekit.train.hardware import distributed
from modekit.train.methods.registry import build_method
from modekit.train.models.backbones import first_weights
from modekit.train.models.head import head_of, set_head
from modekit.train.probe import features
from modekit.train.probe.fit import Probe, fit_probe
from modekit.train.probe.folds import sample_rows
from modekit.train.probe.members import members_of
from modekit.train.runs.description import Description
from modekit.train.runs.save import write_model

_OF_THE_LOOP = (
    "epochs",
    "steps",
    "default_steps",
    "batch_",
    "optimizer.",
    "augment.",
    "swad.",
    "select_by",
    "tensorboard",
)
_TIMED_IMAGES = 8


class Head(Learner):
    """A run that stopped starts again, and finds its features in the cache."""

    stores_pixels = False
    _method: Method | None = None

    def prepare(self, sources: Sources, fresh: bool) -> None:
        if distributed.launched():
            raise InputError("A probe runs in one process. Start it without torchrun.")
        settings = self.settings
        self._parent = parent = open_parent(settings.init, sources) if settings.init else None
        self._method = (
            build_from_parent(settings, sources, True, None, parent).to(self.device).eval()
        )
        self.members = members_of(
            self._method.classifier, settings, sources.dataset.classes, parent
        )

    def fit(self, run: Run, sources: Sources, target: Target | None) -> Fitted:
        settings = self.settings
        log.info(
            "Method: probe on %s, from %s", settings.backbone, first_weights(settings) or "scratch"
        )
        log.info("Size: %dx%d (%s), on %s", *sources.frame.size, settings.fit, self.device)
        log.info("Run: %s", run.path)
        began, sources = time.perf_counter(), self._within_limit(sources)
        rows = np.union1d(sources.training, sources.validation)
        probe = fit_probe(self.members, sources, rows, settings)
        return self._store(run, sources, rows, probe, time.perf_counter() - began)

    def _store(
        self, run: Run, sources: Sources, rows: Integers, probe: Probe, seconds: float
    ) -> Fitted:
        """The `probe` has features for these `rows`, among which are the validation images."""
        assert self._method
        settings, parent, head = self.settings, self._parent, self._method.classifier.head

        @torch.no_grad()
        def logits(some: Integers) -> Tensor:
            found = torch.from_numpy(probe.features[np.searchsorted(rows, some)])
            return F.linear(found, head.weight.cpu(), head.bias.cpu())

        def validate(temperature: float = 1) -> Predictions:
            probabilities = (logits(sources.validation) / temperature).softmax(dim=1).numpy()
            return Predictions.of(probabilities, *sources.columns(sources.validation))

        inherited = head_of(head)
        to_beat = validate().accuracy if parent and not parent.new_classes() else 0
        set_head(head, probe.head)
        temperature, kept_step = probe.temperature, int(validate().accuracy >= to_beat)
        labels, domains = sources.columns(sources.training)
        if not kept_step:
            log.warning("The head validated worse than the parent's, so the run keeps that")
            set_head(head, inherited)
            right = torch.from_numpy(sources.dataset.labels[sources.validation])
            temperature = fit_temperature(logits(sources.validation), right)

        validation = validate(temperature)
        shares = np.bincount(domains, balancing_weights(labels, domains, settings.data.balance))
        card = full_card(settings, sources, shares, temperature, validation)
        card = write_model(run, self._method.state_dict(), Description(), card)
        self._features(sources).store(run)
        fitted = own if len(own := np.intersect1d(rows, sources.training)) else rows
        figures = {
            "final_loss": F.cross_entropy(
                logits(fitted), torch.from_numpy(sources.dataset.labels[fitted])
            ).item(),
            **{"seconds_per_step": seconds, "resumed_from_step": 0, "steps": 1},
            **{"kept_step": kept_step, "held_out_accuracy": probe.held_out_accuracy},
        }
        model = features.CachedModel(card, [member.cache for member in self.members], head)
        return Fitted(model, validation, figures, seconds)

    def _features(self, sources: Sources) -> centring.SourceFeatures:
        """With these the run referees itself at a new site, and adapts to it."""
        rows = np.union1d(sources.training, sources.validation)
        rows = rows[centring.sample_rows(*sources.columns(rows), np.isin(rows, sources.validation))]
        found = np.hstack([member.features(sources, rows) for member in self.members])
        validate = np.isin(rows, sources.validation)
        return centring.SourceFeatures(found, *sources.columns(rows), validate)

    def cost(self, classes: int, domains: int) -> Cost:
        method = (
            self._method or build_method(self.settings, classes, domains, 0).to(self.device).eval()
        )
        images = np.zeros((_TIMED_IMAGES, *self.settings.frame.size, 3), np.uint8)

        def encode(call: int) -> Tensor:
            some, backbones = images if call else images[:1], features.members(method.classifier)
            return torch.from_numpy(np.hstack([features.encode(each, some) for each in backbones]))

        return Cost(0, timed(encode, 1) / len(images), weight_bytes(method))

    def seconds(self, cost: Cost, trials: Sequence[Work]) -> float:
        """Each image is encoded once, for all of them."""
        images = {name: n for work in trials for name, n in {**work.scores, **work.sources}.items()}
        return cost.scoring * sum(images.values())

    def unused(self, given: Flat) -> list[str]:
        return [key for key in given if key.startswith(_OF_THE_LOOP)]

    def _within_limit(self, sources: Sources) -> Sources:
        if not (most := self.settings.options["most_images"]):
            return sources
        validating = max(1, round(most * self.settings.data.validation))
        training = sample_rows(sources, sources.training, most - validating)
        validation = sample_rows(sources, sources.validation, validating)
        log.info("Using %d of the %d images", len(training) + len(validation), len(sources.dataset))
        return replace(sources, training=training, validation=validation)
