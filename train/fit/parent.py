"""`--init`: the weights that a run takes over from the run that it starts from, its parent."""

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.run import open_run
from modekit.train.config.compare import changed_settings
from modekit.train.config.settings import Settings
from modekit.train.data.sources import Sources
from modekit.train.engine.method import Method
from modekit.train.methods.registry import build_method
from modekit.train.models.classifier import Parent
from modekit.train.runs.load import load_run, stored_settings
from modekit.train.styles.mechanism import StyleMechanism

_NOT_COMPARED = (
    *("init", "target", "sources", "epochs", "steps", "evaluate_every"),
    *("model.pretrained", "model.weights", "data."),
)


def open_parent(init: str, sources: Sources) -> Parent:
    model = load_run(init, device="cpu")
    parent = Parent(model.method.classifier, model.card.classes, sources.dataset.classes)
    if new := parent.new_classes():
        log.info("New classes, which start from scratch: %s", listing(new))
    elif model.card.sources.keys().isdisjoint(sources.dataset.domain_names):
        log.warning(
            "The data has none of the parent's sources (%s), so the model may forget them. To "
            "learn from both, give the new images with --add, in place of DATA",
            listing(model.card.sources),
        )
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
