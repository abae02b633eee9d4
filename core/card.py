"""The model card: all that travels with the weights, in a run and in an ONNX file."""

import base64
from hashlib import sha256
from operator import not_
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    model_validator,
)

from modekit.core.depth import PixelRange
from modekit.core.files import parse_json
from modekit.core.formats import CARD_FORMAT
from modekit.core.images import Fit, Frame, Interpolation
from modekit.core.provenance import PretrainedWeights

METADATA_KEY = "modekit"
DIGITS = 6  # of a probability that is written out, and that a threshold is held against
CHECKSUM_DIGITS = 4

Hex = Annotated[str, Field(pattern="^[0-9a-f]{1,16}$")]


def _is_none(value: object) -> bool:
    return value is None


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Packed(_Record):
    """A two-dimensional array of little-endian numbers, as base64 text."""

    dtype: Literal["<u2", "<f2", "<f4"]
    rows: PositiveInt
    data: str

    @model_validator(mode="after")
    def _unpacks(self) -> Self:
        self.array()
        return self

    @classmethod
    def of(cls, array: NDArray[Any], dtype: Literal["<u2", "<f2", "<f4"]) -> "Packed":
        data = base64.b64encode(array.astype(dtype).tobytes()).decode()
        return cls(dtype=dtype, rows=len(array), data=data)

    def array(self) -> NDArray[Any]:
        return np.frombuffer(base64.b64decode(self.data), self.dtype).reshape(self.rows, -1)


class Validation(_Record):
    """How the model did on one source's validation images.

    For a sample of them it keeps the label and the likeliest classes with their probabilities,
    from which an estimator of accuracy can be calibrated without the images.
    """

    images: int
    accuracy: float
    labels: Packed
    top_classes: Packed
    top_probabilities: Packed


class Source(_Record):
    """One domain that the model was trained on. `file_size` is a typical height and width."""

    images: int
    weight: float
    class_counts: dict[int, int]
    signatures: Packed
    validation: Validation | None = None
    file_size: tuple[int, int] | None = Field(default=None, exclude_if=_is_none)


class Restyled(_Record):
    """The model's `answers` on validation images in one family's styles, and their median look."""

    signature: Packed
    answers: Validation


class UnknownRule(_Record):
    """An image is unknown if the graph's second output, its novelty, is above the `threshold`.

    That was set to flag `false_alarms` of the known images, on sources that were held out in
    turn, or where there is only one, on its validation images.
    """

    threshold: FiniteFloat
    false_alarms: float
    set_on: Literal["held-out sources", "validation images"]


class OperatingPoint(_Record):
    """The answer is `label` from a probability of `threshold`, and else the likeliest other class.

    That assures a `recall` with this `confidence`, or has the least expected cost where a miss is
    worth `cost` false alarms. It was chosen on labels of the `site`, or else on the sources.
    """

    label: str
    threshold: float = Field(ge=0, le=1)
    recall: float | None = None
    confidence: float | None = None
    cost: float | None = None
    site: str | None = None


class TeacherRecord(_Record):
    """A model that this one learned from.

    `digest` is the SHA-256 of its weights' file, and `identity` is its card's.
    """

    name: str
    digest: str
    identity: str
    method: str
    backbone: str
    sources: tuple[str, ...]
    adapted_to: tuple[str, ...] = ()


class Adaptation(_Record):
    """`parent` and `site` are names without their folders, as a card holds no local path.

    A card lists no images. So that the site is known again, `sample` has the last `CHECKSUM_DIGITS`
    of the pixel digests of some of its images, and `labelled` those of the ones whose labels were
    learned. Each fits one in 65,536 of all images.
    """

    parent: str
    site: str
    labelled: tuple[Hex, ...] = ()
    sample: tuple[Hex, ...] = Field(default=(), exclude_if=not_)

    def shortened(self) -> Self:
        """A run of format 2 has whole digests."""
        own = {"labelled": self.labelled, "sample": self.sample}
        short = {key: tuple(text[-CHECKSUM_DIGITS:] for text in own[key]) for key in own}
        return self.model_copy(update=short)


class SiteRecord(_Record):
    """What `adapt` found at the last site: its look, and the `counts` of each predicted class.

    For each of its `labels`, `predicted` is from a model that had not learned it: its own, or
    one `out_of_fold`. `skipped` images were drawn and not labelled.
    `source_accuracy` is from before any adapting.
    """

    name: str
    signatures: Packed
    counts: tuple[int, ...]
    source_accuracy: float | None = None
    labels: tuple[int, ...] = ()
    predicted: tuple[int, ...] = ()
    skipped: int = 0
    random: bool = False
    out_of_fold: bool = False


class Card(_Record):
    """What a model takes, what it returns, and what it has seen."""

    format: int = 1
    classes: tuple[str, ...]
    size: tuple[PositiveInt, PositiveInt]
    fit: Fit
    pixel_range: PixelRange | None = Field(default=None, exclude_if=_is_none)
    interpolation: Interpolation = "bilinear"
    method: str
    backbone: str
    pretrained: tuple[PretrainedWeights, ...] = Field(default=(), exclude_if=not_)
    teachers: tuple[TeacherRecord, ...] = Field(default=(), exclude_if=not_)
    adapted: tuple[Adaptation, ...] = Field(default=(), exclude_if=not_)
    site: SiteRecord | None = Field(default=None, exclude_if=_is_none)
    precision: str = "fp32"
    temperature: float = 1.0
    validation_accuracy: float | None = None
    held_out_accuracy: float | None = Field(default=None, exclude_if=_is_none)
    min_confidence: float | None = Field(default=None, ge=0, le=1, exclude_if=_is_none)
    wanted_accuracy: float | None = Field(default=None, exclude_if=_is_none)
    unknown: UnknownRule | None = Field(default=None, exclude_if=_is_none)
    operating_point: OperatingPoint | None = Field(default=None, exclude_if=_is_none)
    embedding_size: PositiveInt | None = Field(default=None, exclude_if=_is_none)
    sources: dict[str, Source] = {}
    restyled: dict[str, Restyled] = Field(default={}, exclude_if=not_)

    @model_validator(mode="before")
    @classmethod
    def _oldest_format(cls, fields: Any) -> Any:
        """A reader of format 1 would pass over these, and decode other pixels."""
        newer = isinstance(fields, dict) and (
            fields.get("pixel_range") or fields.get("interpolation") == "bicubic"
        )
        return {"format": 2} | fields if newer else fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.operating_point and self.operating_point.label not in self.classes:
            raise ValueError("the operating point is for none of its classes")
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[1]:
            raise ValueError("the pixel range is empty")
        return self

    @property
    def frame(self) -> Frame:
        return Frame(self.size, self.fit, self.pixel_range, self.interpolation)

    @property
    def identity(self) -> str:
        """What a run shares with its exported files. The fitted temperature tells runs apart."""
        fields = [self.classes, self.size, self.method, self.backbone, self.temperature]
        fields += [self.site.model_dump_json()] if self.site else []
        return sha256(ascii(fields).encode()).hexdigest()[:16]

    @property
    def adapted_to(self) -> tuple[str, ...]:
        """The sites that it, a parent or a teacher was adapted to. They are no unseen domains."""
        taught = (site for teacher in self.teachers for site in teacher.adapted_to)
        return tuple(dict.fromkeys([*(each.site for each in self.adapted), *taught]))

    @property
    def unlisted_sites(self) -> tuple[str, ...]:
        """Those of them that it knows by their names alone."""
        listed = {each.site for each in self.adapted if len(each.sample + each.labelled) > 3}
        return tuple(site for site in self.adapted_to if site not in listed)

    @property
    def has_rules(self) -> bool:
        return self.unknown is not None or self.min_confidence is not None

    def with_rules(self, **rules: object) -> Self:
        """With a format that keeps out the readers that would pass over them."""
        least = 3 if rules.keys() & {"operating_point", "embedding_size"} else 2
        return self.model_copy(update={"format": max(least, self.format), **rules})

    def decide(self, probabilities: NDArray[np.floating]) -> NDArray[np.int64]:
        """The class that the model answers, for each row of `[images, classes]`."""
        if point := self.operating_point:
            label, probabilities = self.classes.index(point.label), probabilities.copy()
            probabilities[:, label] = np.where(probabilities[:, label] >= point.threshold, 2, -1)
        return np.asarray(probabilities.argmax(axis=1))

    def is_uncertain(self, confidence: float) -> bool:
        return round(confidence, DIGITS) < (self.min_confidence or 0)

    @classmethod
    def parse(cls, text: str, origin: object) -> "Card":
        return parse_json(text, cls, f"The model card of {origin}", CARD_FORMAT)
