"""MODE-F's mechanism (Eqs. 15 and 16): style is the amplitude spectrum, content is the phase."""

import torch
from torch import Tensor

from modekit.core.signature import bin_multiplicity
from modekit.train.styles.mechanism import Mixer, StyleMechanism, mix


class FourierStyle(StyleMechanism):
    """Scaled so that the distance between two styles is the one between their renderings.

    `centre` is a colour taken off before the transform. It changes only how mean brightness
    mixes: an image then keeps to its own side of that colour.
    """

    scale: Tensor
    centre: Tensor

    def __init__(self, size: tuple[int, int], centre: Tensor | None = None) -> None:
        super().__init__()
        self.size = size
        scale = torch.from_numpy(bin_multiplicity(size[1])).sqrt()
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("centre", torch.zeros(3, 1, 1) if centre is None else centre.clone())

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = torch.fft.rfft2((images - self.centre).contiguous(), norm="ortho")
        amplitude = spectrum.abs()
        phase = torch.where(amplitude > 0, spectrum.sgn(), 1)
        return (amplitude * self.scale).flatten(1), phase / self.scale

    def render(self, style: Tensor, content: Tensor) -> Tensor:
        spectrum = style.unflatten(-1, content.shape[-3:]) * content
        images: Tensor = torch.fft.irfft2(spectrum, s=self.size, norm="ortho")
        return images + self.centre

    def mixer(self, styles: Tensor, content: Tensor) -> Mixer:
        """The image is linear in alpha: render each slot once, then only mix pixels."""
        corners = self.render(styles, content[:, None])
        return lambda alpha: mix(alpha, corners.flatten(2)).unflatten(1, corners.shape[2:])
