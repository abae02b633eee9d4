"""MatchDG: find each image's likeness in the other domains, and give them the same logits."""

from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.methods.shared.passes import embed_all
from modekit.train.methods.shared.phases import PhaseOptions, with_zeros

_CHUNK = 1024


class MatchDGOptions(PhaseOptions):
    match_weight: Weight = Field(default=0.1, description="lambda: on the gaps between matches")
    temperature: float = Field(default=0.05, gt=0, description="tau: of the contrastive loss")


def contrastive_loss(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Each of the matches `[n, domains, d]` against all images of the other classes."""
    domains = embeddings.shape[1]
    unit = F.normalize(embeddings, dim=2)
    positive = unit @ unit.mT / temperature
    other_class = (labels[:, None] != labels).repeat_interleave(domains, dim=1)[:, None]
    negative = (unit @ unit.flatten(0, 1).T / temperature).masked_fill(~other_class, -1e4)
    losses = F.softplus(negative.logsumexp(dim=2, keepdim=True) - positive)
    return (losses.triu(1) + losses.tril(-1)).sum() / (len(labels) * domains * (domains - 1))


def nearest_matches(embeddings: Tensor, labels: Tensor, domains: Tensor, count: int) -> Tensor:
    """`[n, count]`: the nearest image of its class in each domain, or else the image itself."""
    matches = torch.arange(len(labels), device=labels.device)[:, None].repeat(1, count)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        for domain in domains[members].unique():
            candidates = members[domains[members] == domain]
            for some in members.split(_CHUNK):
                nearest = (embeddings[some] @ embeddings[candidates].T).argmax(dim=1)
                matches[some, domain] = candidates[nearest]
    return matches


def _random_vectors(images: Tensor) -> Tensor:
    return images.new_empty(len(images), 8).normal_()


class MatchDG(Method):
    """In the first phase a second network, the `matcher`, learns which images belong together."""

    paper = "Mahajan, Tople and Sharma, Domain Generalization using Causal Matching, ICML 2021"
    Options = MatchDGOptions
    space = {"match_weight": log_uniform(0.01, 1)}
    needs_domains = True
    options: MatchDGOptions
    matches: Tensor
    outdated: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.matcher = setup.new_classifier()
        self.register_buffer("matches", torch.arange(setup.rows)[:, None].repeat(1, setup.domains))
        self.register_buffer("outdated", torch.tensor(True))

    @torch.no_grad()
    def before_epoch(self, epoch: int, batches: Iterator[Batch]) -> None:
        """The first matches are random ones of the same class."""
        if not self.outdated:
            return
        embed = self.matcher.features if epoch else _random_vectors
        rows, labels, domains, vectors = embed_all(self.matcher, embed, batches)
        embeddings = F.normalize(vectors)
        self.matches[rows] = rows[nearest_matches(embeddings, labels, domains, self.domains)]
        self.outdated.fill_(False)

    def loss(self, batch: Batch) -> Losses:
        options, anchors = self.options, max(2, len(batch.rows) // self.domains)
        matched = batch.draw(self.matches[batch.rows[:anchors]].flatten())
        risk = F.cross_entropy(self.classifier(batch.images), batch.labels)
        ramp = (batch.progress - options.first_phase) / (1 - options.first_phase)
        if ramp < 0:
            self.outdated.fill_(True)
            embeddings = self.matcher.features(matched.images).unflatten(0, (anchors, -1))
            contrast = contrastive_loss(embeddings, batch.labels[:anchors], options.temperature)
            return with_zeros({"loss": risk + contrast, "risk": risk, "contrast": contrast}, "gap")

        logits = self.classifier(matched.images)
        by_domain = logits.unflatten(0, (anchors, -1))
        gap = 2 * by_domain.var(dim=1).sum(dim=1).mean()  # the mean squared distance of a pair
        loss = risk + F.cross_entropy(logits, matched.labels) + ramp * options.match_weight * gap
        return with_zeros({"loss": loss, "risk": risk, "gap": gap}, "contrast")
