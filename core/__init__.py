"""What all parts of modekit agree on: images, data sets, model cards, scores and errors."""

from modekit.core.card import Card
from modekit.core.data_check import CheckResult, check
from modekit.core.embedding import EmbedResult, embed
from modekit.core.errors import InputError, ModekitError
from modekit.core.evaluation import Evaluation, evaluate
from modekit.core.images import Frame, load_image
from modekit.core.labelling.job import LabelResult, label
from modekit.core.model import Model

__all__ = [
    "Card",
    "CheckResult",
    "EmbedResult",
    "Evaluation",
    "Frame",
    "InputError",
    "LabelResult",
    "ModekitError",
    "Model",
    "check",
    "embed",
    "evaluate",
    "label",
    "load_image",
]
