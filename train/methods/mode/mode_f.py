"""MODE-F: MODE over amplitude spectra."""

from pydantic import Field

from modekit.train.engine.method import Setup
from modekit.train.methods.mode.objective import Mode, ModeOptions
from modekit.train.styles.fourier import FourierStyle
from modekit.train.styles.mechanism import StyleMechanism


class FourierOptions(ModeOptions):
    centred: bool = Field(
        default=False, description="transform the normalised image, as the authors do"
    )


class ModeF(Mode):
    Options = FourierOptions
    options: FourierOptions

    def build_mechanism(self, setup: Setup) -> StyleMechanism:
        return FourierStyle(setup.size, self.classifier.mean if self.options.centred else None)
