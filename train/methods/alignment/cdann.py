"""CDANN: DANN's critic also knows the class, and every class counts alike."""

from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.data.examples import Batch
from modekit.train.engine.method import Setup
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.alignment.dann import DANN


class CDANN(DANN):
    paper = "Li et al., Conditional Invariant Adversarial Networks, ECCV 2018"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.class_embeddings = nn.Embedding(setup.classes, self.classifier.head.in_features)

    def critic_losses(self, features: Tensor, batch: Batch) -> Tensor:
        return super().critic_losses(features + self.class_embeddings(batch.labels), batch)

    def critic_risk(self, losses: Tensor, batch: Batch) -> Tensor:
        labels, classes = gathered(batch.labels), self.class_embeddings.num_embeddings
        counts = F.one_hot(labels, classes).sum(0)
        return (losses / counts[batch.labels]).mean() * len(labels) / classes
