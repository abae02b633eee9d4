"""The registry of training methods. A run names its method by the key here."""

from dataclasses import dataclass

from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.train.engine.method import Method
from modekit.train.methods.ccfp import CCFP
from modekit.train.methods.cirl import CIRL
from modekit.train.methods.cnsn import CNSN
from modekit.train.methods.coral import CORAL
from modekit.train.methods.crossgrad import CrossGrad
from modekit.train.methods.dann import DANN
from modekit.train.methods.ddaig import DDAIG
from modekit.train.methods.dsu import DSU
from modekit.train.methods.erm import ERM
from modekit.train.methods.fact import FACT
from modekit.train.methods.groupdro import GroupDRO
from modekit.train.methods.irm import IRM
from modekit.train.methods.mixstyle import MixStyle
from modekit.train.methods.mixup import Mixup
from modekit.train.methods.mode_a import ModeA
from modekit.train.methods.mode_f import ModeF
from modekit.train.methods.padain import PAdaIN
from modekit.train.methods.rsc import RSC
from modekit.train.methods.vrex import VREx
from modekit.train.plugins import Plugins
from modekit.train.settings import canonical_name
from modekit.train.styles.mechanism import StyleMechanism

METHODS: dict[str, type[Method]] = {
    "erm": ERM,
    "mode-f": ModeF,
    "mode-a": ModeA,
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
}
OTHER_METHODS = Plugins[Method]("method", Method)
OTHER_MECHANISMS = Plugins[StyleMechanism]("mechanism", StyleMechanism)


@dataclass(frozen=True)
class MethodInfo:
    """`options` holds the defaults, and `descriptions` says what each option does.

    `settings` are those of the general defaults that the method changes.
    """

    name: str
    paper: str
    options: dict[str, object]
    descriptions: dict[str, str]
    settings: dict[str, object]


def find_method(name: str) -> type[Method]:
    return METHODS.get(canonical_name(name)) or OTHER_METHODS.find(name, METHODS)


def list_methods() -> list[MethodInfo]:
    """Each training method, those of installed packages too, with its paper and its options."""
    found = []
    for name in dict.fromkeys([*METHODS, *OTHER_METHODS.installed()]):
        try:
            method = find_method(name)
        except InputError as error:
            log.warning("%s", error)
            continue
        options = method.Options.model_construct().model_dump()
        texts = {key: field.description or "" for key, field in method.Options.model_fields.items()}
        found.append(MethodInfo(name, method.paper, options, texts, dict(method.defaults)))
    return found
