"""The tree of settings. A method's own options stand with that method."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from modekit.core.data.index import Layout
from modekit.core.depth import PixelRange, parse_range
from modekit.core.errors import InputError
from modekit.core.images import Fit, Frame, Interpolation

Flat = dict[str, Any]  # settings under dotted keys, as users write them

MAX_SIDE = 4096
_LENGTHS = ("epochs", "steps")
MUTUALLY_EXCLUSIVE = (_LENGTHS, ("batch_size", "batch_per_domain"))


def _off(value: float) -> BeforeValidator:
    """Lets `false` switch off a setting that is a number."""

    def convert(given: object) -> object:
        if str(given).lower() == "true":
            raise ValueError("give a number, or false to switch it off")
        return value if str(given).lower() in ("false", "off") else given

    return BeforeValidator(convert)


def _parse_size(given: object) -> object:
    if isinstance(given, int | str):
        match = re.fullmatch(r"(\d+)(?:\s*[x\u00d7]\s*(\d+))?", str(given).strip().lower())
        if not match:
            raise ValueError("give one number, or height and width as in 128x256")
        return match[1], match[2] or match[1]
    return given


def _parse_range(given: Any) -> PixelRange:
    try:
        return parse_range(given)
    except InputError:
        raise ValueError("give the values of black and of white, as in 0,4095") from None


def canonical_name(name: str) -> str:
    """A registered name has no case. `FILE.py:Class` has."""
    return name.strip() if ":" in name else name.strip().lower()


def parse_names(given: object) -> object:
    if isinstance(given, str):
        return [name.strip() for name in given.split(",") if name.strip()]
    return given


Fraction = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Side = Annotated[int, Field(ge=8, le=MAX_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_parse_size)]
Names = Annotated[tuple[str, ...], BeforeValidator(parse_names), Field(min_length=1)]
Auto = Literal["auto"]
Balance = Literal["none", "domains", "classes", "both"]
Selection = Literal[
    "accuracy", "balanced-accuracy", "mean-domain", "worst-domain", "last", "average"
]


class Options(BaseModel):
    """A frozen group of settings, checked when it is made: a pydantic model.

    A method's subclass names its options, which `--set` then reaches.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class DataSettings(Options):
    layout: Layout = "auto"
    lists: str | None = None
    group_by: str | None = None
    columns: str | None = None
    classes: str | None = None
    encoding: str | None = None
    pixel_range: Annotated[PixelRange, BeforeValidator(_parse_range)] | None = None
    validation: float = Field(default=0.1, gt=0, lt=1)
    near_copies: bool = True
    max_broken: Fraction = 0.05
    balance: Balance | Auto = "none"
    cache: Annotated[str, BeforeValidator(str)] = "auto"


class AugmentSettings(Options):
    crop: Annotated[float, Field(gt=0, le=1), _off(1)] = 0.8
    flip: Auto | bool = True
    jitter: Annotated[Fraction, _off(0)] = 0.4
    hue: Annotated[float, Field(ge=0, le=0.5), _off(0)] = 0
    grey: Annotated[Fraction, _off(0)] = 0
    keep_colour: Auto | bool = False


class ModelSettings(Options):
    pretrained: bool = True
    weights: str | None = None
    dropout: float = Field(default=0, ge=0, lt=1)
    freeze_batch_norm: bool = False
    freeze_backbone: bool = False
    freeze_stages: int = Field(default=0, ge=0, le=4)
    fit_head: bool = False
    quick_gelu: bool = True
    blueprint: str | None = None


class OptimizerSettings(Options):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    backbone_factor: float | None = Field(default=None, gt=0)
    layer_decay: float = Field(default=1, gt=0, le=1)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.999, ge=0, lt=1)
    schedule: Literal["one-cycle", "cosine", "step", "constant"] = "one-cycle"
    warmup: float = Field(default=0.15, ge=0, lt=1)
    decay_every: Count = 40
    decay: Fraction = 0.1


class SwadSettings(Options):
    enabled: bool = False
    window: int = Field(default=3, ge=2)
    patience: Count = 6
    tolerance: float = Field(default=0.3, ge=0)


class Settings(Options):
    """Everything that decides a run. What is None is chosen for the data and the device."""

    method: Annotated[str, AfterValidator(canonical_name)] = "mode-x"
    mechanism: Annotated[str, AfterValidator(canonical_name)] | None = None
    target: str | None = None
    sources: Names | None = None
    backbone: str = "resnet18"
    init: str | None = None
    size: Size | None = None
    fit: Fit = "squash"
    interpolation: Interpolation = "bilinear"
    epochs: Count | None = None
    steps: Count | None = None
    default_steps: Annotated[tuple[Count, Count], BeforeValidator(parse_names)] = (500, 500)
    batch_size: int = Field(default=32, ge=2)
    batch_per_domain: int | None = Field(default=None, ge=2)
    seed: int = Field(default=0, ge=0, lt=2**63)
    select_by: Selection | Auto = "accuracy"
    evaluate_every: Count | None = None
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    tensorboard: bool = False
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    model: ModelSettings = ModelSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    swad: SwadSettings = SwadSettings()
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if all(getattr(self, name) for name in _LENGTHS):
            raise ValueError(f"give {' or '.join(_LENGTHS)}, not both")
        return self

    @property
    def frame(self) -> Frame:
        """How images are decoded, once the size is settled."""
        assert self.size
        return Frame(self.size, self.fit, self.data.pixel_range, self.interpolation)

    def flat(self) -> Flat:
        """The settings under the keys that `--set` takes."""
        tree = self.model_dump(mode="json")
        options = tree.pop("options")
        return flatten(tree) | flatten(options)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + key
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
