"""From a run on disk to a model."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from modekit.core.card import Card
from modekit.core.centring import SourceFeatures
from modekit.core.console import log
from modekit.core.errors import InputError, explain
from modekit.core.files import StrPath
from modekit.core.images import Pixels
from modekit.core.model import Features, Model, Outputs, Probabilities, TrainingSample, unit_rows
from modekit.core.predicting import Images, PredictionList, predict_images
from modekit.core.results import Brief
from modekit.core.run import Run, open_run
from modekit.train.config.plugins import short_name
from modekit.train.config.settings import Settings
from modekit.train.data.augment import to_float
from modekit.train.data.cache import cache_folder
from modekit.train.engine.method import Method
from modekit.train.hardware.cpu import OneDnnLinear
from modekit.train.hardware.devices import choose_device
from modekit.train.hardware.seeds import forked_rng
from modekit.train.methods.registry import METHODS, PROBE, build_method, find_method
from modekit.train.models.classifier import Classifier
from modekit.train.models.weights import reading_weights
from modekit.train.probe.features import CachedModel, feature_caches
from modekit.train.runs.description import Description, StoredMethod, bare_classifier, explorer_of
from modekit.train.runs.features import balanced_sample, encode_sources, features_of
from modekit.train.runs.images import RunImages
from modekit.train.runs.migrate import (
    describe_format_1,
    with_activation_of_its_time,
    without_teacher,
)
from modekit.train.styles.explorer import Explorer
from modekit.train.styles.mechanism import StyleMechanism


@dataclass(frozen=True, repr=False)
class TrainedModel(Brief):
    """A finished run's kept checkpoint, in float32. Its interface is `card` and `probabilities`.

    Attributes:
        card: The model card.
        run: The run's folder.
        settings: What it was trained with.
        method: Has the `classifier`, the `options`, and the `explorer` where there is one.
        missing_mechanism: The name of the user's own mechanism, if it was not passed again.
        missing_explorer: Whether the search of the user's own method needs that method's code.
    """

    card: Card
    run: Run
    settings: Settings
    method: Method
    missing_mechanism: str | None = None
    missing_explorer: bool = False

    _shown = "run"

    @property
    def device(self) -> torch.device:
        return self.method.classifier.device

    def tensor(self, images: Pixels) -> Tensor:
        return to_float(torch.tensor(images, device=self.device))

    def logits(self, images: Tensor) -> Tensor:
        return self.method.classifier.forward(images) / self.card.temperature

    @torch.no_grad()
    def probabilities(self, images: Pixels) -> Probabilities:
        """`[n, classes]` for uint8 RGB images `[n, height, width, 3]` of the card's size."""
        if not len(images):
            return np.empty((0, len(self.card.classes)), np.float32)
        with OneDnnLinear():
            return self.logits(self.tensor(images)).softmax(dim=1).cpu().numpy()

    @torch.no_grad()
    def features(self, images: Pixels) -> Features:
        some = images if len(images) else np.zeros((1, *images.shape[1:]), np.uint8)
        with OneDnnLinear():
            return self.method.classifier.features(self.tensor(some))[: len(images)].cpu().numpy()

    @torch.no_grad()
    def outputs(self, images: Pixels) -> Outputs:
        classifier = self.method.classifier
        if type(classifier).forward is not Classifier.forward or "forward" in vars(classifier):
            return Outputs(self.probabilities(images), self.features(images))  # a user's own
        features = self.features(images)
        logits = classifier.logits(torch.from_numpy(features).to(self.device))
        return Outputs((logits / self.card.temperature).softmax(dim=1).cpu().numpy(), features)

    def predict(self, images: Images) -> PredictionList:
        """For a folder, or paths, files' bytes, PIL images and uint8 arrays. A bad one raises."""
        return predict_images(self, images)

    def training_sample(self, count: int) -> TrainingSample | None:
        images = RunImages(self.run, self.card.frame)
        if not images.present:
            return None
        rows = balanced_sample(images, images.training, count)
        features = unit_rows(features_of(self.features, images, rows))
        return TrainingSample([images.paths[row] for row in rows], images.labels[rows], features)

    def cached(self) -> Model:
        """The same model. A probe then encodes only the images whose features are not cached."""
        try:
            return cached_model(self, cache_folder(self.settings.data.cache)) or self
        except InputError:  # the cache cannot be written
            return self

    def source_features(self, data: StrPath | None = None) -> SourceFeatures | None:
        """Those that the run keeps, or else from its images. None if those are gone."""
        if stored := SourceFeatures.stored(self.run):
            return stored
        images = RunImages(self.run, self.card.frame, data)
        return encode_sources(self.cached(), images) if images.present else None

    def explorer(self) -> Explorer | None:
        """The run's search, if its method has one.

        Raises:
            InputError: The run was trained with a mechanism that was not passed again.
        """
        if self.missing_mechanism:
            raise InputError(
                f"{self.run.path} was trained with the mechanism {self.missing_mechanism}, which "
                "a run cannot hold. Pass it from Python: load_run(run, mechanism=...)."
            )
        if self.missing_explorer:
            log.warning(
                "The search of %s needs its code, so this run counts as one without a search, "
                "with beta 0. Name the method again: --method NAME, or load_run(run, method=...)",
                self.card.method,
            )
        return explorer_of(self.method)


def cached_model(model: Model, cache: Path | None) -> CachedModel | None:
    """For a probe, a model that encodes only the images whose features are not cached."""
    if not (isinstance(model, TrainedModel) and model.card.method == PROBE):
        return None
    card, classifier = model.card, model.method.classifier
    caches = feature_caches(classifier, card.backbone, card.size, cache)
    return CachedModel(card, caches, classifier.head)


def stored_settings(run: Run) -> Settings:
    try:
        settings = Settings.model_validate(without_teacher(run.manifest().settings))
        return with_activation_of_its_time(settings)
    except ValidationError as error:
        raise InputError(f"{run / Run.MANIFEST} is damaged: {explain(error)}.") from error


def load_run(
    run: StrPath | None = None,
    *,
    device: str = "auto",
    mechanism: StyleMechanism | None = None,
    method: str | type[Method] | None = None,
) -> TrainedModel:
    """Open a finished run. No code from it is run.

    Args:
        run: Its folder. By default the last one finished from this folder.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        mechanism: The user's own that trained it, which `bound` and `explore` need.
        method: The user's own that trained it, which is needed if it changed the network.

    Returns:
        The kept checkpoint, in evaluation mode.

    Raises:
        InputError: The run is unfinished, damaged or of a newer format, or it needs `method`.
    """
    opened, chosen = open_run(run), choose_device(device)
    card, settings, manifest = opened.card(), stored_settings(opened), opened.manifest()
    with torch.random.fork_rng(devices=[]):
        classifier = bare_classifier(settings, card)
        weights, description = _read(opened, settings, classifier)
        unknown_search = description.search_needs_code()
        missing = manifest.mechanism if unknown_search and mechanism is None else None
        if own_class := _class_to_build(opened, settings, description, method):
            built = _build_whole(opened, settings, card, own_class, mechanism)
            if missing:  # the classifier stands without the mechanism that trained it
                del built.explorer
                weights = {k: v for k, v in weights.items() if not k.startswith("explorer.")}
            with reading_weights(opened / Run.WEIGHTS):
                built.load_state_dict(weights)
        else:
            with reading_weights(opened / Run.WEIGHTS):
                built = StoredMethod(classifier, description, settings, card, mechanism)
                built.load(weights)
    no_search = unknown_search and explorer_of(built) is None
    return TrainedModel(card, opened, settings, built.to(chosen).eval(), missing, no_search)


def _build_whole(
    run: Run, settings: Settings, card: Card, method: type[Method], mechanism: StyleMechanism | None
) -> Method:
    counts = len(card.classes), len(card.sources), len(run.split().files)
    with forked_rng():
        return build_method(settings, *counts, mechanism=mechanism, method=method)


def _read(
    run: Run, settings: Settings, classifier: Classifier
) -> tuple[dict[str, Tensor], Description]:
    path, manifest = run / Run.WEIGHTS, run.manifest()
    with reading_weights(path), safe_open(path, "pt") as file:
        weights, note = load_file(path), json.loads((file.metadata() or {}).get("modekit", "{}"))
        if manifest.format == 1:
            return weights, describe_format_1(manifest, settings, classifier, weights, note)
        return weights, Description.model_validate(note)


def _class_to_build(
    run: Run, settings: Settings, description: Description, given: str | type[Method] | None
) -> type[Method] | None:
    """None where the description is enough."""
    if settings.method in METHODS:
        wanted = description.needs_code or (given and description.search_needs_code())
        return METHODS[settings.method] if wanted else None
    if given is not None:
        return find_method(given) if isinstance(given, str) else given
    if short_name(settings.method) not in run.manifest().code:
        raise InputError(
            f"Unknown method '{settings.method}' in {run.path}. A later modekit may have it."
        )
    if description.needs_code:
        raise InputError(
            f"{run.path} was trained with {settings.method}, which changes the network, and a run "
            "holds no code. Name the method again: 'modekit export --method NAME', or "
            "load_run(run, method=...) in Python. The ONNX file then needs none."
        )
    return None
