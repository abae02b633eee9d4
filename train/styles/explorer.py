"""MODE's inner maximisation: choose providers for each image, then search their mixes."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Fraction, Options
from modekit.train.models.classifier import Classifier
from modekit.train.models.folding import folded_for_eval
from modekit.train.styles import search
from modekit.train.styles.mechanism import StyleMechanism
from modekit.train.styles.search import Found, Palette, Watch


class SearchOptions(Options):
    """The options of an `Explorer`. A method that searches derives its own from these."""

    gamma: Fraction = Field(default=1, description="how much of an image's style may be replaced")
    providers: int = Field(
        default=4, ge=1, le=256, description="M: the images that lend their style"
    )
    providers_from: Literal["batch", "fixed", "domains"] = Field(
        default="batch", description="the batch, a set fixed for the run, or one from each domain"
    )
    domain_labels: bool = Field(
        default=True, description="false ignores which domain an image is from"
    )
    search: Literal["fast", "exact", "random"] = Field(
        default="fast", description="the hardest provider, the paper's ascent, or no search"
    )
    search_steps: int = Field(default=10, ge=0, description="K: steps of the exact search")
    step_size: float = Field(default=0.05, gt=0, le=1, description="mu: the length of such a step")


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


class Explorer(nn.Module):
    """Finds hard styles for a classifier, and leaves the classifier as it was.

    A run keeps the one that its method has under the name `explorer`.

    Args:
        mechanism: What splits an image into style and content.
        options: Where the providers come from, and how their mixes are searched.
        size: The images' height and width.
        domains: The number of sources.
    """

    fixed: Tensor

    def __init__(
        self, mechanism: StyleMechanism, options: SearchOptions, size: tuple[int, int], domains: int
    ) -> None:
        super().__init__()
        self.mechanism, self.options = mechanism, options
        self.providers = domains if options.providers_from == "domains" else options.providers
        count = self.providers if options.providers_from == "fixed" else 0
        self.register_buffer("fixed", torch.zeros(count, 3, *size))

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        self.mechanism.prepare(sample)
        if len(self.fixed):
            self.fixed.copy_(sample(len(self.fixed)))

    def pool(self, images: Tensor) -> Tensor:
        """The images that a palette's slots point into."""
        return torch.cat([images, self.fixed]) if len(self.fixed) else images

    @torch.no_grad()
    def palette(self, images: Tensor, domains: Tensor, count: int | None = None) -> Palette:
        """The palette of the first `count` images. Providers come from all of them."""
        own = torch.arange(count or len(images), device=images.device)[:, None]
        styles, content = self.mechanism.split(self.pool(images))
        slots = torch.cat([own, self._providers(own, domains)], dim=1)
        return Palette(self.mechanism, styles, slots, content[: len(own)], self.options.gamma)

    @torch.no_grad()
    def search(
        self,
        classifier: Classifier,
        palette: Palette,
        labels: Tensor,
        watch: Watch | None = None,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] = _cross_entropy,
    ) -> Found:
        """Find the mix of the palette's styles that raises each image's loss most.

        Args:
            classifier: The network to trouble. It runs in evaluation mode.
            palette: What `palette` gave for these images.
            labels: Whatever `loss` compares the logits with: classes, or a teacher's answers.
            watch: Is shown the images and the alpha of each step.
            loss: From logits and `labels` to a loss for each image. By default the cross-entropy.

        Returns:
            The hardest `images`, and their `alpha`.
        """
        options = self.options
        if options.search != "exact" and palette.slots.shape[1] == 2:
            return search.random_corner(palette)

        def losses(images: Tensor) -> Tensor:
            return loss(classifier(images), labels)

        with folded_for_eval(classifier):
            if options.search == "exact":
                steps, step_size = options.search_steps, options.step_size
                return search.ascend(palette, losses, steps, step_size, watch)
            return search.hardest_corner(palette, losses, watch)

    def _providers(self, own: Tensor, domains: Tensor) -> Tensor:
        """Rows of the pool for each image: M, or one of those where there is no search."""
        providers = self._choose_providers(own, domains)
        if self.options.search == "random":
            return providers.gather(1, torch.randint_like(own, self.providers))
        return providers

    def _choose_providers(self, own: Tensor, domains: Tensor) -> Tensor:
        size, shape = len(domains), (len(own), self.providers)
        each = torch.arange(self.providers, device=own.device)
        if len(self.fixed):
            return (size + each).expand(shape)
        if self.options.providers_from == "domains" and self.options.domain_labels:
            # Any image stands in for a domain that the batch lacks.
            lots = torch.rand(*shape, size, device=own.device) + (domains == each[:, None])
            return lots.argmax(dim=2)
        if self.options.search == "exact" or self.providers >= size:
            return torch.randint(size, shape, device=own.device)
        # A corner that is tried twice, or the image's own, is a forward pass wasted.
        lots = torch.rand(len(own), size, device=own.device).scatter_(1, own, -1)
        return lots.topk(self.providers).indices
