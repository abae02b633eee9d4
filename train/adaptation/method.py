"""MODE on the sources and on a site together, with answers in place of the site's labels."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.train.adaptation.request import AdaptOptions
from modekit.train.data.examples import TEACHER, Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.methods.mode.mode_x import ModeX
from modekit.train.methods.mode.objective import shares
from modekit.train.models.folding import folded_for_eval
from modekit.train.styles.search import Found


class Adaptation(ModeX):
    """A batch is half from the sources (domain 0) and half from the site, or all from the site.

    Each image of the site is judged alone, so nothing is assumed of its mix of classes.
    """

    def __init__(
        self, setup: Setup, options: AdaptOptions, teacher_weight: float, with_sources: bool
    ) -> None:
        super().__init__(setup)
        self._adapt, self._teacher_weight, self._with_sources = (
            options,
            teacher_weight,
            with_sources,
        )

    def loss(self, batch: Batch) -> Losses:
        batch = self.at_another_site(batch)
        rows = batch.domains.argsort(stable=True).chunk(2 if self._with_sources else 1)
        *sources, site = parts = [_part(batch, own) for own in rows]
        targets = self._targets(site)
        explored, clean = shares(len(site.images), self.options.share)
        lenders = site if self._adapt.site_styles else parts[0]
        found = [self._explore(part, part.labels, lenders, explored) for part in sources]
        found.append(self._explore(site, targets, parts[0], explored))

        views = [
            view
            for f, p in zip(found, parts, strict=True)
            for view in (f.images, p.images[-clean:])
        ]
        logits = self.classifier(torch.cat(views)).split([len(view) for view in views])
        beta = self.options.beta
        site_loss = beta * F.cross_entropy(logits[-2], targets[:explored])
        site_loss = site_loss + (1 - beta) * F.cross_entropy(logits[-1], targets[-clean:])
        losses = {}
        if sources:
            losses = self.objective(sources[0], found[0], *logits[:2])
        loss = losses.get("loss", 0) + self._adapt.site_weight * site_loss
        return losses | {"loss": loss, "site_loss": site_loss, "confident": targets.sum(1).mean()}

    @torch.no_grad()
    def _targets(self, site: Batch) -> Tensor:
        """A distribution over the classes for each image, or a part of one where it is unsure."""
        targets = site.cached[TEACHER] * self._teacher_weight
        if self._teacher_weight < 1:
            with folded_for_eval(self.classifier):
                confidence, own = self.classifier(site.images).softmax(dim=1).max(dim=1)
            sure = (confidence >= self._adapt.threshold).float() * (1 - self._teacher_weight)
            targets.scatter_add_(1, own[:, None], sure[:, None])
        given = torch.zeros_like(targets).scatter_(1, site.labels.clamp(min=0)[:, None], 1)
        return given.where(site.labelled[:, None], targets)

    def _explore(self, part: Batch, targets: Tensor, lenders: Batch, count: int) -> Found:
        palette = self.explorer.palette(part.images, part.domains, count, lenders.images)
        return self.explorer.search(self.classifier, palette, targets[:count])


def _part(batch: Batch, rows: Tensor) -> Batch:
    columns = {name: getattr(batch, name)[rows] for name in ("images", "labels", "domains", "rows")}
    return replace(batch, **columns, cached={TEACHER: batch.cached[TEACHER][rows]})
