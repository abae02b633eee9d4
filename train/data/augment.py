"""Augmenting a whole batch at once, on its device. Each image draws its own parameters."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.core.images import Pixels
from modekit.train.config.settings import AugmentSettings


def to_float(pixels: Tensor) -> Tensor:
    """uint8 `[n, height, width, 3]` as what networks take: `[n, 3, height, width]` in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def to_pixels(images: Tensor) -> Pixels:
    return (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def augment(images: Tensor, settings: AugmentSettings, part: int = 0, parts: int = 1) -> Tensor:
    """Where the images are one of a batch's equal `parts`, each gets what it would in the whole."""

    def uniform(low: float, high: float, each: int = 1) -> Tensor:
        drawn = images.new_empty(parts, len(images), each, 1, 1).uniform_(low, high)
        return drawn[part]

    if settings.crop < 1:
        images = _crop(images, settings.crop, uniform)
    if settings.flip:
        images = torch.where(uniform(0, 1) < 0.5, images.flip(3), images)
    if settings.jitter:
        factors = [uniform(1 - settings.jitter, 1 + settings.jitter) for _ in range(3)]
        images = _jitter(images, *factors)
    if settings.hue:
        images = _jitter_hue(images, uniform(-settings.hue, settings.hue))
    if settings.grey:
        images = torch.where(uniform(0, 1) < settings.grey, to_grey(images), images)
    return images


def to_grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _crop(images: Tensor, least_area: float, uniform: Callable[..., Tensor]) -> Tensor:
    """A window of at least that share of the area, stretched by up to 4:3, at the full size."""
    area = uniform(least_area, 1)
    stretch = area ** uniform(-1, 1)  # within this range the window fits
    stretch = stretch.clamp(3 / 4, 4 / 3)
    scales = torch.cat([area * stretch, area / stretch], dim=1).sqrt().flatten(1)
    shifts = (1 - scales) * uniform(-1, 1, each=2).flatten(1)
    transform = torch.cat([torch.diag_embed(scales), shifts[..., None]], dim=2)
    grid = F.affine_grid(transform, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _jitter(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    images = (images * brightness).clamp_(0, 1)
    images = to_grey(images).mean((2, 3), keepdim=True).lerp(images, contrast).clamp_(0, 1)
    return to_grey(images).lerp(images, saturation).clamp_(0, 1)


def _jitter_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the colours about the grey axis (Rodrigues' formula)."""
    angle = 2 * math.pi * turns
    grey = images.mean(1, keepdim=True)
    across = (images.roll(1, dims=1) - images.roll(-1, dims=1)) / math.sqrt(3)
    return (grey + angle.cos() * (images - grey) + angle.sin() * across).clamp_(0, 1)
