"""The registry of training methods. A run names its method by the key here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import nn

from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.train.config.layers import for_method, is_general, merge, table_of, validate
from modekit.train.config.plugins import Plugins
from modekit.train.config.settings import Flat, Settings, canonical_name
from modekit.train.engine.method import Method, Setup
from modekit.train.hardware import seeds
from modekit.train.methods.alignment.cdann import CDANN
from modekit.train.methods.alignment.coral import CORAL
from modekit.train.methods.alignment.dann import DANN
from modekit.train.methods.alignment.er import ER
from modekit.train.methods.alignment.mmd import MMD
from modekit.train.methods.alignment.mmd_aae import MMDAAE, CodeLayer
from modekit.train.methods.alignment.mmld import MMLD
from modekit.train.methods.augmentation.ccfp import CCFP, LearnedPerturbation
from modekit.train.methods.augmentation.cirl import CIRL
from modekit.train.methods.augmentation.cnsn import CNSN, CrossSelfNorm
from modekit.train.methods.augmentation.crossgrad import CrossGrad
from modekit.train.methods.augmentation.ddaig import DDAIG
from modekit.train.methods.augmentation.dsu import DSU
from modekit.train.methods.augmentation.fact import FACT
from modekit.train.methods.augmentation.l2a_ot import L2AOT
from modekit.train.methods.augmentation.mixstyle import MixStyle
from modekit.train.methods.augmentation.mixup import Mixup
from modekit.train.methods.augmentation.padain import PAdaIN
from modekit.train.methods.augmentation.sagnet import SagNet
from modekit.train.methods.erm import ERM
from modekit.train.methods.meta.arm import ARM
from modekit.train.methods.meta.cicf import CICF
from modekit.train.methods.meta.epi_fcr import EpiFCR
from modekit.train.methods.meta.maml import MAML
from modekit.train.methods.meta.masf import MASF
from modekit.train.methods.meta.metareg import MetaReg
from modekit.train.methods.meta.mldg import MLDG
from modekit.train.methods.meta.mtl import MTL
from modekit.train.methods.mode.mode_a import ModeA
from modekit.train.methods.mode.mode_f import ModeF
from modekit.train.methods.mode.mode_x import ModeX
from modekit.train.methods.probe import Probe
from modekit.train.methods.representation.dmg import DMG, MeanMask
from modekit.train.methods.representation.dson import DSON
from modekit.train.methods.representation.eisnet import EISNet
from modekit.train.methods.representation.jigen import JiGen
from modekit.train.methods.representation.matchdg import MatchDG
from modekit.train.methods.representation.pcl import PCL, FeatureEncoder
from modekit.train.methods.robust.and_mask import ANDMask
from modekit.train.methods.robust.fishr import Fishr
from modekit.train.methods.robust.groupdro import GroupDRO
from modekit.train.methods.robust.irm import IRM
from modekit.train.methods.robust.rsc import RSC
from modekit.train.methods.robust.sand_mask import SANDMask
from modekit.train.methods.robust.vrex import VREx
from modekit.train.models.backbones import expected_input, first_weights, small_side
from modekit.train.models.classifier import Parent
from modekit.train.styles.families.registry import FAMILIES, find_family
from modekit.train.styles.mechanism import StyleMechanism

DEFAULT_METHOD, PROBE = Settings().method, "probe"
METHODS: dict[str, type[Method]] = {
    "erm": ERM,
    PROBE: Probe,
    "mode-f": ModeF,
    "mode-a": ModeA,
    "mode-x": ModeX,
    "ccfp": CCFP,
    "mixstyle": MixStyle,
    "dsu": DSU,
    "padain": PAdaIN,
    "fact": FACT,
    "cirl": CIRL,
    "cnsn": CNSN,
    "mixup": Mixup,
    "crossgrad": CrossGrad,
    "ddaig": DDAIG,
    "groupdro": GroupDRO,
    "irm": IRM,
    "vrex": VREx,
    "coral": CORAL,
    "dann": DANN,
    "rsc": RSC,
    "mmd": MMD,
    "cdann": CDANN,
    "sagnet": SagNet,
    "fishr": Fishr,
    "and-mask": ANDMask,
    "sand-mask": SANDMask,
    "mldg": MLDG,
    "maml": MAML,
    "masf": MASF,
    "mtl": MTL,
    "arm": ARM,
    "er": ER,
    "mmld": MMLD,
    "epi-fcr": EpiFCR,
    "jigen": JiGen,
    "eisnet": EISNet,
    "pcl": PCL,
    "dmg": DMG,
    "matchdg": MatchDG,
    "mmd-aae": MMDAAE,
    "l2a-ot": L2AOT,
    "metareg": MetaReg,
    "dson": DSON,
    "cicf": CICF,
}
# The inserted modules that act at test time too, which a run names. Each takes its channels.
INSERTED_MODULES: dict[str, Callable[[int], nn.Module]] = {
    "learned-perturbation": LearnedPerturbation,
    "cross-self-norm": CrossSelfNorm,
    "feature-encoder": FeatureEncoder,
    "mean-mask": MeanMask,
    "code-layer": CodeLayer,
}
_TRANSFORMER = "transformer"
OTHER_METHODS = Plugins[Method]("method", Method, "modekit.methods")
OTHER_MECHANISMS = Plugins[StyleMechanism]("mechanism", StyleMechanism, "modekit.mechanisms")


@dataclass(frozen=True)
class MethodInfo:
    """`options` holds the defaults, and `descriptions` says what each option does.

    `settings` are those of the general defaults that the method changes. `family` is the kind of
    method, and "other" for an installed package's.
    """

    name: str
    paper: str
    options: dict[str, object]
    descriptions: dict[str, str]
    settings: dict[str, object]
    family: str = "other"


def find_method(name: str) -> type[Method]:
    return METHODS.get(canonical_name(name)) or OTHER_METHODS.find(name, METHODS)


def resolve(given: Flat, recipe: Flat | None = None) -> Settings:
    """Checked settings, with all options filled in.

    Later wins: the `recipe`, the backbone's defaults, the method's, and what is `given`.
    """
    method = find_method(str(given.get("method", DEFAULT_METHOD)))
    settings = validate(merge(method.defaults, given), method.Options)
    usual = _part_of(recipe or {}, settings)
    tuned = _for_transformer(recipe or {}, settings, named="backbone" in given)
    expected = expected_input(tuned.get("backbone", settings.backbone), frozen=method is Probe)
    layers = usual, expected, tuned, method.defaults_with(settings), given
    return validate(merge(*layers), method.Options)


def _for_transformer(recipe: Flat, settings: Settings, named: bool) -> Flat:
    """The recipe's table `transformer`, where its backbone is named or is the method's default.

    A file of weights that comes without a backbone is a ResNet-18's.
    """
    table = table_of(recipe, _TRANSFORMER)
    if not table or not first_weights(settings) or settings.method == PROBE:
        return {}
    usual = settings.method in table["methods"] and not settings.model.weights
    applies = settings.backbone.lower() == table["backbone"] if named else usual
    return for_method(table, settings.method) if applies else {}


def on_one_backbone(recipe: Flat, methods: Collection[str]) -> Flat:
    """For methods that are compared: the transformer is the default of all, or of none."""
    key = f"{_TRANSFORMER}.methods"
    return recipe if {*methods} <= {*recipe.get(key, methods), PROBE} else recipe | {key: []}


def as_compared(recipe: Flat, method: str) -> Flat:
    """For a method that joins a comparison, and takes the others' default backbone."""
    key = f"{_TRANSFORMER}.methods"
    return recipe | {key: [method]} if recipe.get(key) else recipe


def _part_of(recipe: Flat, settings: Settings) -> Flat:
    """What a default recipe has for this method and backbone."""
    usual = for_method(recipe, settings.method)
    if side := small_side(settings.backbone):
        return {key: value for key, value in usual.items() if value == "auto"} | {"size": side}
    if first_weights(settings):
        usual |= table_of(recipe, "pretrained")
    if not settings.backbone.startswith("resnet"):  # another network may have no stages
        usual.pop("model.freeze_stages", None)
    return usual


def taken_by(method: str, given: Flat) -> Flat:
    """The general settings, and the options that this method has."""
    options = find_method(method).Options.model_fields
    return {key: value for key, value in given.items() if is_general(key) or key in options}


def choose_mechanism(settings: Settings, given: StyleMechanism | None) -> StyleMechanism | None:
    """The user's own, from Python or by the setting."""
    if given is None and not settings.mechanism:
        return None
    if not find_method(settings.method).takes_mechanism:
        raise InputError(f"The method {settings.method} has no use for a style mechanism.")
    if settings.mechanism is None:
        return given
    if given is not None:
        raise InputError("Give a mechanism as an argument or as a setting, not as both.")
    seeds.reseed(settings.seed, seeds.MECHANISM)
    return OTHER_MECHANISMS.find(settings.mechanism)()


def own_families(settings: Settings) -> dict[str, type]:
    """The families of styles from outside the project that a run trains with."""
    explores_families = issubclass(find_method(settings.method), ModeX)
    names = settings.options["families"] if explores_families else ()
    return {name: find_family(name) for name in names if name not in FAMILIES}


def build_method(
    settings: Settings,
    classes: int,
    domains: int,
    rows: int,
    *,
    fresh: bool = False,
    mechanism: StyleMechanism | None = None,
    parent: Parent | None = None,
    method: type[Method] | None = None,
) -> Method:
    """The settings' method, or `method`, with the seed's first weights. See `Setup`."""
    assert settings.size, "the size is settled first"
    method = method or find_method(settings.method)
    seeds.reseed(settings.seed, seeds.BUILD)
    return method(Setup(settings, settings.size, classes, domains, fresh, mechanism, parent, rows))


def list_methods() -> list[MethodInfo]:
    """Each training method, those of installed packages too, with its paper and its options.

    A package's method that cannot be loaded is left out, with a warning.
    """
    found = []
    for name in dict.fromkeys([*METHODS, *OTHER_METHODS.installed()]):
        try:
            method = find_method(name)
        except InputError as error:
            log.warning("%s", error)
            continue
        options = method.Options.model_construct().model_dump()
        texts = {key: field.description or "" for key, field in method.Options.model_fields.items()}
        family = _family(method) if name in METHODS else "other"
        found.append(MethodInfo(name, method.paper, options, texts, dict(method.defaults), family))
    return found


def _family(method: type[Method]) -> str:
    """Its folder."""
    folder, _, file = method.__module__.removeprefix(f"{__package__}.").partition(".")
    return folder if file else "baseline"
