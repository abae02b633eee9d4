"""Families that change how an object is rendered: its spectrum, texture, tones or lines."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.train.data.augment import to_grey
from modekit.train.styles.adain import AdaINStyle
from modekit.train.styles.autoencoders import ResNetEncoder, light_decoder
from modekit.train.styles.families.family import (
    StyleFamily,
    blurred,
    filtered,
    standardised,
    uniform,
)

_KNOTS = 5
_DARKEST = 1 / 255  # black has no finite density
_DECODER_STEPS = 1000


class Fourier(StyleFamily):
    """The provider's amplitude spectrum, as in MODE-F."""

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        own, given = (torch.fft.rfft2(part.contiguous()) for part in (images, providers))
        spectrum = torch.polar(own.abs().lerp(given.abs(), strength), own.angle())
        return torch.fft.irfft2(spectrum, s=images.shape[2:])


class AdaIN(StyleFamily):
    """The provider's channel statistics in an encoder, as in MODE-A."""

    def __init__(self, size: tuple[int, int], pretrained: bool) -> None:
        super().__init__()
        encoder = ResNetEncoder(pretrained)
        self.mechanism = AdaINStyle(encoder, light_decoder(), size, _DECODER_STEPS)

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        self.mechanism.prepare(sample)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        content, style = self.mechanism.split(images)[1], self.mechanism.split(providers)[0]
        return images.lerp(self.mechanism.render(style, content), strength)


class Filters(StyleFamily):
    """Two random convolutions (Xu et al., ICLR 2021; Choi et al., CVPR 2023)."""

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        restyled = images
        for _ in range(2):
            kernels = torch.randn(len(images), 3, 3, 3, 3, device=images.device)
            gain, offset = uniform(images, 0.3, 1, 3), uniform(images, -0.5, 0.5, 3)
            restyled = (gain * standardised(filtered(restyled, kernels)) + offset).tanh()
        return images.lerp((restyled + 1) / 2, strength)


class Tones(StyleFamily):
    """A random curve from old to new intensities. It need not rise, so it also inverts."""

    changes = ("colour",)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        knots = torch.rand(len(images), 3, _KNOTS, device=images.device)
        knots = torch.where(uniform(images, 0, 1)[..., 0] < 0.5, knots[:, :1], knots)
        position = images.flatten(2) * (_KNOTS - 1)
        below = position.long().clamp(0, _KNOTS - 2)
        curved = knots.gather(2, below).lerp(knots.gather(2, below + 1), position - below)
        return images.lerp(curved.unflatten(2, images.shape[2:]), strength)


class Outlines(StyleFamily):
    """Dark lines on white, from a difference of Gaussians (Winnemöller et al., 2012)."""

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        grey, widest = to_grey(images), max(1.0, min(images.shape[2:]) / 80)
        sigma = uniform(images, widest / 2, widest)
        darker = blurred(grey, 1.6 * sigma, 1.6 * widest) - blurred(grey, sigma, widest)
        ink = (standardised(100 * darker) - uniform(images, 0.8, 1.5)).clamp(0, 1)
        return images.lerp(1 - ink, strength)


class Stain(StyleFamily):
    """Mixes the optical densities, as another stain or lamp does."""

    changes = ("colour",)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        densities = -(images + _DARKEST).log()
        noise = torch.randn(len(images), 3, 3, device=images.device)
        mixing = torch.eye(3, device=images.device) + 0.2 * strength[:, 0] * noise
        mixed = (mixing @ densities.flatten(2)).view(densities.shape)
        gain, offset = 1.5 ** (strength * uniform(images, -1, 1)), uniform(images, -0.15, 0.15, 3)
        return (-gain * mixed - strength * offset).exp() - _DARKEST


class Background(StyleFamily):
    """Where an image has its border's commonest colour, it gets a tinted patch of the provider."""

    changes = ("colour",)

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        border = torch.cat([images[:, :, [0, -1]].flatten(2), images[..., [0, -1]].flatten(2)], 2)
        plain = border.median(dim=2).values[..., None, None]
        behind = (2 - (images - plain).abs().amax(dim=1, keepdim=True) / 0.06).clamp(0, 1)
        height, width = images.shape[2:]
        corner = providers[:, :, : max(2, height // 4), : max(2, width // 4)]
        patch = F.interpolate(corner, (height, width), mode="bilinear")
        return images.lerp(patch.lerp(uniform(images, 0, 1, 3), 0.5), strength * behind)
