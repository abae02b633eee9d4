"""Each backbone of a probe, with all that its head is fitted from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from modekit.core.console import log
from modekit.core.scores import Floats, Integers
from modekit.train.config.settings import Settings
from modekit.train.data.cache import cache_folder
from modekit.train.data.sampler import balancing_weights
from modekit.train.data.sources import Sources
from modekit.train.data.vectors import VectorCache
from modekit.train.models.backbones import first_weights_file
from modekit.train.models.classifier import Classifier, Parent
from modekit.train.models.pretrained import find_blueprint
from modekit.train.probe.features import feature_caches
from modekit.train.probe.head import Labelled
from modekit.train.probe.names import ClassNames, class_texts, embed_names, read_text_tower

_CLIP_LOGIT_SCALE = 100


@dataclass(frozen=True)
class Member:
    """A backbone's cached features. With CLIP, the head is fitted in the space of the `names`."""

    cache: VectorCache
    names: ClassNames | None = None
    parent: Floats | None = None

    def features(self, sources: Sources, rows: Integers) -> Floats:
        return self.cache.lookup(sources.digests[rows], lambda some: sources.pixels[rows[some]])

    def labelled(
        self, features: Floats, sources: Sources, rows: Integers, settings: Settings
    ) -> Labelled:
        labels, domains = sources.columns(rows)
        inputs = features @ self.names.projection if self.names else features
        return Labelled(inputs, labels, balancing_weights(labels, domains, settings.data.balance))

    def starts(self, data: Labelled, classes: int, use_names: bool) -> dict[str, Floats]:
        """The heads that a fit may be tied to. On a tie the first wins."""
        starts = {"zero": np.zeros((data.features.shape[1] + 1, classes), np.float32)}
        if self.parent is not None:
            return {"the parent": self.parent} | starts
        if self.names and use_names:
            scale = _CLIP_LOGIT_SCALE / np.linalg.norm(data.features, axis=1).mean()
            weights = scale * self.names.embeddings.T
            starts["the class names"] = np.vstack([weights, np.zeros(classes, np.float32)])
        return starts

    def on_features(self, head: Floats) -> Floats:
        """The same head, on the backbone's own features."""
        return np.vstack([self.names.projection @ head[:-1], head[-1]]) if self.names else head


def members_of(
    classifier: Classifier,
    settings: Settings,
    classes: Sequence[str],
    parent: Parent | None = None,
    names: bool = True,
) -> list[Member]:
    assert settings.size
    texts = class_texts(classes, settings.options["descriptions"])
    folder = cache_folder(settings.data.cache)
    caches = feature_caches(classifier, settings.backbone, settings.size, folder)
    if not names:
        return list(map(Member, caches))
    if parent:
        return _with_parent(caches, classifier, parent)
    members = [Member(cache, _class_names(cache.name, settings, texts)) for cache in caches]
    if settings.options["descriptions"] and not any(member.names for member in members):
        log.warning("The descriptions are unused, as %s has no text tower", settings.backbone)
    return members


def _class_names(backbone: str, settings: Settings, texts: Sequence[str]) -> ClassNames | None:
    file = first_weights_file(backbone, settings.model)
    if file is None or not (weights := read_text_tower(file)):
        return None
    blueprint = find_blueprint(backbone, settings.model.blueprint)
    return embed_names(texts, weights, blueprint.needs_quick_gelu)


def _with_parent(caches: list[VectorCache], classifier: Classifier, parent: Parent) -> list[Member]:
    """The parent's head is cut into one for each member, of which it is the mean."""
    weights, bias = (each.detach().cpu().numpy() for each in classifier.head.parameters())
    known = np.isin(np.arange(len(bias)), list(parent.rows()))
    bounds = pairwise(np.cumsum([0, *(cache.width for cache in caches)]))
    heads = (known * np.vstack([len(caches) * weights.T[a:b], bias]) for a, b in bounds)
    return [Member(cache, parent=head) for cache, head in zip(caches, heads, strict=True)]
