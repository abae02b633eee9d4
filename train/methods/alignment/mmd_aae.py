"""MMD-AAE: an autoencoder's codes are aligned across domains, and with a Laplace prior."""

from itertools import chain

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.adversary import perceptron
from modekit.train.methods.shared.discrepancy import squared_mmd
from modekit.train.methods.shared.domains import BALANCED, Groups
from modekit.train.models.insertion import InsertionPoint

_GAMMAS = [1 / (2 * bandwidth**2) for bandwidth in (1, 5, 10)]


class MMDAAEOptions(Options):
    decoder_weight: Weight = Field(default=1, description="on reconstructing the features")
    mmd_weight: Weight = Field(default=0.1, description="on the discrepancy of the domains' codes")
    prior_weight: Weight = Field(default=0.01, description="on codes that pass for the prior's")


class CodeLayer(nn.Sequential):
    """The encoder, and the hidden layer of the classifier on its codes."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, width), nn.Linear(width, width), nn.ReLU())


class MMDAAE(Method):
    paper = "Li et al., MMD-AAE, CVPR 2018; our reading, with no reference check"
    Options = MMDAAEOptions
    defaults = BALANCED
    space = {f"{part}_weight": log_uniform(0.01, 1) for part in ("decoder", "mmd", "prior")}
    needs_domains = True
    options: MMDAAEOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = self.classifier.head.in_features
        self.classifier.insert(InsertionPoint("", width), CodeLayer(width))
        self.decoder = nn.Linear(width, width)
        self.critic = perceptron(width, width, 1, dropout=0)

    def optimizers(self) -> dict[str, Trained]:
        autoencoder = chain(self.classifier.parameters(), self.decoder.parameters())
        return {MAIN: Trained(autoencoder), "critic": Trained(self.critic.parameters())}

    def loss(self, batch: Batch) -> Losses:
        return self._objective(batch)[0]

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses, codes = self._objective(batch)
        update(losses["loss"])
        # The difference of two exponential draws is Laplace's, here with a variance of 1.
        prior = codes.new_empty(2, *codes.shape).exponential_(2**0.5).diff(dim=0)[0]
        critic_loss = self._critic_error(prior, 1) + self._critic_error(codes.detach(), 0)
        update(critic_loss, "critic")
        return losses | {"critic_loss": critic_loss}

    def _objective(self, batch: Batch) -> tuple[Losses, Tensor]:
        seen: list[Tensor] = []
        encoder = self.classifier.inserted.get_submodule("0.0")
        with encoder.register_forward_hook(lambda _, inputs, codes: seen.extend([*inputs, codes])):
            risk = F.cross_entropy(self.classifier(batch.images), batch.labels)
        features, codes = (each.float() for each in seen)
        error = F.mse_loss(self.decoder(codes), features.detach())
        mmd = squared_mmd(gathered(codes), Groups.of(batch.domains, self.domains), _GAMMAS)
        options = self.options
        loss = (
            risk
            + options.decoder_weight * error
            + options.mmd_weight * mmd
            + options.prior_weight * self._critic_error(codes, 1)
        )
        return {"loss": loss, "risk": risk, "decoder_error": error, "mmd": mmd}, codes

    def _critic_error(self, codes: Tensor, wanted: float) -> Tensor:
        """The least-squares GAN's loss, where 1 stands for the prior."""
        return torch.mean((self.critic(codes) - wanted) ** 2)
