"""The mechanisms that a run can name, and so be opened with."""

from collections.abc import Callable

from modekit.train.styles.adain import AdaINStyle
from modekit.train.styles.autoencoders import ResNetEncoder, VGGEncoder, light_decoder, vgg_decoder
from modekit.train.styles.fourier import FourierStyle
from modekit.train.styles.mechanism import StyleMechanism

# Each builds a mechanism for a size, into which a run's weights are then loaded.
MECHANISMS: dict[str, Callable[[tuple[int, int]], StyleMechanism]] = {
    "fourier": FourierStyle,
    "adain": lambda size: AdaINStyle(ResNetEncoder(False), light_decoder(), size, 0),
    "adain-vgg": lambda size: AdaINStyle(VGGEncoder(None), vgg_decoder(None), size, 0),
}


def registered_name(mechanism: StyleMechanism) -> str | None:
    """None for any other mechanism, a subclass of one of these included."""
    if type(mechanism) is AdaINStyle:
        return "adain-vgg" if isinstance(mechanism.encoder, VGGEncoder) else "adain"
    return "fourier" if type(mechanism) is FourierStyle else None
