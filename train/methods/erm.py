"""Empirical risk minimisation: plain training on the pooled sources."""

from torch.nn import functional as F

from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method


class ERM(Method):
    paper = "Vapnik, Statistical Learning Theory, 1998"

    def loss(self, batch: Batch) -> Losses:
        return {"loss": F.cross_entropy(self.classifier(batch.images), batch.labels)}
