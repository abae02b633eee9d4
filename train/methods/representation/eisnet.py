"""EISNet: JiGen, and a triplet loss against a queue of a slowly moving encoder's embeddings."""

from copy import deepcopy

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Count, Fraction, Weight
from modekit.train.config.space import uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import Updater
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.representation.jigen import JiGen, JiGenOptions
from modekit.train.methods.shared.averaging import update_average

_WIDTH = 128
_EMPTY = -1


class EISNetOptions(JiGenOptions):
    triplet_weight: Weight = Field(default=0.5, description="the weight of the triplet loss")
    margin: Weight = Field(default=2, description="between squared distances of unit vectors")
    negatives: Count = Field(default=256, description="K: the most that a pair of images counts")
    queue_size: Count = Field(default=1024, description="the embeddings that are remembered")
    encoder_momentum: Fraction = Field(default=0.999, description="of the slow encoder")


class EISNet(JiGen):
    paper = "Wang et al., Learning from Extrinsic and Intrinsic Supervisions, ECCV 2020"
    Options = EISNetOptions
    space = {**JiGen.space, "triplet_weight": uniform(0.1, 1)}
    options: EISNetOptions
    queue: Tensor
    queue_labels: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.embedding = nn.Linear(self.classifier.head.in_features, _WIDTH)
        self.slow_network = deepcopy(self.classifier).requires_grad_(False)
        self.slow_embedding = deepcopy(self.embedding).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(self.options.queue_size, _WIDTH))
        self.register_buffer("queue_labels", torch.full((self.options.queue_size,), _EMPTY))

    def loss(self, batch: Batch) -> Losses:
        features, losses = self.solve(batch)
        keys = self.slow_embedding(self.slow_network.eval().features(batch.images))
        keys, labels = gathered(F.normalize(keys)), gathered(batch.labels)
        for queue, new in [(self.queue, keys), (self.queue_labels, labels)]:
            queue.copy_(torch.cat([queue, new])[-len(queue) :])
        anchors = gathered(F.normalize(self.embedding(features)))
        triplet_loss = self.triplet_loss(anchors, keys, labels)
        loss = losses["loss"] + self.options.triplet_weight * triplet_loss
        return losses | {"loss": loss, "triplet_loss": triplet_loss}

    def triplet_loss(self, anchors: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
        """Over the semi-hard negatives: further than the positive, but within the margin of it."""
        margin, pairs = self.options.margin, (labels[:, None] == labels).triu(1)
        others = (labels[:, None] != self.queue_labels) & (self.queue_labels != _EMPTY)
        # Between unit vectors the squared distance is 2 less twice the inner product.
        losses = margin + 2 * ((anchors @ self.queue.T)[:, None] - (anchors @ keys.T)[..., None])
        semi_hard = pairs[..., None] & others[:, None] & (losses > 0) & (losses < margin)
        counts = semi_hard.sum(2)
        weights = counts.clamp(max=self.options.negatives)
        means = (losses * semi_hard).sum(2) / counts.clamp(min=1)
        return (weights * means).sum() / weights.sum().clamp(min=1)

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses = super().step(batch, update)
        update_average(self.slow_network, self.classifier, self.options.encoder_momentum)
        update_average(self.slow_embedding, self.embedding, self.options.encoder_momentum)
        return losses
