"""DDAIG: a generator learns changes that keep an image's label and hide its domain."""

from itertools import chain

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Count, Fraction, Options, Weight
from modekit.train.config.space import uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.engine.update import MAIN, Trained, Updater

_BLOCKS = 3


class DDAIGOptions(Options):
    strength: Weight = Field(default=0.3, description="lambda: the most that a pixel changes")
    share: Fraction = Field(
        default=0.5, description="alpha: the changed images' weight in the loss"
    )
    warmup_epochs: int = Field(default=0, ge=0, description="before the classifier sees them")
    width: Count = Field(default=32, description="the generator's channels")


class Generator(nn.Module):
    """The paper's DoTNet: residual blocks, the image's mean features as context, and a tanh."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def layer(inputs: int, kernel: int) -> nn.Sequential:
            convolution = nn.Conv2d(
                inputs, width, kernel, 1, "same", bias=False, padding_mode="reflect"
            )
            return nn.Sequential(convolution, nn.GroupNorm(width, width, affine=False))

        self.first = layer(3, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(width, 3), nn.ReLU(True), layer(width, 3)) for _ in range(_BLOCKS)
        )
        self.fuse, self.last = layer(2 * width, 1), nn.Conv2d(width, 3, 1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.02 if parameter.ndim > 1 else 0)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.first(images).relu()
        for block in self.blocks:
            maps = maps + block(maps)
        context = maps.mean((2, 3), keepdim=True).expand_as(maps)
        return self.last(self.fuse(torch.cat([maps, context], dim=1)).relu()).tanh()


class DDAIG(Method):
    paper = "Zhou et al., Deep Domain-Adversarial Image Generation, AAAI 2020"
    Options = DDAIGOptions
    space = {"strength": uniform(0.1, 0.7), "share": uniform(0.2, 0.8)}
    needs_domains = True
    options: DDAIGOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.domain_network = setup.new_classifier(outputs=setup.domains)
        self.generator = Generator(self.options.width)

    def optimizers(self) -> dict[str, Trained]:
        networks = chain(self.classifier.parameters(), self.domain_network.parameters())
        return {MAIN: Trained(networks), "generator": Trained(self.generator.parameters())}

    def changed(self, images: Tensor) -> Tensor:
        """The generator reads and writes normalised pixels."""
        mean, std = self.classifier.mean, self.classifier.std
        return images + self.options.strength * std * self.generator((images - mean) / std)

    def generator_loss(self, batch: Batch) -> Tensor:
        images = self.changed(batch.images)
        label_risk = F.cross_entropy(self.classifier(images), batch.labels)
        return label_risk - F.cross_entropy(self.domain_network(images), batch.domains)

    def loss(self, batch: Batch) -> Losses:
        risk = F.cross_entropy(self.classifier(batch.images), batch.labels)
        if batch.epoch >= self.options.warmup_epochs:
            with torch.no_grad():
                images = self.changed(batch.images)
            risk = risk.lerp(
                F.cross_entropy(self.classifier(images), batch.labels), self.options.share
            )
        domain_risk = F.cross_entropy(self.domain_network(batch.images), batch.domains)
        return {"loss": risk + domain_risk, "risk": risk, "domain_risk": domain_risk}

    def step(self, batch: Batch, update: Updater) -> Losses:
        generator_loss = self.generator_loss(batch)
        update(generator_loss, "generator")
        return super().step(batch, update) | {"generator_loss": generator_loss}
