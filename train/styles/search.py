"""The search for each image's hardest mix of styles."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.train.styles.mechanism import Mixer, StyleMechanism, mix

Loss = Callable[[Tensor], Tensor]
Watch = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True)
class Palette:
    """The styles open to each image. Slot 0 is its own, and the others are its providers'.

    `styles` is a pool, and `slots` `[n, M + 1]` points into it.
    """

    mechanism: StyleMechanism
    styles: Tensor
    slots: Tensor
    content: Tensor
    gamma: float

    def slot(self, slot: int) -> Tensor:
        """The style at one corner of the simplex: gamma of the slot's, the rest its own."""
        given = self.styles[self.slots[:, slot]]
        return given if self.gamma == 1 else self.styles[self.slots[:, 0]].lerp(given, self.gamma)

    def corner(self, slot: int) -> Tensor:
        return self.mechanism.render(self.slot(slot), self.content)

    def style(self, alpha: Tensor) -> Tensor:
        return mix(alpha, self._all_slots())

    def mixer(self) -> Mixer:
        return self.mechanism.mixer(self._all_slots(), self.content)

    def one_hot(self, slot: Tensor) -> Tensor:
        return F.one_hot(slot, self.slots.shape[1]).to(self.styles.dtype)

    def _all_slots(self) -> Tensor:
        return torch.stack([self.slot(slot) for slot in range(self.slots.shape[1])], dim=1)


@dataclass(frozen=True)
class Found:
    images: Tensor
    alpha: Tensor


def ascend(
    palette: Palette, loss: Loss, steps: int, step_size: float, watch: Watch | None = None
) -> Found:
    """Eq. 22: signed gradient ascent from the uniform mix, through the normalisation."""
    render = palette.mixer()
    weights = torch.full_like(palette.slots, 1 / palette.slots.shape[1], dtype=palette.styles.dtype)
    for _ in range(steps):
        with torch.enable_grad():
            alpha = _normalise(weights.requires_grad_())
            images = render(alpha)
            (gradient,) = torch.autograd.grad(loss(images).sum(), weights)
        if watch:
            watch(images.detach(), alpha.detach())
        moved = (weights.detach() + step_size * gradient.sign()).clamp(0, 1)
        # A long step can empty every slot, which leaves no mix at all.
        weights = torch.where(moved.sum(1, keepdim=True) > 0, moved, weights.detach())
    return Found(render(_normalise(weights)), _normalise(weights))


def hardest_corner(palette: Palette, loss: Loss, watch: Watch | None = None) -> Found:
    """The provider whose whole style gives the highest loss. Forward passes alone."""
    best = torch.ones_like(palette.slots[:, 0])
    hardest = palette.corner(1)
    if watch:
        watch(hardest, palette.one_hot(best))
    highest = loss(hardest)
    for slot in range(2, palette.slots.shape[1]):
        images = palette.corner(slot)
        if watch:
            watch(images, palette.one_hot(torch.full_like(best, slot)))
        losses = loss(images)
        harder = losses > highest
        highest, best = highest.maximum(losses), best.masked_fill(harder, slot)
        hardest = torch.where(harder[:, None, None, None], images, hardest)
    return Found(hardest, palette.one_hot(best))


def random_corner(palette: Palette) -> Found:
    """One provider's whole style, with no search: the baseline to beat."""
    if palette.slots.shape[1] != 2:
        raise ValueError("a palette for random mixing has one provider")
    return Found(palette.corner(1), palette.one_hot(torch.ones_like(palette.slots[:, 0])))


def _normalise(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True)
