"""L2A-OT: a generator maps each source to a new domain, far from it by optimal transport."""

from itertools import chain, combinations

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Count, Fraction, Weight
from modekit.train.config.space import choice, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.methods.shared.by_domain import ByDomain
from modekit.train.methods.shared.phases import PhaseOptions, with_zeros

_ENTROPY, _SINKHORN_STEPS = 0.05, 10


class L2AOTOptions(PhaseOptions):
    domain_weight: Weight = Field(default=1, description="on the new domains' distances")
    cycle_weight: Weight = Field(default=10, description="on mapping an image back to itself")
    share: Fraction = Field(default=0.5, description="alpha: the new images' weight in the loss")
    width: Count = Field(default=16, description="the generator's channels at full size")


def transport_cost(first: Tensor, second: Tensor) -> Tensor:
    """Sinkhorn's, under the cosine distance. A fixed number of steps never makes a GPU wait."""
    costs = 1 - F.normalize(first) @ F.normalize(second).T
    plan = -costs.detach() / _ENTROPY
    for _ in range(_SINKHORN_STEPS):
        plan = plan.log_softmax(0).log_softmax(1)
    return (plan.exp() * costs).sum(1).mean()


def energy_distance(first: Tensor, second: Tensor) -> Tensor:
    """Between two distributions, from a batch of each. Its halves are independent samples."""
    (a, other_a), (b, other_b) = first.chunk(2), second.chunk(2)
    return 2 * transport_cost(a, other_b) - transport_cost(a, other_a) - transport_cost(b, other_b)


class Generator(nn.Module):
    """Two halvings, two residual blocks and two doublings. It is told which domain to draw."""

    def __init__(self, domains: int, width: int) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(convolution, nn.GroupNorm(outputs, outputs), nn.ReLU())

        self.domains = domains
        self.down = nn.Sequential(
            layer(3 + domains, width), layer(width, 2 * width, 2), layer(2 * width, 4 * width, 2)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(4 * width, 4 * width), layer(4 * width, 4 * width)[:2])
            for _ in range(2)
        )
        self.up = nn.ModuleList([layer(4 * width, 2 * width), layer(2 * width, width)])
        self.last = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, images: Tensor, domains: Tensor) -> Tensor:
        height, width = images.shape[2:]
        told = F.one_hot(domains, self.domains)[..., None, None].expand(-1, -1, height, width)
        maps = self.down(torch.cat([2 * images - 1, told], dim=1))
        for block in self.blocks:
            maps = maps + block(maps)
        for layer, divisor in zip(self.up, (2, 1), strict=True):
            maps = layer(F.interpolate(maps, (height // divisor, width // divisor)))
        return self.last(maps).sigmoid()


class L2AOT(ByDomain):
    """The first phase trains the two networks that then stay fixed.

    The `critic` tells the sources apart, and its features measure the distances. The `judge` is
    the classifier as that phase leaves it, and checks that a new image keeps its class.
    """

    paper = "Zhou et al., L2A-OT, ECCV 2020; our reading, with no reference check"
    Options = L2AOTOptions
    space = {
        "domain_weight": choice(0.5, 1, 2),
        "cycle_weight": choice(10, 20),
        "share": uniform(0.2, 0.8),
    }
    options: L2AOTOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic = setup.new_classifier(outputs=setup.domains)
        self.judge = setup.new_classifier().requires_grad_(False)
        self.generator = Generator(2 * setup.domains, self.options.width)

    def optimizers(self) -> dict[str, Trained]:
        networks = chain(self.classifier.parameters(), self.critic.parameters())
        generator = Trained(self.generator.parameters(), {"name": "adam", "momentum": 0.5})
        return {MAIN: Trained(networks), "generator": generator}

    def loss(self, batch: Batch) -> Losses:
        """That of the first phase."""
        risk = F.cross_entropy(self.classifier(batch.images), batch.labels)
        domain_risk = F.cross_entropy(self.critic.train()(batch.images), batch.domains)
        return {"loss": risk + domain_risk, "risk": risk, "domain_risk": domain_risk}

    def step(self, batch: Batch, update: Updater) -> Losses:
        if batch.progress < self.options.first_phase:
            losses = super().step(batch, update)
            self.judge.load_state_dict(self.classifier.state_dict())
            return with_zeros(losses, "generator_loss", "distance", "cycle_error")

        parts = self.parts(batch)
        images = torch.cat([part.images for part in parts])
        labels = torch.cat([part.labels for part in parts])
        domains = torch.arange(len(images), device=images.device) // len(parts[0].images)
        new = self.generator(images, self.domains + domains)
        losses = self.generator_losses(images, new, labels, domains)
        update(losses["generator_loss"], "generator")

        logits = self.classifier(torch.cat([images, new.detach()]))
        risk, new_risk = (F.cross_entropy(half, labels) for half in logits.chunk(2))
        loss = risk.lerp(new_risk, self.options.share)
        update(loss)
        return with_zeros({"loss": loss, "risk": risk, **losses}, "domain_risk")

    def generator_losses(
        self, images: Tensor, new: Tensor, labels: Tensor, domains: Tensor
    ) -> Losses:
        self.critic.eval()
        with torch.no_grad():
            old_features = self.critic.features(images).chunk(self.domains)
        new_features = self.critic.features(new).chunk(self.domains)
        novel = zip(old_features, new_features, strict=True)
        pairs = [*novel, *combinations(new_features, 2)]
        distance = torch.stack([energy_distance(*pair) for pair in pairs]).sum() / self.domains
        cycle = F.l1_loss(self.generator(new, domains), images)
        kept = F.cross_entropy(self.judge.eval()(new), labels)
        loss = kept + self.options.cycle_weight * cycle - self.options.domain_weight * distance
        return {"generator_loss": loss, "distance": distance, "cycle_error": cycle}
