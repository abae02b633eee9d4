"""Gathering styles and losses from a run, for every term of Theorem 2. This needs torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.core.console import Bar
from modekit.core.errors import InputError
from modekit.core.images import Pixels
from modekit.core.loading import decode, decode_batches
from modekit.core.scores import Floats, Integers
from modekit.core.signature import signatures
from modekit.theory.bound.results import Bound
from modekit.theory.bound.terms import Recipe, Restyled, StyleSpace, bound_terms
from modekit.theory.bound.theorem import Constants
from modekit.train.data.augment import to_pixels
from modekit.train.hardware.seeds import forked_rng
from modekit.train.models.folding import folded_for_eval
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import TrainedModel
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.families.explorer import FamilyExplorer
from modekit.train.styles.fourier import FourierStyle
from modekit.train.styles.search import Palette

_BATCH = 16
_STYLE_BYTES = 1_600_000_000  # for all samples of styles together


def measure_bound(
    model: TrainedModel,
    images: RunImages,
    target: Sequence[str],
    samples: int | None,
    network_samples: int,
    constants: Constants,
    seed: int,
    providers: Sequence[str] = (),
) -> tuple[Bound, Floats | None]:
    """The terms, and for a run with a search the signatures of the images that it picks.

    `providers` are images of the site that an adapted run took its styles from.
    """
    gatherer = _Gatherer(model, images, seed, providers)
    with forked_rng(), torch.no_grad():
        torch.manual_seed(seed)
        space = gatherer.style_space(target, samples)
        restyled, explored = gatherer.restyle(space, network_samples)
    return bound_terms(gatherer.recipe, space, restyled, constants), explored


class _Gatherer:
    def __init__(
        self, model: TrainedModel, images: RunImages, seed: int, providers: Sequence[str]
    ) -> None:
        self.providers = decode(list(providers), model.card.frame).images
        self.model, self.images, self.seed = model, images, seed
        self.generator = np.random.default_rng(seed)
        self.explorer = explorer = model.explorer()
        card = model.card
        self.mechanism = (
            explorer.mechanism if explorer else FourierStyle(card.size).to(model.device)
        )
        self.families = explorer.names if isinstance(explorer, FamilyExplorer) else ()
        self.recipe = Recipe(
            style=type(self.mechanism).__name__,
            beta=model.method.explored_weight() if explorer else 0.0,
            gamma=explorer.options.gamma if explorer else 1.0,
            providers=explorer.providers if explorer else len(card.sources),
            sources=card.sources,
            classes=len(card.classes),
            parameters=sum(weight.numel() for weight in model.method.classifier.parameters()),
        )

    def style_space(self, target: Sequence[str], samples: int | None) -> StyleSpace:
        names, present = list(self.recipe.sources), self.images.rows
        domains = self.images.domains[present]
        counts = np.bincount(domains, minlength=len(names))
        if counts.min() < 2:
            raise InputError(f"A floor needs two images, and {names[counts.argmin()]} has fewer.")
        if samples is None:
            one = self._styles(self.images.pixels(self.images.validation[:1]))
            held = 2 * (len(names) + 1) + self.recipe.providers + 1 + len(self.families)
            usual = 300 if isinstance(self.mechanism, FourierStyle) else 128
            samples = min(usual, max(10, _STYLE_BYTES // (held * one.nbytes)))
        count = 2 * min(samples, int(counts.min()) // 2)
        with Bar("Splitting styles", len(names) + 1) as bar:
            batches = decode_batches(target[:count], self.model.card.frame)
            seen = np.concatenate([self._styles(b.images) for b in batches if len(b.images)])
            sources = {}
            for domain, name in enumerate(names):
                bar.advance()
                rows = self.generator.permutation(present[domains == domain])[: len(seen)]
                sources[name] = np.concatenate(list(map(self._styles, self.images.batches(rows))))
        families = {
            name: self._family_styles(family, len(seen) // 2)
            for family, name in enumerate(self.families)
        }
        return StyleSpace(seen, sources, families, self.recipe, self.seed)

    def restyle(self, space: StyleSpace, count: int) -> tuple[Restyled, Floats | None]:
        """Render validation images under other styles, and take their losses and slopes."""
        rows = self._validation_rows(count)
        pixels = self.images.pixels(rows)
        labels = torch.from_numpy(self.images.labels[rows]).to(self.model.device)
        domains = torch.from_numpy(self.images.domains[rows]).to(self.model.device)
        own = self._styles(pixels)
        turns = self.generator.permutation(len(rows))
        restyled = Restyled(self.images.domains[rows], own)
        shown = []
        batches = np.array_split(np.arange(len(rows)), max(1, len(rows) // _BATCH))
        with Bar("Restyling", len(rows)) as bar:
            for part in batches:
                images = self.model.tensor(pixels[part])
                styles = {"shuffled": own[turns[part]], "target": space.target_styles(part)}
                styles |= {f"minimum {g}": space.nearest_styles(g, part) for g in space.gammas}
                if self.explorer:
                    palette = self._palette(self.explorer, images, domains[part])
                    found = self.explorer.search(
                        self.model.method.classifier, palette, labels[part]
                    )
                    shown.append(signatures(to_pixels(found.images)))
                    for gamma in space.gammas:
                        picked = replace(palette, gamma=gamma).style(found.alpha)
                        styles[f"searched {gamma}"] = picked.cpu().numpy()
                    restyled.searched_styles.append(styles[f"searched {self.recipe.gamma}"])
                if self.families:
                    restyled.mode_f_styles.append(self._mode_f_styles(images, labels[part]))
                self._measure(restyled, images, labels[part], styles)
                bar.advance(len(part))
        return restyled, np.concatenate(shown) if shown else None

    def _lenders(self, images: Tensor) -> Tensor:
        if not len(self.providers):
            return images.roll(1, dims=0)
        return self.model.tensor(self.generator.choice(self.providers, len(images)))

    def _palette(self, explorer: Explorer, images: Tensor, domains: Tensor) -> Palette:
        if len(self.providers) and isinstance(explorer, FamilyExplorer):
            return explorer.palette(images, domains, lenders=self._lenders(images))
        return explorer.palette(images, domains)

    def _family_styles(self, family: int, count: int) -> Floats:
        assert isinstance(self.explorer, FamilyExplorer)
        rows, styles = self.generator.permutation(self.images.rows)[:count], []
        for part in np.array_split(rows, max(1, count // _BATCH)):
            images = self.model.tensor(self.images.pixels(part))
            restyled = self.explorer.restyle(family, images, self._lenders(images))
            styles.append(self.mechanism.split(restyled)[0].cpu().numpy())
        return np.concatenate(styles)

    def _mode_f_styles(self, images: Tensor, labels: Tensor) -> Floats:
        """Those that MODE-F's default search picks under this run's network."""
        explorer = Explorer(self.mechanism, SearchOptions(), self.model.card.size, 1)
        palette = explorer.palette(images, torch.zeros_like(labels))
        found = explorer.search(self.model.method.classifier, palette, labels)
        return palette.style(found.alpha).cpu().numpy()

    def _measure(
        self, restyled: Restyled, images: Tensor, labels: Tensor, styles: dict[str, Floats]
    ) -> None:
        own, content = self.mechanism.split(images)
        others = {name: torch.from_numpy(style).to(own) for name, style in styles.items()}
        with folded_for_eval(self.model.method.classifier):
            clean = F.cross_entropy(self.model.logits(images), labels, reduction="none")
            restyled.losses["clean"] += clean.tolist()
            for name, style in {"own": own, **others}.items():
                sloped = name in ("own", "target")
                with torch.set_grad_enabled(sloped):
                    point = style.detach().requires_grad_(sloped)
                    logits = self.model.logits(self.mechanism.render(point, content))
                    losses = F.cross_entropy(logits, labels, reduction="none")
                    if sloped and losses.requires_grad:
                        (slope,) = torch.autograd.grad(losses.sum(), point, materialize_grads=True)
                        restyled.slopes += slope.norm(dim=1).tolist()
                restyled.losses[name] += losses.tolist()
                restyled.costs[name] += (style - own).norm(dim=1).tolist()

    def _validation_rows(self, count: int) -> Integers:
        """As many of each source as possible, in a random order."""
        rows = self.generator.permutation(self.images.validation)
        domains, turn = self.images.domains[rows], np.zeros(len(rows), np.int64)
        for domain in np.unique(domains):
            turn[domains == domain] = np.arange((domains == domain).sum())
        return self.generator.permutation(rows[np.argsort(turn, kind="stable")[:count]])

    def _styles(self, pixels: Pixels) -> Floats:
        parts = np.array_split(pixels, max(1, len(pixels) // _BATCH))
        styles = (self.mechanism.split(self.model.tensor(part))[0].cpu().numpy() for part in parts)
        return np.concatenate(list(styles))
