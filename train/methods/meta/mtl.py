"""MTL, marginal transfer learning: the head also sees the mean feature of the image's domain."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options
from modekit.train.config.space import choice
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.domains import BALANCED, Groups


class MTLOptions(Options):
    batch_weight: float = Field(
        default=0.99, gt=0, le=1, description="of the batch, in a domain's moving mean feature"
    )


class MTL(Method):
    """The head takes a domain's embedding less the sources' mean one.

    So `classifier` alone answers as it would with that mean as its context.
    """

    paper = "Blanchard et al., Domain Generalization by Marginal Transfer Learning, JMLR 2021"
    Options = MTLOptions
    defaults = BALANCED
    space = {"batch_weight": choice(0.5, 0.9, 0.99, 1.0)}
    needs_domains = True
    options: MTLOptions
    embeddings: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = self.classifier.head.in_features
        self.embedding_head = nn.Linear(width, setup.classes, bias=False)
        self.register_buffer("embeddings", torch.zeros(setup.domains, width))

    def loss(self, batch: Batch) -> Losses:
        features = self.classifier.dropout(self.classifier.features(batch.images))
        groups = Groups.of(batch.domains, self.domains)
        change = (groups.sizes > 0)[:, None] * (groups.means(gathered(features)) - self.embeddings)
        embeddings = self.embeddings + self.options.batch_weight * change
        self.embeddings.copy_(embeddings.detach())
        shifts = self.embedding_head(embeddings - embeddings.mean(0))
        logits = gathered(self.classifier.head(features)) + groups.members @ shifts
        losses = F.cross_entropy(logits, gathered(batch.labels), reduction="none")
        return {"loss": groups.average(groups.means(losses))}
