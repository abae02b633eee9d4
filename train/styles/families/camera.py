"""Families that imitate another camera: its exposure, colours, optics, sensor and files."""

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional as F

from modekit.train.styles.families.family import StyleFamily, blurred, uniform

_BLOCK = 8
_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]]


class Exposure(StyleFamily):
    """From three stops darker to one brighter, with another gamma."""

    changes = ()

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        gain, gamma = (2 ** (strength * uniform(images, *ends)) for ends in [(-3, 1), (-1, 1)])
        return gain * images**gamma


class WhiteBalance(StyleFamily):
    """A gain for each channel."""

    changes = ("colour",)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        return images * 2 ** (strength * uniform(images, -1, 0.5, 3))


class Blur(StyleFamily):
    """A Gaussian blur, with a width for each axis, so that it also stands for motion."""

    changes = ("texture",)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        widest = max(2.0, min(images.shape[2:]) / 32)
        return blurred(images, strength * uniform(images, widest / 5, widest, 2), widest)


class Noise(StyleFamily):
    """Gaussian noise, whose variance grows with the signal, as a sensor's does."""

    changes = ("texture",)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        variance = uniform(images, 0, 0.15) ** 2 + images * uniform(images, 0, 0.15) ** 2
        return images + strength * variance.sqrt() * torch.randn_like(images)


class Resolution(StyleFamily):
    """Larger pixels: at most 4 times as wide, and 16 or more along a side."""

    changes = ("texture",)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        largest = min(4.0, max(1.0, min(images.shape[2:]) / 16))
        width = 1 + (largest - 1) * strength * uniform(images, 0.3, 1)
        images = blurred(images, (width - 1) / 3, largest / 3)  # against aliasing
        for axis in (2, 3):
            side = images.shape[axis]
            places = torch.arange(side, device=images.device).view(-1, *[1] * (3 - axis))
            centres = (((places / width).floor() + 0.5) * width).long().clamp(max=side - 1)
            images = images.gather(axis, centres.expand_as(images))
        return images


class Compression(StyleFamily):
    """JPEG's rounding of cosine coefficients in blocks of 8 pixels, coarser for fine detail."""

    changes = ("texture",)
    cosines: Tensor
    colours: Tensor
    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        frequency = np.add.outer(np.arange(_BLOCK), np.arange(_BLOCK))
        tables = {
            "cosines": dct(np.eye(_BLOCK), norm="ortho", axis=0),
            "colours": [_TO_YCBCR, np.linalg.inv(_TO_YCBCR)],
            "steps": np.multiply.outer([1, 1.5, 1.5], 0.15 + 0.12 * frequency)[:, None, None],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(np.array(table)).float(), persistent=False)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = F.pad(images, (0, -width % _BLOCK, 0, -height % _BLOCK), mode="replicate")
        planes = torch.einsum("dc,nchw->ndhw", self.colours[0], padded)
        blocks = planes.unfold(2, _BLOCK, _BLOCK).unfold(3, _BLOCK, _BLOCK)
        steps = self.steps * (strength * uniform(images, 0.2, 1) + 1e-5)[..., None, None]
        rounded = (self.cosines @ blocks @ self.cosines.T / steps).round() * steps
        planes = (self.cosines.T @ rounded @ self.cosines).transpose(3, 4).reshape(padded.shape)
        return torch.einsum("cd,ndhw->nchw", self.colours[1], planes)[..., :height, :width]
