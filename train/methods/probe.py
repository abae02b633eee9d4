"""A linear head on a frozen backbone. `train/probe/` fits it, in place of the training loop."""

from pydantic import Field
from torch.nn import functional as F

from modekit.train.config.settings import Count, Options
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method


class ProbeOptions(Options):
    names: bool = Field(default=True, description="with CLIP, try a start from the class names")
    descriptions: str | None = Field(
        default=None, description="a TOML file that gives classes a text in place of their names"
    )
    strength: float | None = Field(
        default=None, gt=0, description="of the L2 penalty; none chooses it on held-out sources"
    )
    most_images: Count | None = Field(
        default=None, description="encode and use no more than these of each source"
    )


class Probe(Method):
    paper = "Radford et al., Learning Transferable Visual Models From Natural Language, ICML 2021"
    Options = ProbeOptions
    defaults = {"backbone": "clip"}

    def loss(self, batch: Batch) -> Losses:
        features = self.classifier.features(batch.images).detach()
        return {"loss": F.cross_entropy(self.classifier.logits(features), batch.labels)}
