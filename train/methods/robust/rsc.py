"""RSC: mute the features that an answer leans on most, so that the others learn."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Fraction, Options
from modekit.train.config.space import uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method
from modekit.train.hardware.distributed import gathered


class RSCOptions(Options):
    muted_features: Fraction = Field(default=1 / 3, description="the part of an image's features")
    muted_images: Fraction = Field(default=1 / 3, description="the part of the batch")


class RSC(Method):
    paper = "Huang et al., Self-Challenging Improves Cross-Domain Generalization, ECCV 2020"
    Options = RSCOptions
    space = {"muted_features": uniform(0, 0.5), "muted_images": uniform(0, 0.5)}
    options: RSCOptions

    @torch.no_grad()
    def mask(self, features: Tensor, labels: Tensor) -> Tensor:
        """False for the steepest features, in the images whose answer suffers most without them."""
        head = self.classifier.head
        slopes = head.weight[labels]  # the gradient of the right logit, as the head is linear
        gentle = slopes < slopes.quantile(1 - self.options.muted_features, dim=1, keepdim=True)
        whole, muted = (
            head(f).softmax(1).gather(1, labels[:, None]) for f in (features, features * gentle)
        )
        harm = whole - muted
        return gentle | (harm < gathered(harm).quantile(1 - self.options.muted_images))

    def loss(self, batch: Batch) -> Losses:
        features = self.classifier.dropout(self.classifier.features(batch.images))
        logits = self.classifier.head(features * self.mask(features, batch.labels))
        return {"loss": F.cross_entropy(logits, batch.labels)}
