"""PCL: an image should be nearer to its class's proxy than to the images of other classes."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.hardware.distributed import gathered
from modekit.train.models.insertion import InsertionPoint

_HIDDEN = 512


class PCLOptions(Options):
    contrast_weight: Weight = Field(default=1, description="the weight of the contrastive loss")
    scale: float = Field(default=12, gt=0, description="alpha: the factor on the cosines")


class FeatureEncoder(nn.Sequential):
    """Between the backbone and the head, in the exported network too."""

    def __init__(self, width: int) -> None:
        first, last = nn.Linear(width, _HIDDEN), nn.Linear(_HIDDEN, width)
        for layer in (first, last):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        super().__init__(first, nn.BatchNorm1d(_HIDDEN), nn.ReLU(), nn.Dropout(0.25), last)


def proxy_loss(embeddings: Tensor, proxies: Tensor, labels: Tensor, scale: float) -> Tensor:
    """As in the authors' code, an image of another class counts only with a positive cosine."""
    embeddings = F.normalize(embeddings)
    positive = (embeddings * F.normalize(proxies)[labels]).sum(1, keepdim=True)
    cosines = embeddings @ embeddings.T
    negative = cosines.masked_fill((labels[:, None] == labels) | (cosines < 1e-6), -torch.inf)
    return -(scale * torch.cat([positive, negative], dim=1)).log_softmax(1)[:, 0].mean()


class PCL(Method):
    paper = "Yao et al., PCL: Proxy-based Contrastive Learning for Domain Generalization, CVPR 2022"
    Options = PCLOptions
    space = {"contrast_weight": log_uniform(0.1, 3), "scale": uniform(4, 20)}
    options: PCLOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = self.classifier.head.in_features
        self.classifier.insert(InsertionPoint("", width), FeatureEncoder(width))
        nn.init.zeros_(self.classifier.head.bias).requires_grad_(False)
        self.feature_projection = nn.Linear(width, width)
        self.proxy_projection = nn.Linear(width, width, bias=False)

    def loss(self, batch: Batch) -> Losses:
        features = self.classifier.dropout(self.classifier.features(batch.images))
        risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        embeddings = gathered(self.feature_projection(features))
        proxies = self.proxy_projection(self.classifier.head.weight)
        contrast = proxy_loss(embeddings, proxies, gathered(batch.labels), self.options.scale)
        loss = risk + self.options.contrast_weight * contrast
        return {"loss": loss, "risk": risk, "contrast": contrast}
