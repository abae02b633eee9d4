"""DSON: each source has its own normalisation, a learned blend of batch and instance statistics."""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options
from modekit.train.config.space import uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.methods.shared.domains import BALANCED, Groups
from modekit.train.models.insertion import InsertionPoint, before_batch_norms

_MOMENTUM, _EPSILON = 0.1, 1e-5
_WITHOUT_BATCH_NORMS = ("stage1", "stage2", "stage3")


class DSONOptions(Options):
    instance_share: float = Field(
        default=0.5, gt=0, lt=1, description="the instance statistics' first weight in a blend"
    )


@dataclass
class Branches:
    """In a step, `groups` sends each image to its source's branch. Otherwise it takes them all."""

    count: int
    groups: Groups | None = None

    def spread(self, images: Tensor) -> Tensor:
        return images if self.groups else images.repeat(self.count, 1, 1, 1)

    def join(self, features: Tensor) -> Tensor:
        return features if self.groups else features.unflatten(0, (self.count, -1)).mean(0)

    def own(self, values: Tensor, images: int) -> Tensor:
        """From a row for each branch to one for each image that passes."""
        if self.groups:
            return values[self.groups.members.argmax(1)]
        return values[:, None].expand(-1, images // self.count, -1).flatten(0, 1)


class DomainNorm(nn.Module):
    """With `frozen`, the batch statistics stay the stored ones."""

    means: Tensor
    variances: Tensor

    def __init__(self, branches: Branches, channels: int, share: float, frozen: bool) -> None:
        super().__init__()
        self.branches, self.frozen, shape = branches, frozen, (branches.count, channels)
        self.scales, self.shifts = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.blends = nn.Parameter(torch.full((branches.count, 2), share).logit())
        self.register_buffer("means", torch.zeros(shape))
        self.register_buffer("variances", torch.ones(shape))

    @torch.no_grad()
    def take_over(self, norm: nn.Module) -> None:
        """A batch norm's statistics move here. It is left to scale and shift for all branches."""
        for own, name, neutral in [(self.means, "mean", 0), (self.variances, "var", 1)]:
            own.copy_(norm.get_buffer(f"running_{name}"))
            norm.get_buffer(f"running_{name}").fill_(neutral)

    def forward(self, maps: Tensor) -> Tensor:
        mean = maps.float().mean((2, 3))
        variance = (maps - mean[..., None, None]).square().mean((2, 3))
        by_branch = *self._batch_statistics(mean, variance), self.scales, self.shifts, self.blends
        batch_mean, batch_variance, scale, shift, blends = (
            self.branches.own(values, maps.shape[0]) for values in by_branch
        )
        mean_share, variance_share = blends.sigmoid().chunk(2, dim=1)
        scale = scale * (batch_variance.lerp(variance, variance_share) + _EPSILON).rsqrt()
        shift = shift - scale * batch_mean.lerp(mean, mean_share)
        return (maps * scale[..., None, None] + shift[..., None, None]).to(maps.dtype)

    def _batch_statistics(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Each source's, from those of its images."""
        groups = self.branches.groups
        if groups is None or self.frozen:
            return self.means, self.variances
        means = groups.means(mean).float()
        spread = (mean - self.branches.own(means, len(mean))).square()
        variances = groups.means(variance + spread).float()
        step = _MOMENTUM * groups.sizes.clamp(max=1)[:, None]
        self.means.lerp_(means.detach(), step)
        self.variances.lerp_(variances.detach(), step)
        return means, variances


class DSON(Method):
    """A prediction is the mean of the branches' logits, so it costs a pass for each source."""

    paper = "Seo et al., DSON, ECCV 2020; our reading, with no reference check"
    Options = DSONOptions
    defaults = BALANCED
    space = {"instance_share": uniform(0.1, 0.9)}
    needs_domains = True
    options: DSONOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        classifier, backbone = self.classifier, self.classifier.backbone
        self._branches, frozen = Branches(setup.domains), setup.settings.model.freeze_batch_norm
        norms = list(before_batch_norms(backbone))
        for point in norms or classifier.find_points(_WITHOUT_BATCH_NORMS):
            norm = DomainNorm(self._branches, point.channels, self.options.instance_share, frozen)
            classifier.insert(point, norm)
            if norms:
                norm.take_over(backbone.get_submodule(point.path))
                classifier.freeze([backbone.get_submodule(point.path)])
        InsertionPoint("", 3, before=True).attach(backbone, self._branches.spread)
        InsertionPoint("", classifier.head.in_features).attach(backbone, self._branches.join)

    def loss(self, batch: Batch) -> Losses:
        self._branches.groups = Groups(F.one_hot(batch.domains, self.domains).float())
        logits, self._branches.groups = self.classifier(batch.images), None
        return {"loss": F.cross_entropy(logits, batch.labels)}
