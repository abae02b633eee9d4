"""What an adapted run keeps of its site's labelled images, for choosing an operating point."""

from typing import Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, model_validator

from modekit.core.card import Hex, Packed
from modekit.core.predictions import Predictions
from modekit.core.run import Run


class SitePredictions(BaseModel):
    """`site-predictions.json`: a row for each labelled image, copies counted once.

    A row of `probabilities` comes from a model that was made as the run's was, at the same
    temperature, but without that image's label. `out_of_fold` is False if that is the run's own
    model, which learned none of these labels. `random` is whether `label` drew the images.
    """

    site: str
    ids: list[Hex]
    labels: list[NonNegativeInt]
    probabilities: Packed
    out_of_fold: bool = True
    random: bool = True

    @model_validator(mode="after")
    def _rows_agree(self) -> Self:
        rows, classes = self.probabilities.array().shape
        if not rows == len(self.labels) == len(self.ids) or max(self.labels) >= classes:
            raise ValueError("the labels do not fit the probabilities")
        return self

    @property
    def predictions(self) -> Predictions:
        return Predictions.of(self.probabilities.array(), np.array(self.labels, np.int64))

    def store(self, run: Run) -> None:
        run.write(Run.SITE_PREDICTIONS, self)

    @classmethod
    def of_run(cls, run: Run) -> Self | None:
        """None unless the run was adapted with labels."""
        present = (run / Run.SITE_PREDICTIONS).is_file()
        return run.read(Run.SITE_PREDICTIONS, cls) if present else None
