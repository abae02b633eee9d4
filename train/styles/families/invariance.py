"""Finding out, before training, whether mirroring, turning or zooming an image keeps its label.

Each pair of classes is told apart by the shapes of its edges, once as the images are and once
after the change. The features need no weights, so every method and backbone gets the same answer.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.core.scores import Floats
from modekit.train.data.augment import to_float
from modekit.train.data.separation import class_samples, separation
from modekit.train.data.sources import Sources
from modekit.train.styles.families.geometry import Scale, Turns, moved, rotations, warped

_IMAGES, _IMAGES_A_CLASS = 600, (40, 100)
_SIDE, _PATTERNS = 48, 128
_TOO_FEW = "the classes have too few images to test it"


class Invariance:
    """Each test returns why to leave the change out, or None. It draws from torch's generator.

    Accuracies are those on a pair, where chance has 0.5.
    """

    def __init__(self, sources: Sources) -> None:
        each = int(np.clip(_IMAGES // len(sources.dataset.classes), *_IMAGES_A_CLASS))
        factor = 2 * _SIDE / max(sources.frame.size)
        self._size = [max(2, round(factor * side)) for side in sources.frame.size]
        self._pixels, self._rows = sources.pixels, class_samples(sources, each)
        self._patterns = torch.randn(2, _PATTERNS, 4, 5, 5)
        self._plain = {name: self._features(images) for name, images in self._images()}
        self._pairs = list(combinations(self._plain, 2))
        self._before = np.array(
            [separation(self._plain[a], self._plain[b]) for a, b in self._pairs]
        )

    def against_mirrors(self) -> str | None:
        def mirror_half(images: Tensor) -> Tensor:
            return torch.cat([images[::2], images[1::2].flip(3)])

        if confused := self._confused(self._after(mirror_half), 0.85, 0.7, "mirrored"):
            return confused
        handed = self._pairs and self._noticed(torch.tensor([[-1.0, 0], [0, 1]])) >= 0.85
        return "the images have a fixed left and right" if handed else None

    def against_turns(self) -> str | None:
        """Sources with an up, which the classes' shapes rest on, are unlikely to lose it."""
        if not self._pairs:
            return _TOO_FEW
        after = self._after(lambda images: moved(images, [Turns()]))
        lost = self._before.mean() - after.mean() >= (self._before.mean() - 0.5) / 4
        if lost and max(map(self._noticed, rotations(torch.tensor([math.pi / 2, math.pi])))) >= 0.7:
            return "the images have a fixed top and bottom"
        return self._confused(after, 0.9, 0.7, "turned")

    def against_scale(self) -> str | None:
        """Many classes differ in size among other things. It counts only where it is decisive."""
        after = self._after(lambda images: moved(images, [Scale()]))
        return self._confused(after, 0.97, self._before - 0.015, "zoomed")

    def _images(self) -> Iterator[tuple[str, Tensor]]:
        """One class at a time, to save memory."""
        for name, rows in self._rows.items():
            images = to_float(torch.from_numpy(self._pixels[rows]))
            yield name, F.interpolate(images, self._size, mode="bilinear", antialias=True)

    def _after(self, change: Callable[[Tensor], Tensor]) -> Floats:
        features = {name: self._features(change(images)) for name, images in self._images()}
        return np.array([separation(features[a], features[b]) for a, b in self._pairs])

    def _confused(
        self, after: Floats, least: float, most: float | Floats, changed: str
    ) -> str | None:
        """Names a pair that falls from `least` or more to `most` or less."""
        falls = (self._before - after) * ((self._before >= least) & (after <= most))
        if not falls.any():
            return None
        worst = int(falls.argmax())
        return (
            f"{' and '.join(self._pairs[worst])} are told apart in {self._before[worst]:.0%} of "
            f"the images, and in {after[worst]:.0%} when {changed}"
        )

    def _noticed(self, matrix: Tensor) -> float:
        """How well half of a class, moved by this matrix, is told from the other half."""
        scores = []
        for name, images in self._images():
            turned = warped(half := images[1::2], matrix.repeat(len(half), 1, 1))
            scores.append(separation(self._plain[name][::2], self._features(turned)))
        return fmean(scores)

    def _features(self, images: Tensor) -> Floats:
        """Where edges of four directions lie, and how well they match random patterns."""
        small = F.adaptive_avg_pool2d(images, _SIDE + 1)
        right, down = small.diff(dim=3)[:, :, 1:], small.diff(dim=2)[..., 1:]
        doubled = torch.complex(right, down).square().sum(dim=1, keepdim=True).angle()
        contrast = (right.square() + down.square()).sum(dim=1, keepdim=True).sqrt()
        strong = contrast.flatten(1).quantile(0.98, dim=1).clamp(min=1e-4).view(-1, 1, 1, 1)
        directions = (doubled - torch.arange(4).view(4, 1, 1) * math.pi / 2).cos().relu()
        edges = (contrast / strong - 0.2).clamp(0, 0.8) * directions
        found = [F.adaptive_avg_pool2d(edges, 3).flatten(1).sqrt()]
        for patterns in self._patterns:
            edges = F.avg_pool2d(edges, 2)
            energy = F.avg_pool2d(edges.square().sum(1, keepdim=True), 5, 2, 2, divisor_override=1)
            matches = (F.conv2d(edges, patterns, stride=2, padding=2) - energy.sqrt() / 2).relu()
            found += [matches.mean(dim=(2, 3)).sqrt(), matches.amax(dim=(2, 3))]
        return torch.cat(found, dim=1).numpy()
