"""CCFP: learned modules push one network's feature statistics away from a plain network's."""

import torch
from pydantic import Field
from torch import Tensor, nn

from modekit.core.errors import InputError
from modekit.train.config.settings import Count, Weight
from modekit.train.config.space import uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import Trained, Updater
from modekit.train.methods.shared.dual import Perturbed, TwinOptions
from modekit.train.methods.shared.statistics import moments, restyle

_POINTS = ("stem", "pool", "stage1", "stage2", "stage3")


class CCFPOptions(TwinOptions):
    lambda_dis: Weight = Field(default=1, description="the weight of the Gram distance")
    modules: Count | None = Field(
        default=None, description="how many insertion points get a module; else all (5 or 3)"
    )


class LearnedPerturbation(nn.Module):
    """h + gamma * (h - mean) / deviation + beta. It stays on at test time."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(channels, 1, 1))
        self.beta = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, maps: Tensor) -> Tensor:
        mean, deviation = moments(maps)
        return restyle(maps, (mean, deviation), (mean + self.beta, deviation + self.gamma))


def gram(maps: Tensor) -> Tensor:
    rows = maps.float().flatten(2)
    return rows @ rows.mT / maps[0].numel()


class CCFP(Perturbed):
    paper = "Li et al., Cross Contrasting Feature Perturbation for Domain Generalization, ICCV 2023"
    Options = CCFPOptions
    defaults = {"model.freeze_batch_norm": True}
    space = {"lambda_dis": uniform(0.1, 10)}
    options: CCFPOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        points, wanted = self.classifier.find_points(_POINTS), self.options.modules
        if wanted and wanted > len(points):
            backbone = setup.settings.backbone
            raise InputError(f"modules={wanted}: {backbone} has {len(points)} insertion points.")
        self.points = points[:wanted]
        for point in self.points:
            self.classifier.insert(point, LearnedPerturbation(point.channels))

    def optimizers(self) -> dict[str, Trained]:
        own_adam = Trained(
            self.classifier.inserted.parameters(), {"name": "adam", "weight_decay": 0}
        )
        return super().optimizers() | {"modules": own_adam}

    def gram_distance(self, images: Tensor) -> Tensor:
        assert self.plain
        with torch.no_grad():
            plain = list(map(gram, self.plain.maps(images, self.points)))
        perturbed = map(gram, self.classifier.maps(images, self.points))
        return torch.stack([torch.dist(f, g) for f, g in zip(plain, perturbed, strict=True)]).sum()

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses = super().step(batch, update)
        distance = self.gram_distance(batch.images)
        update(-self.options.lambda_dis * distance, "modules")
        return losses | {"gram_distance": distance}
