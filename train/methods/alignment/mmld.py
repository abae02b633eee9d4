"""MMLD: find domains by clustering the images' styles, and hide those from a critic."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from scipy.cluster.vq import kmeans, vq
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import choice, log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.adversary import perceptron, scale_gradient
from modekit.train.methods.shared.passes import embed_all
from modekit.train.methods.shared.statistics import moments


class MMLDOptions(Options):
    clusters: int = Field(default=3, ge=2, le=64, description="K: the latent domains")
    critic_weight: Weight = Field(default=1, description="on hiding those from the critic")
    entropy_weight: Weight = Field(default=1, description="the weight of the predictions' entropy")


class MMLD(Method):
    """It uses no domain labels. Both weights rise from 0 over the run."""

    paper = (
        "Matsuura and Harada, Domain Generalization Using a Mixture of Latent Domains, AAAI 2020"
    )
    Options = MMLDOptions
    space = {
        "clusters": choice(2, 3, 4),
        "critic_weight": log_uniform(0.1, 1),
        "entropy_weight": log_uniform(0.1, 1),
    }
    options: MMLDOptions
    latent_domains: Tensor
    cluster_weights: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._points = self.classifier.find_points(["stage1", "stage2"])
        widths = (self.classifier.head.in_features, 1024, 1024, self.options.clusters)
        self.critic = perceptron(*widths, dropout=0.5)
        self.register_buffer("latent_domains", torch.zeros(setup.rows, dtype=torch.long))
        self.register_buffer("cluster_weights", torch.ones(self.options.clusters))

    @torch.no_grad()
    def before_epoch(self, epoch: int, batches: Iterator[Batch]) -> None:
        rows, _, _, styles = embed_all(self.classifier, self._styles, batches)
        points, count = styles.cpu().numpy(), self.options.clusters
        centres, _ = kmeans(points, min(count, len(points)), iter=5, seed=epoch)
        found = vq(points, centres)[0]
        # Each cluster takes the number that most of its images had, which the critic has learned.
        overlap = np.zeros((count, count))
        np.add.at(overlap, (found, self.latent_domains[rows].cpu().numpy()), 1)
        found = linear_sum_assignment(overlap, maximize=True)[1][found]
        self.latent_domains[rows] = torch.from_numpy(found).to(rows)
        sizes = np.bincount(found, minlength=count).clip(min=1)
        self.cluster_weights.copy_(torch.from_numpy(1 / sizes))

    def loss(self, batch: Batch) -> Losses:
        options, ramp = self.options, math.tanh(5 * batch.progress)
        features = self.classifier.dropout(self.classifier.features(batch.images))
        logits = self.classifier.head(features)
        risk = F.cross_entropy(logits, batch.labels)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        guesses = gathered(self.critic(scale_gradient(features, -ramp * options.critic_weight)))
        domains = gathered(self.latent_domains[batch.rows])
        critic_loss = F.cross_entropy(guesses, domains, self.cluster_weights)
        loss = risk + critic_loss + ramp * options.entropy_weight * entropy
        return {"loss": loss, "risk": risk, "critic_loss": critic_loss, "entropy": entropy}

    def _styles(self, images: Tensor) -> Tensor:
        maps = self.classifier.maps(images, self._points)
        return torch.cat([part.flatten(1) for each in maps for part in moments(each, 1e-5)], dim=1)
