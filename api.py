"""One object for a run and for an ONNX file. Each method calls the function of its name."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modekit import core
    from modekit.core.console import Progress
    from modekit.core.data.index import Data
    from modekit.core.data.site import Site
    from modekit.core.files import StrPath
    from modekit.core.images import Pixels
    from modekit.core.model import Features, Probabilities
    from modekit.core.predicting import Images, PredictionList
    from modekit.export import ExportResult
    from modekit.theory import Diagnosis
    from modekit.train import TrainResult


def fit(
    data: Data | None = None,
    *,
    auto: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Model:
    """Train a model.

    Args:
        data: A folder of images, a table, a DataFrame, or rows such as `(path, label, site)`.
        auto: Try several kinds of model, and keep the best.
        progress: Is called as `progress(stage, done, total)`. `total` may be None.
        options: Those of `modekit.train.train` or `train_auto`, or any setting, such as `beta`.

    Returns:
        The model, with the scores in its `result`.
    """
    from modekit import train

    if auto and (data is None or "add" in options):
        from modekit.core.errors import InputError

        raise InputError("auto=True needs the data, and takes no `add`.")
    function = train.train_auto if auto else train.train
    result = _call(function, progress, data, **_with_settings(function, options))
    own = {key: options[key] for key in ("method", "mechanism") if key in options}
    device = options.get("device") or (options.get("settings") or {}).get("device", "auto")
    return Model(train.load_run(result.run, device=device, **own), result)


def load(path: StrPath | None = None, *, device: str = "auto") -> Model:
    """Open a run, by default the last finished from this folder, or an ONNX file without torch."""
    from modekit.core.model import is_onnx

    if path is not None and is_onnx(path):
        from modekit.infer import Predictor

        return Model(Predictor(path, device=device))  # type: ignore[arg-type]
    from modekit.train import load_run

    return Model(load_run(path, device=device))


@dataclass(frozen=True, repr=False)
class Model:
    """A trained model. It can be given wherever a function takes a model or a run's path.

    Every method takes `progress` as `fit` does, and the other options of its function.

    Attributes:
        loaded: The `TrainedModel` or the `Predictor`.
        result: What `fit` or `adapt` found. None for a model that was loaded.
    """

    loaded: core.Model
    result: TrainResult | None = field(default=None, compare=False)

    @property
    def card(self) -> core.Card:
        return self.loaded.card

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def path(self) -> Path:
        """The run's folder, or the ONNX file."""
        return Path(getattr(self.loaded, "run", None) or self.loaded.path)  # type: ignore[attr-defined]

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        card = self.card
        return (
            f"Model('{self.path}': {card.method} on {card.backbone}, {len(card.classes)} classes)"
        )

    def probabilities(self, images: Pixels) -> Probabilities:
        """`[n, classes]` for uint8 RGB images `[n, height, width, 3]` of the card's size."""
        return self.loaded.probabilities(images)

    def predict(self, images: Images, *, progress: Progress | None = None) -> PredictionList:
        """For a folder, or paths, files' bytes, PIL images and uint8 arrays. A bad one raises."""
        from modekit.core.predicting import predict_images

        return _call(predict_images, progress, self.loaded, images)

    def embed(self, images: Images, *, progress: Progress | None = None) -> Features:
        """The features that the head reads: a row for each image, in the order of `predict`."""
        from modekit.core.embedding import embed_images

        return _call(embed_images, progress, self.loaded, images)

    def evaluate(
        self, data: Data, *, progress: Progress | None = None, **options: Any
    ) -> core.Evaluation:
        """Score it on labelled images that it has not seen."""
        from modekit.core import evaluate

        return _call(evaluate, progress, self.loaded, data, **options)

    def diagnose(
        self, site: Data | None = None, *, progress: Progress | None = None, **options: Any
    ) -> Diagnosis:
        """Say what has changed at a site, and how accurate the model likely is there."""
        from modekit.theory import diagnose

        found = site_for(self.loaded, site, options.get("seed", 0), None, options)
        return _call(diagnose, progress, self.loaded, found, **options)

    def label(
        self, site: Data | None = None, *, progress: Progress | None = None, **options: Any
    ) -> core.LabelResult:
        """Draw a random sample of a site, and write a page on which to label it."""
        from modekit.core import label

        found = site_for(self.loaded, site, options.get("seed", 0), None, options)
        return _call(label, progress, self.loaded, found, **options)

    def adapt(
        self, site: StrPath | None = None, *, progress: Progress | None = None, **options: Any
    ) -> Model:
        """A new model, fine-tuned on a site's images and on any `labels`."""
        run = self._run("adapted")
        from modekit.train import adapt, load_run

        result = _call(adapt, progress, run, target=site, **_with_settings(adapt, options))
        return Model(load_run(result.run, device=str(self.loaded.device)), result)  # type: ignore[attr-defined]

    def export(
        self, out: StrPath | None = None, *, progress: Progress | None = None, **options: Any
    ) -> ExportResult:
        """Write it as one verified ONNX file."""
        run = self._run("exported")
        from modekit.export import export

        return _call(export, progress, run, out=out, **options)

    def _run(self, done: str) -> Path:
        from modekit.core.errors import InputError

        if not hasattr(self.loaded, "run"):
            raise InputError(
                f"An ONNX file cannot be {done}. Load the run that {self.path} came from."
            )
        return self.path


def site_for(
    model: core.Model, target: Data | None, seed: int, data: StrPath | None, options: dict[str, Any]
) -> Site:
    """For a run, the target may also be a domain of its data, and is by default its own."""
    from modekit.core.data.reading import Reading
    from modekit.core.data.site import open_site
    from modekit.core.errors import InputError

    reading = {key: value for key, value in options.items() if key in Reading.__annotations__}
    if hasattr(model, "run") and isinstance(target, str | os.PathLike | None):
        from modekit.train.runs.site import find_site

        return find_site(model, target, seed, data, reading)  # type: ignore[arg-type]
    if target is None:
        raise InputError("An ONNX file needs a folder of images as its --target.")
    return open_site(target, model.card.classes, seed, reading)


def _call(function: Any, progress: Progress | None, *arguments: Any, **options: Any) -> Any:
    from modekit.core.console import reporting

    with reporting(progress):
        return function(*arguments, **options)


def _with_settings(function: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options that the function does not name are settings."""
    from inspect import signature

    from modekit.core.data.reading import Reading

    known = set(signature(function).parameters)
    if "reading" in known:
        known |= Reading.__annotations__.keys()
    else:
        options = {
            f"data.{k}" if k in Reading.__annotations__ else k: v for k, v in options.items()
        }
    named = {key: value for key, value in options.items() if key in known}
    others = {key: value for key, value in options.items() if key not in named}
    return named | {"settings": others | dict(options.get("settings") or {})}
