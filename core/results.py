"""What results have in common: a short `repr`, and a table for pandas."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from modekit.core.scores import ClassScore

if TYPE_CHECKING:
    from pandas import DataFrame


class Brief:
    """A dataclass whose `repr` has the fields `_shown`. Its decorator needs `repr=False`."""

    _shown: ClassVar[str]

    def __repr__(self) -> str:
        values = ((name, getattr(self, name)) for name in self._shown.split())
        texts = (f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in values)
        return f"{type(self).__name__}({', '.join(texts)})"


def image_frame(columns: Mapping[str, Any], classes: Sequence[str], rows: Any) -> "DataFrame":
    """A row for each image: the `columns`, and then each class's probability, under its name.

    If a class is named like one of the `columns`, all classes get the prefix `p_`.
    """
    import pandas

    prefix = "" if columns.keys().isdisjoint(classes) else "p_"
    probabilities = pandas.DataFrame(rows, columns=[prefix + name for name in classes])
    return pandas.DataFrame(columns).join(probabilities)


def class_frame(scores: Mapping[str, ClassScore]) -> "DataFrame":
    """A column for each class, with its images, its precision and its recall."""
    import pandas

    columns = {name: [each.images, each.precision, each.recall] for name, each in scores.items()}
    return pandas.DataFrame(columns, ["images", "precision", "recall"], dtype=float)
