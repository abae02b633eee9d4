"""MODE-A: MODE over the channel statistics of an encoder."""

from typing import Self

from pydantic import Field, model_validator

from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.train.config.settings import Fraction
from modekit.train.engine.method import Setup
from modekit.train.methods.mode.objective import Mode, ModeOptions
from modekit.train.styles.adain import AdaINStyle
from modekit.train.styles.autoencoders import ResNetEncoder, VGGEncoder, light_decoder, vgg_decoder
from modekit.train.styles.mechanism import StyleMechanism

_LEAST_SIDE = 16


class AdaINOptions(ModeOptions):
    beta: Fraction = Field(default=0.4, description=ModeOptions.model_fields["beta"].description)
    encoder: str | None = Field(
        default=None, description="AdaIN's vgg_normalised.pth, if you have it"
    )
    decoder: str | None = Field(default=None, description="AdaIN's decoder.pth, to go with it")
    decoder_steps: int = Field(
        default=1000, ge=1, description="without those: steps to fit a decoder"
    )

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.encoder is None) != (self.decoder is None):
            raise ValueError("encoder and decoder are a pair: give both files, or neither")
        return self


class ModeA(Mode):
    Options = AdaINOptions
    options: AdaINOptions

    def build_mechanism(self, setup: Setup) -> StyleMechanism:
        options, fresh = self.options, setup.fresh
        if min(setup.size) < _LEAST_SIDE:
            raise InputError(f"mode-a needs a --size of {_LEAST_SIDE} or more.")
        if options.encoder:
            encoder = VGGEncoder(options.encoder if fresh else None)
            return AdaINStyle(
                encoder, vgg_decoder(options.decoder if fresh else None), setup.size, 0
            )
        pretrained = setup.settings.model.pretrained
        if fresh and not pretrained:
            log.warning("Without pretrained weights, the encoder is random, and its styles poorer")
        light = ResNetEncoder(pretrained and fresh)
        return AdaINStyle(light, light_decoder(), setup.size, options.decoder_steps)
