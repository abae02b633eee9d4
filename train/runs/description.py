"""What a run says of its network, so that it is rebuilt without the method that trained it."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from modekit.core.card import Card
from modekit.core.errors import InputError
from modekit.train.config.settings import Options, Settings
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method
from modekit.train.methods.registry import INSERTED_MODULES, METHODS
from modekit.train.models.classifier import Classifier, build_classifier
from modekit.train.models.insertion import InsertionPoint
from modekit.train.models.joined import member_names
from modekit.train.models.pretrained import is_registered
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.families.explorer import FamilyExplorer
from modekit.train.styles.families.registry import FAMILIES, build_families
from modekit.train.styles.mechanism import StyleMechanism
from modekit.train.styles.registry import MECHANISMS, registered_name


class InsertedModule(BaseModel):
    """`kind` is a key of `INSERTED_MODULES`, or None for a module that acts in training alone."""

    kind: str | None
    point: InsertionPoint


class StoredExplorer(BaseModel):
    """`mechanism` is a key of `MECHANISMS`, or None where it takes the user's code.

    `families` are keys of `FAMILIES`, of which MODE-X's search applies `chain` in turn.
    """

    mechanism: str | None
    search: SearchOptions
    beta: float
    families: tuple[str, ...] = ()
    chain: int = 1

    def build(self, mechanism: StyleMechanism, search: SearchOptions, card: Card) -> Explorer:
        if self.families:
            families = build_families(self.families, card.size)
            return FamilyExplorer(families, search, card.size, len(card.sources), self.chain)
        return Explorer(mechanism, search, card.size, len(card.sources))


class Description(BaseModel):
    """With `needs_code`, the method has changed the network in a way that this cannot say."""

    inserted: list[InsertedModule] = []
    explorer: StoredExplorer | None = None
    needs_code: bool = False

    def search_needs_code(self) -> bool:
        return self.explorer is not None and self.explorer.mechanism is None


class _UncheckedOptions(Options):
    model_config = ConfigDict(extra="allow")


class StoredMethod(Method):
    """What a run keeps of its method: the `classifier`, the `options` and any `explorer`.

    Its weights are random until `load`.
    """

    def __init__(
        self,
        classifier: Classifier,
        description: Description,
        settings: Settings,
        card: Card,
        mechanism: StyleMechanism | None = None,
    ) -> None:
        nn.Module.__init__(self)
        known = METHODS.get(settings.method)
        self.options = (known.Options if known else _UncheckedOptions)(**settings.options)
        self.domains, self.classifier = len(card.sources), classifier
        for module in description.inserted:
            build = INSERTED_MODULES[module.kind] if module.kind else nn.Identity
            classifier.insert(module.point, build(module.point.channels))

        self._beta, stored = 0.0, description.explorer
        if stored and mechanism is None and stored.mechanism:
            mechanism = MECHANISMS[stored.mechanism](card.size)
        if stored and mechanism is not None:
            search = self.options if isinstance(self.options, SearchOptions) else stored.search
            self.explorer = stored.build(mechanism, search, card)
            self._beta = stored.beta

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Any other weights are those of training alone."""
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

    def explored_weight(self) -> float:
        return self._beta

    def loss(self, batch: Batch) -> Losses:
        raise InputError("A loaded run only predicts. To fine-tune it, give it as --init.")


def bare_classifier(settings: Settings, card: Card) -> Classifier:
    """A run's network without its inserted modules or its weights."""
    names = member_names(settings.backbone)
    if not settings.model.blueprint and not all(map(is_registered, names)):
        raise InputError(f"Unknown backbone '{settings.backbone}': the run lacks its config.json.")
    model = settings.model.model_copy(update={"pretrained": False, "weights": None})
    return build_classifier(settings.backbone, card.size, len(card.classes), model)


def explorer_of(method: Method) -> Explorer | None:
    explorer = getattr(method, "explorer", None)
    return explorer if isinstance(explorer, Explorer) else None


def search_options(options: Mapping[str, object]) -> SearchOptions:
    """Of a method's options, those of the search."""
    own = {key: value for key, value in options.items() if key in SearchOptions.model_fields}
    return SearchOptions.model_validate(own)


def describe(method: Method) -> Description:
    kinds, classifier = {build: kind for kind, build in INSERTED_MODULES.items()}, method.classifier
    inserted = [
        InsertedModule(kind=kinds.get(type(module)), point=point)
        for module, point in zip(classifier.inserted, classifier.inserted_at, strict=False)
    ]
    if (explorer := explorer_of(method)) is None:
        return Description(inserted=inserted)
    families = explorer.names if type(explorer) is FamilyExplorer else ()
    known = {*families} <= FAMILIES.keys() if families else type(explorer) is Explorer
    stored = StoredExplorer(
        mechanism=registered_name(explorer.mechanism) if known else None,
        families=families if known else (),
        chain=getattr(explorer, "chain", 1),
        search=search_options(explorer.options.model_dump()),
        beta=method.explored_weight(),
    )
    return Description(inserted=inserted, explorer=stored)
