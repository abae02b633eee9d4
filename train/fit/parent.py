"""`--init`: what a run takes over from the run that it starts from, its parent."""

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.run import open_run
from modekit.train.config.compare import changed_settings
from modekit.train.config.layers import is_general
from modekit.train.config.settings import Flat, OptimizerSettings, Settings, canonical_name
from modekit.train.data.sources import Sources
from modekit.train.engine.method import Method
from modekit.train.methods.registry import METHODS, build_method, find_method
from modekit.train.models.classifier import Parent
from modekit.train.runs.images import training_digests
from modekit.train.runs.load import load_run, stored_settings
from modekit.train.styles.mechanism import StyleMechanism

_LR_FACTOR = 0.1
_OF_THE_NETWORK = (
    *("backbone", "size", "fit", "interpolation", "data.pixel_range"),
    *("model.quick_gelu", "model.blueprint"),
)
_INHERITED = (*_OF_THE_NETWORK, "model.dropout", "model.freeze_", "augment.")
_NOT_COMPARED = (
    *("init", "target", "sources", "epochs", "steps", "evaluate_every"),
    *("model.pretrained", "model.weights", "data."),
)


def inherited_settings(given: Flat) -> Flat:
    """The general defaults that the parent gives, if `given` names one."""
    if not given.get("init"):
        return {}
    parent = stored_settings(open_run(given["init"]))
    general = {key: value for key, value in parent.flat().items() if is_general(key)}
    inherited = {key: value for key, value in general.items() if key.startswith(_INHERITED)}
    if "optimizer.lr" not in given:
        inherited |= _gentler_optimizer(parent, given.get("optimizer.name"))
    method = canonical_name(str(given.get("method", parent.method)))
    own = {} if method == parent.method else find_method(method).defaults
    return {
        key: value for key, value in inherited.items() if key not in own or key in _OF_THE_NETWORK
    }


def inherited_method(given: Flat) -> Flat:
    """The parent's method and options, unless another is given. A run brings in no code."""
    parent = stored_settings(open_run(given["init"]))
    same = canonical_name(str(given.get("method", parent.method))) == parent.method
    if same and (parent.method in METHODS or "method" in given):
        return {"method": parent.method, **parent.options}
    return {}


def _gentler_optimizer(parent: Settings, name: str | None) -> Flat:
    if name not in (None, parent.optimizer.name):  # the parent's learning rate says nothing
        return {"optimizer.lr": _LR_FACTOR * OptimizerSettings().lr}
    kept = parent.optimizer.model_dump(include={"name", "lr", "weight_decay", "backbone_factor"})
    if not parent.init:  # a chain of runs is slowed once
        kept["lr"] = float(f"{_LR_FACTOR * kept['lr']:.6g}")
    return {f"optimizer.{key}": value for key, value in kept.items()}


def open_parent(init: str, sources: Sources) -> Parent:
    model = load_run(init, device="cpu")
    parent = Parent(model.method.classifier, model.card.classes, sources.dataset.classes)
    validating = sources.digests[sources.validation].tolist()
    if seen := len(training_digests(model.run).intersection(validating)):
        log.warning(
            "The parent was trained on %d of the %d validation images, which flatters its score. "
            "It had --seed %d and data.validation=%g",
            *(seen, len(validating), model.settings.seed, model.settings.data.validation),
        )
    if new := parent.new_classes():
        log.info("New classes, which start from scratch: %s", listing(new))
    return parent


def build_from_parent(
    settings: Settings,
    sources: Sources,
    fresh: bool,
    mechanism: StyleMechanism | None,
    parent: Parent | None,
) -> Method:
    """The settings' method, for these sources, with the weights of any `parent`."""
    dataset = sources.dataset
    counts = len(dataset.classes), len(dataset.domain_names), len(dataset)
    try:
        method = build_method(settings, *counts, fresh=fresh, mechanism=mechanism, parent=parent)
    except RuntimeError as error:
        if parent is None:
            raise
        raise InputError(
            f"--init: the weights of {settings.init} do not fit {settings.backbone} at "
            f"{settings.size}. Leave out --backbone and --size."
        ) from error
    if parent:
        _inherit_inserted(method, parent)
    return method


def _inherit_inserted(method: Method, parent: Parent) -> None:
    modules, own = (each.classifier.inserted.state_dict() for each in (parent, method))
    if modules.keys() == own.keys() and all(modules[key].shape == own[key].shape for key in own):
        method.classifier.inserted.load_state_dict(modules)
    elif modules:
        log.warning("The modules that the parent's method had inserted are not taken over")


def say_what_differs(init: str, settings: Settings) -> None:
    parent = stored_settings(open_run(init))
    old = {key: v for key, v in parent.flat().items() if not key.startswith(_NOT_COMPARED)}
    if changes := changed_settings(old, settings.flat()):
        say = log.info if settings.method == parent.method else log.warning
        say("Unlike in the parent: %s", "; ".join(changes))
