"""MODE's search over families of styles, and what it remembers of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.core.errors import InputError
from modekit.train.models.classifier import Classifier
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.families.family import StyleFamily
from modekit.train.styles.fourier import FourierStyle
from modekit.train.styles.mechanism import StyleMechanism, mix
from modekit.train.styles.search import Found, Palette, Watch


class _Pixels(StyleMechanism):
    """The whole image as its style, so that a mix of styles is a blend of images."""

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return images.flatten(1), images

    def render(self, style: Tensor, content: Tensor) -> Tensor:
        return style.unflatten(1, content.shape[1:])


@dataclass(frozen=True)
class FamilyPalette(Palette):
    """Each slot but the first holds the image restyled.

    `families` `[n, M, families]` is the part that each family has in each of those slots.
    """

    families: Tensor
    measure: StyleMechanism

    def style(self, alpha: Tensor) -> Tensor:
        return self.measure.split(self.mixer()(alpha))[0]


@dataclass(frozen=True)
class FoundInFamilies(Found):
    """`families` `[n, families]` is the part that each family has in each image."""

    families: Tensor


class FamilyExplorer(Explorer):
    """Offers each image to the search in the styles of randomly drawn families.

    Its `mechanism` only measures styles, by their amplitude spectra, as MODE-F's does.

    Attributes:
        chain: How many families restyle an image, one after another.
        strengths: How strongly each family acts, from 0 to 1.
        weights: In what proportion the families are drawn.
    """

    strengths: Tensor
    weights: Tensor

    def __init__(
        self,
        families: Mapping[str, StyleFamily],
        options: SearchOptions,
        size: tuple[int, int],
        domains: int,
        chain: int,
    ) -> None:
        super().__init__(FourierStyle(size), options, size, domains)
        self.names, self.families = tuple(families), nn.ModuleList(families.values())
        self.chain = chain
        self.register_buffer("strengths", torch.ones(len(families)))
        self.register_buffer("weights", torch.ones(len(families)))

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        super().prepare(sample)
        for family in self.families:
            assert isinstance(family, StyleFamily)
            family.prepare(sample)

    @torch.no_grad()
    def palette(
        self,
        images: Tensor,
        domains: Tensor,
        count: int | None = None,
        lenders: Tensor | None = None,
    ) -> FamilyPalette:
        """`lenders`, as many as the images, are the providers in their place."""
        own = torch.arange(count or len(images), device=images.device)[:, None]
        pool = self.pool(images if lenders is None else lenders)
        providers = pool[self._providers(own, domains).T.flatten()]
        count, slots = len(own), len(providers) // len(own)
        restyled, parts = images[:count].repeat(slots, 1, 1, 1), []
        for _ in range(self.chain):
            # The family whose exponential clock rings first is drawn in proportion to the weights.
            clocks = self.weights.new_empty(len(restyled), len(self.names)).exponential_()
            families = (clocks / self.weights).argmin(dim=1)
            restyled = self._restyle_each(restyled, providers, families)
            parts.append(F.one_hot(families, len(self.names)).float())
        return FamilyPalette(
            _Pixels(),
            styles=torch.cat([images[:count], restyled]).flatten(1),
            slots=own + count * torch.arange(slots + 1, device=own.device),
            content=images[:count],
            gamma=self.options.gamma,
            families=torch.stack(parts).mean(0).view(slots, count, -1).transpose(0, 1),
            measure=self.mechanism,
        )

    @torch.no_grad()
    def restyle(
        self, family: int, images: Tensor, providers: Tensor, strength: float | None = None
    ) -> Tensor:
        """The images in styles of one family, by default at the strength that it has reached."""
        levels = images.new_ones(len(images), 1, 1, 1)
        levels *= self.strengths[family] if strength is None else strength
        restyled = self.families[family](images, levels, providers)
        if getattr(restyled, "shape", None) != images.shape:
            raise InputError(
                f"The family {self.names[family]} must return a tensor of its images' shape, "
                f"{list(images.shape)}."
            )
        return restyled.clamp(0, 1).to(images.dtype)

    def search(
        self,
        classifier: Classifier,
        palette: Palette,
        labels: Tensor,
        watch: Watch | None = None,
        **options: Any,
    ) -> FoundInFamilies:
        assert isinstance(palette, FamilyPalette)
        found = super().search(classifier, palette, labels, watch, **options)
        return FoundInFamilies(found.images, found.alpha, mix(found.alpha[:, 1:], palette.families))

    def _restyle_each(self, images: Tensor, providers: Tensor, families: Tensor) -> Tensor:
        restyled = torch.empty_like(images)
        for family in range(len(self.names)):
            rows = families == family
            if not images.is_cpu:  # selecting rows would make the host wait for a GPU
                whole = self.restyle(family, images, providers)
                restyled = whole.where(rows[:, None, None, None], restyled)
            elif rows.any():
                restyled[rows] = self.restyle(family, images[rows], providers[rows])
        return restyled
