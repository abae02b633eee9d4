"""A network with perturbed features, alone or beside a plain twin that keeps it honest."""

from collections.abc import Mapping

from pydantic import Field
from torch.nn import functional as F

from modekit.train.config.settings import Fraction, Options, Weight
from modekit.train.config.space import Space, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup

_TWIN_SPACE = {"lambda_sem": uniform(0.1, 10)}


class TwinOptions(Options):
    lambda_sem: Weight = Field(default=1, description="how closely two networks' logits must agree")


class PerturbationOptions(TwinOptions):
    dual: bool = Field(default=False, description="train a plain network beside it, as CCFP does")
    chance: Fraction = Field(default=0.5, description="p: how often a module perturbs a batch")


class Perturbed(Method):
    """`classifier` is CCFP's g, which takes the modules, and `plain` is its f."""

    options: TwinOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.plain = setup.new_classifier() if getattr(self.options, "dual", True) else None

    @classmethod
    def space_with(cls, options: Mapping[str, object]) -> Space:
        return {**_TWIN_SPACE, **cls.space} if options.get("dual", True) else cls.space

    def loss(self, batch: Batch) -> Losses:
        logits = self.classifier(batch.images)
        risk = F.cross_entropy(logits, batch.labels)
        if self.plain is None:
            return {"loss": risk}
        plain = self.plain(batch.images)
        plain_risk = F.cross_entropy(plain, batch.labels)
        # Each network is drawn to the other's logits, detached: the gradients of this one term.
        gap = F.mse_loss(logits, plain)
        loss = risk + plain_risk + self.options.lambda_sem * gap
        return {"loss": loss, "risk": risk, "plain_risk": plain_risk, "logit_gap": gap}
