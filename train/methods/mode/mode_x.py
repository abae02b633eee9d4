"""MODE-X: MODE over families of styles that reach beyond the sources'. It is not in the paper."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from modekit.core.errors import InputError
from modekit.train.config.settings import (
    Auto,
    Fraction,
    Names,
    Settings,
    Weight,
    canonical_name,
    parse_names,
)
from modekit.train.config.space import choice, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.methods.mode.objective import Mode, ModeOptions
from modekit.train.models.backbones import first_weights
from modekit.train.styles.families.appearance import Stain
from modekit.train.styles.families.explorer import FamilyExplorer, FoundInFamilies
from modekit.train.styles.families.geometry import moved
from modekit.train.styles.families.learnability import warn_of_unlearnable
from modekit.train.styles.families.registry import (
    DEFAULT_FAMILIES,
    GEOMETRY,
    build_families,
    find_family,
)
from modekit.train.styles.search import Found

Kept = Literal["colour", "texture", "orientation", "size"]

_STRENGTH_STEP = 0.02
_LEAST_STRENGTH = 0.1
_MEMORY_STEP = 0.05
_LEAST_WEIGHT = 0.02


def _inherited(name: str, default: object) -> Any:
    return Field(default=default, description=ModeOptions.model_fields[name].description)


def _parse_geometry(given: object) -> object:
    word = str(given).strip().lower()
    return word if word == "auto" else () if word in ("none", "false") else parse_names(given)


class FamilyOptions(ModeOptions):
    search: Literal["fast", "exact", "random"] = _inherited("search", "random")
    families: Annotated[
        Names, AfterValidator(lambda names: tuple(dict.fromkeys(map(canonical_name, names))))
    ] = Field(default=DEFAULT_FAMILIES, description="of styles; also adain, or FILE.py:Class")
    chain: int = Field(default=1, ge=1, le=8, description="families that restyle an image in turn")
    geometry: Annotated[
        Auto | tuple[Literal["scale", "turns"], ...], BeforeValidator(_parse_geometry)
    ] = Field(
        default=(), description="geometric augmentation of every image: scale, turns, or none"
    )
    stain: Auto | Fraction = Field(
        default=0.0, description="the strength of a new stain on every image"
    )
    keep: Annotated[tuple[Kept, ...], BeforeValidator(parse_names)] = Field(
        default=(), description="what the classes differ in: colour, texture, orientation, size"
    )
    loss_cap: Fraction = Field(
        default=0.5, description="a family's highest loss, from the clean one (0) to a guess's (1)"
    )
    favour_hard: bool = Field(
        default=True, description="draw a family as often as it has lately raised the loss"
    )
    consistency: Weight = Field(
        default=0, description="the weight of the divergence between an image's two predictions"
    )

    @model_validator(mode="after")
    def _consistency_needs_pairs(self) -> Self:
        if self.consistency and self.share < 1:
            raise ValueError("consistency needs both views of each image, so share=1")
        return self

    def allows(self, family: str) -> bool:
        return not {*find_family(family).changes} & {*self.keep}

    def used_families(self) -> list[str]:
        """Those that `keep` allows."""
        used = list(filter(self.allows, self.families))
        if not used:
            raise InputError(f"Each of the families changes the {' or '.join(self.keep)} to keep.")
        return used


class ModeX(Mode):
    paper = "modekit's own extension of MODE (Dai et al., ICML 2023)"
    Options = FamilyOptions
    space = {"beta": uniform(0.2, 0.7), "loss_cap": choice(0.25, 0.5, 0.75)}
    takes_mechanism = False
    options: FamilyOptions
    explorer: FamilyExplorer

    @classmethod
    def defaults_with(cls, settings: Settings) -> Mapping[str, object]:
        """From random weights it explores more: that network has no features to lose."""
        paired = settings.options["share"] == 1
        if first_weights(settings):  # consistency needs both views, whatever the recipe's share
            return {"share": 1, **cls.defaults} if settings.options["consistency"] else cls.defaults
        return {"beta": 0.5, "chain": 2, "share": 1, "consistency": 4 * paired, **cls.defaults}

    def build_explorer(self, setup: Setup) -> FamilyExplorer:
        pretrained = setup.settings.model.pretrained and setup.fresh
        families = build_families(self.options.used_families(), setup.size, pretrained)
        explorer = FamilyExplorer(
            families, self.options, setup.size, setup.domains, self.options.chain
        )
        grey = torch.full((2, 3, *setup.size), 0.5)
        for family in range(len(families)):  # so that a faulty one fails before a run is begun
            explorer.restyle(family, grey, grey)
        return explorer

    def loss(self, batch: Batch) -> Losses:
        return super().loss(self.at_another_site(batch))

    def at_another_site(self, batch: Batch) -> Batch:
        """Every image with another magnification, orientation and stain, where that is allowed.

        `auto` is settled from the sources before a run begins, and until then changes nothing.
        """
        names = () if self.options.geometry == "auto" else self.options.geometry
        families = [GEOMETRY[name]() for name in names if self.options.allows(name)]
        images = moved(batch.images, families)
        if (stain := self.options.stain) != "auto" and stain and self.options.allows("stain"):
            strength = images.new_full((len(images), 1, 1, 1), stain)
            images = Stain()(images, strength, images).clamp(0, 1)
        return replace(batch, images=images)

    def objective(self, batch: Batch, found: Found, explored: Tensor, clean: Tensor) -> Losses:
        losses = super().objective(batch, found, explored, clean)
        if self.options.consistency:
            losses["divergence"] = _jensen_shannon(explored, clean)
            losses["loss"] = losses["loss"] + self.options.consistency * losses["divergence"]

        assert isinstance(found, FoundInFamilies)
        chosen = found.families
        self._moderate(chosen, explored.detach(), batch.labels, losses["clean_loss"].detach())
        for index, name in enumerate(self.explorer.names):
            losses[f"chosen/{name}"] = chosen[:, index].mean()
            losses[f"strength/{name}"] = self.explorer.strengths[index].clone()
        return losses

    def after_training(self, validation: Iterator[Batch]) -> None:
        warn_of_unlearnable(self.explorer, self.classifier, validation)

    def _moderate(self, chosen: Tensor, logits: Tensor, labels: Tensor, clean: Tensor) -> None:
        """Weaken each family whose loss is above the cap, and strengthen the others."""
        guess = math.log(logits.shape[1])
        losses = F.cross_entropy(logits, labels[: len(logits)], reduction="none")
        counts = chosen.sum(dim=0)
        seen = counts.clamp(max=1)
        rise = losses @ chosen / counts.clamp(min=1e-6) - clean
        cap = self.options.loss_cap * (guess - clean).clamp(min=0)
        strengths, weights = self.explorer.strengths, self.explorer.weights
        strengths += _STRENGTH_STEP * seen * ((cap - rise) / guess).clamp(-1, 1)
        strengths.clamp_(_LEAST_STRENGTH, 1)
        if self.options.favour_hard:
            weights.lerp_(rise.clamp(max=guess), _MEMORY_STEP * seen).clamp_(min=_LEAST_WEIGHT)


def _jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    answers = torch.stack([first, second]).log_softmax(dim=2)
    middle = answers.logsumexp(dim=0) - math.log(2)
    return (answers.exp() * (answers - middle)).sum(dim=2).mean()
