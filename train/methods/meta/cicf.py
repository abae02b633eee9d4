"""CICF: take each loss after a trial step along the gradient of the whole data set."""

from collections.abc import Iterator

import torch
from pydantic import Field
from scipy.cluster.vq import kmeans, vq
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Count, Options
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.methods.shared.passes import embed_all


class CICFOptions(Options):
    inner_lr: float = Field(default=5e-4, gt=0, description="alpha: the rate of the trial step")
    clusters: Count = Field(default=3, description="K: within each class")
    samples: Count = Field(default=64, description="M: the images that estimate the gradient")
    second_order: bool = Field(default=False, description="differentiate through the trial step")


class CICF(Method):
    """That gradient is estimated on a sample which holds each cluster in its proportion.

    `ordered` starts with the `count` training images' rows, cluster after cluster.
    """

    paper = "Li et al., CICF, 2021; our reading, with no reference check"
    Options = CICFOptions
    space = {"inner_lr": log_uniform(1e-4, 2e-3)}
    options: CICFOptions
    ordered: Tensor
    count: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("ordered", torch.arange(setup.rows))
        self.register_buffer("count", torch.tensor(setup.rows))

    @torch.no_grad()
    def before_epoch(self, epoch: int, batches: Iterator[Batch]) -> None:
        embedded = embed_all(self.classifier, self.classifier.features, batches)
        rows, labels, _, features = (each.cpu() for each in embedded)
        clusters = labels * self.options.clusters
        for label in labels.unique():
            points = features[labels == label].numpy()
            centres, _ = kmeans(points, min(self.options.clusters, len(points)), iter=3, seed=epoch)
            clusters[labels == label] += torch.from_numpy(vq(points, centres)[0])
        shuffled = torch.randperm(len(rows))
        self.ordered[: len(rows)] = rows[shuffled[clusters[shuffled].argsort(stable=True)]]
        self.count.fill_(len(rows))

    def stratified_rows(self) -> Tensor:
        """Evenly spaced rows, from a random start."""
        samples, device = self.options.samples, self.count.device
        start = (torch.rand((), device=device) * self.count).long()
        return self.ordered[(start + torch.arange(samples, device=device) * self.count) // samples]

    def loss(self, batch: Batch) -> Losses:
        sample, options = batch.draw(self.stratified_rows()), self.options
        overall = F.cross_entropy(self.classifier(sample.images), sample.labels)
        stepped = self.trial_step(overall, options.inner_lr, second_order=options.second_order)
        return {"loss": F.cross_entropy(stepped(batch.images), batch.labels), "risk": overall}
