"""The cheap candidates: a head on each frozen backbone, and their average."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from modekit.core.console import log
from modekit.core.scores import Integers
from modekit.train.auto.candidates import Candidate, judged
from modekit.train.auto.search import Search
from modekit.train.config.layers import merge
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.sources import Sources
from modekit.train.fit.defaults import with_blueprint
from modekit.train.fit.parent import build_from_parent
from modekit.train.methods.probe import ProbeOptions
from modekit.train.methods.registry import resolve
from modekit.train.models.pretrained import DownloadError
from modekit.train.probe import features
from modekit.train.probe.fit import accuracies, mean_logits, tune_member
from modekit.train.probe.folds import Fold, judging_rows, leave_sources_out
from modekit.train.probe.members import Member, members_of

BACKBONES = ("clip", "dinov2")
_SHARED = ("target", "sources", "seed", "device", "fit", "data.", *ProbeOptions.model_fields)
_SAMPLE, _LEAST_SAMPLE, _SAMPLE_A_CLASS = 400, 25, 10
_MANY_SOURCES = 5
_SHARE_OF_BUDGET = 0.4
_TIMED_IMAGES = 8


@dataclass(frozen=True)
class Judges:
    """The images on which all candidates are judged: `folds` holds positions among `rows`."""

    sources: Sources
    rows: Integers
    folds: list[Fold]

    @classmethod
    def of(cls, sources: Sources, sample: int) -> "Judges":
        rows = judging_rows(sources, np.arange(len(sources.dataset)), sample)
        return cls(sources, rows, leave_sources_out(sources, rows))

    def labels(self) -> list[Integers]:
        return [self.sources.dataset.labels[self.rows[fold.judged]] for fold in self.folds]


@dataclass(frozen=True)
class _Head:
    member: Member
    settings: Settings
    bytes: int
    seconds_an_image: float


def head_recipe(given: Flat, backbone: str) -> Flat:
    """Of the user's settings, those that say nothing of a network's training."""
    shared = {key: value for key, value in given.items() if key.startswith(_SHARED)}
    if "clip" not in backbone:
        shared.pop("descriptions", None)
    return merge(shared, {"method": "probe", "backbone": backbone})


def judge_heads(search: Search, sources: Sources, device: torch.device, pretrained: bool) -> None:
    """Settle the sample, and add the heads to the search."""
    state, heads, left_out = search.state, dict[str, _Head](), []
    for name in BACKBONES:
        try:
            if not pretrained:
                raise DownloadError("It needs pretrained weights.")
            heads[name] = _open(resolve(head_recipe(state.given, name)), sources, device)
        except DownloadError as error:
            log.warning("Leaving out %s. %s", name, error)
            left_out.append(Candidate(name, note="left out: its weights are not at hand"))
    state.sample = state.sample or _affordable_sample(search, sources, list(heads.values()))
    search.save()
    judges = Judges.of(sources, state.sample)
    tuned = {
        name: tune_member(head.member, sources, judges.rows, judges.folds, head.settings)
        for name, head in heads.items()
    }
    labels, found = judges.labels(), []
    for names in [[name] for name in heads] + [list(heads)] * (len(heads) > 1):
        name, own = "+".join(names), [heads[each] for each in names]
        scores = accuracies(mean_logits([tuned[each] for each in names]), labels)
        size, seconds = sum(h.bytes for h in own), sum(h.seconds_an_image for h in own)
        found.append(judged(name, scores, list(map(len, labels)), size, 1 / seconds))
        state.unencoded[name] = max(head.member.cache.missing(sources.digests) for head in own)
        log.info("Held-out accuracy of %s: %.1f%%", name, 100 * np.mean(scores))
    state.candidates = found + left_out
    search.save()


def final_recipe(search: Search, head: Candidate, sources: int, target_images: int) -> Flat:
    """The head learns from all images, or from as many as the time that is left can encode."""
    assert head.images_per_second and search.state.sample
    recipe = head_recipe(search.state.given, head.name)
    affordable = 0.8 * search.seconds_left() * head.images_per_second - target_images
    if affordable >= search.state.unencoded[head.name] or not search.state.unencoded[head.name]:
        return recipe
    most = search.state.sample + int(max(0, affordable) / sources)
    log.info("To keep to the budget, the head learns from %d images of each source at most", most)
    return {"most_images": most} | recipe


def _open(settings: Settings, sources: Sources, device: torch.device) -> _Head:
    settings = with_blueprint(settings)
    classifier = build_from_parent(settings, sources, True, None, None).classifier.to(device).eval()
    [member] = members_of(classifier, settings, sources.dataset.classes)
    images = np.zeros((_TIMED_IMAGES, *sources.frame.size, 3), np.uint8)
    start = time.perf_counter()  # opening the cache has warmed it up
    features.encode(features.members(classifier)[0], images)
    seconds = (time.perf_counter() - start) / len(images)
    return _Head(member, settings, weight_bytes(classifier), seconds)


def weight_bytes(network: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())


def _affordable_sample(search: Search, sources: Sources, heads: list[_Head]) -> int:
    """The images of each source that judge. Many sources share the number that five would give."""
    dataset = sources.dataset
    sample = max(_SAMPLE, _SAMPLE_A_CLASS * len(dataset.classes))
    sample = max(_LEAST_SAMPLE, min(sample, sample * _MANY_SOURCES // len(dataset.domain_names)))
    while sample // 2 >= _LEAST_SAMPLE:
        digests = sources.digests[Judges.of(sources, sample).rows]
        seconds = sum(head.member.cache.missing(digests) * head.seconds_an_image for head in heads)
        if seconds <= _SHARE_OF_BUDGET * search.seconds_left():
            break
        sample //= 2
    return sample
