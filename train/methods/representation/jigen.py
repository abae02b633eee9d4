"""JiGen: some images are cut into nine shuffled tiles, and a second head names the permutation."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Fraction, Options, Weight
from modekit.train.config.space import uniform
from modekit.train.data.augment import to_grey
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup

_GRID = 3
_CANDIDATES = 2000


class JiGenOptions(Options):
    puzzle_weight: Weight = Field(default=0.7, description="alpha: the weight of the second head")
    ordered: Fraction = Field(default=0.9, description="beta: how often an image is left in order")
    permutations: int = Field(default=30, ge=1, le=1000, description="P: besides the identity")
    grey_tiles: Fraction = Field(default=0.1, description="how often a tile loses its colour")


def distant_permutations(count: int) -> Tensor:
    """The identity, then `count` that each differ from the earlier ones in most places."""
    chosen = [np.arange(_GRID**2)]
    candidates = np.random.default_rng(0).permuted(np.tile(chosen[0], (_CANDIDATES, 1)), axis=1)
    nearest = np.full(_CANDIDATES, _GRID**2)
    for _ in range(count):
        nearest = np.minimum(nearest, (candidates != chosen[-1]).sum(axis=1))
        chosen.append(candidates[nearest.argmax()])
    return torch.tensor(np.array(chosen))


class JiGen(Method):
    paper = "Carlucci et al., Domain Generalization by Solving Jigsaw Puzzles, CVPR 2019"
    Options = JiGenOptions
    space = {"puzzle_weight": uniform(0.1, 1), "ordered": uniform(0.5, 0.95)}
    options: JiGenOptions
    permutations: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("permutations", distant_permutations(self.options.permutations))
        self.puzzle_head = nn.Linear(self.classifier.head.in_features, len(self.permutations))

    def loss(self, batch: Batch) -> Losses:
        return self.solve(batch)[1]

    def solve(self, batch: Batch) -> tuple[Tensor, Losses]:
        """The puzzles' features, and the losses of both heads."""
        puzzles, solutions = self.puzzles(batch.images)
        features = self.classifier.dropout(self.classifier.features(puzzles))
        risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        puzzle_loss = F.cross_entropy(self.puzzle_head(features), solutions)
        loss = risk + self.options.puzzle_weight * puzzle_loss
        return features, {"loss": loss, "risk": risk, "puzzle_loss": puzzle_loss}

    def puzzles(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """With each one's permutation. A margin that the tiles do not fill stays in place."""
        count, device = len(images), images.device
        solutions = torch.randint(len(self.permutations), (count,), device=device)
        solutions *= torch.rand(count, device=device) >= self.options.ordered
        height, width = (side // _GRID for side in images.shape[2:])
        puzzles = images.clone()
        grid = puzzles.unfold(2, height, height).unfold(3, width, width)[:, :, :_GRID, :_GRID]
        tiles = grid.flatten(2, 3)
        grey = torch.rand(count, 1, _GRID**2, 1, 1, device=device) < self.options.grey_tiles
        order = self.permutations[solutions][:, None, :, None, None].expand_as(tiles)
        grid.copy_(to_grey(tiles).where(grey, tiles).gather(2, order).view_as(grid))
        return puzzles, solutions
