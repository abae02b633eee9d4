"""The cheap candidates: heads on frozen backbones, which are judged on cached features."""

from collections.abc import Sequence

import numpy as np

from modekit.core.console import log
from modekit.train.auto.candidates import Candidate, accuracy
from modekit.train.auto.recipes import Recipe
from modekit.train.auto.search import Search
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.sources import Sources
from modekit.train.fit.fitting import fitted_to
from modekit.train.fit.head import Head
from modekit.train.fit.learner import Cost
from modekit.train.models.joined import member_names
from modekit.train.models.pretrained import DownloadError
from modekit.train.probe.fit import mean_logits, tune_member
from modekit.train.probe.folds import judging_rows
from modekit.train.probe.members import Member

NO_WEIGHTS = "left out: its weights are not at hand"
_SAMPLE, _LEAST_SAMPLE, _SAMPLE_A_CLASS = 400, 25, 10
_MANY_SOURCES = 5
_SHARE_OF_BUDGET = 0.4

_Opened = tuple[Member, Settings, Sources, Cost]


def judge_heads(search: Search, recipes: Sequence[Recipe]) -> None:
    """A head on several backbones is the mean of one on each, so each is fitted only once."""
    state, opened, parts = search.state, dict[str, _Opened | None](), dict[str, list[str]]()
    for recipe in recipes:
        for backbone in member_names(recipe.settings.backbone):
            options = recipe.settings.options | (
                {} if "clip" in backbone else {"descriptions": None}
            )
            settings = recipe.settings.model_copy(update={"backbone": backbone, "options": options})
            parts.setdefault(recipe.name, []).append(key := settings.model_dump_json())
            opened[key] = opened[key] if key in opened else _open(search, settings)
    heads = {key: head for key, head in opened.items() if head}
    if heads:
        sources = next(iter(heads.values()))[2]
        state.sample = state.sample or _affordable_sample(search, sources, list(heads.values()))
        search.save()
        judges = search.judges(sources, state.sample)
        tuned = {
            key: tune_member(member, own, judges.rows, judges.folds, settings)
            for key, (member, settings, own, _) in heads.items()
        }
    for name, keys in parts.items():
        if not heads.keys() >= set(keys):
            state.candidates.append(Candidate(name, note=NO_WEIGHTS))
            continue
        search.keep_logits(name, logits := mean_logits([tuned[key] for key in keys]))
        members, _, sourced, costs = zip(*(heads[key] for key in keys), strict=True)
        size, seconds = sum(c.bytes for c in costs), sum(c.scoring for c in costs)
        state.candidates.append(judges.candidate(name, logits, size, 1 / seconds))
        state.unencoded[name] = max(member.cache.missing(sourced[0].digests) for member in members)
        log.info("Scored %s: %.1f%%", name, 100 * accuracy(state.candidates[-1]))
    search.save()


def within_budget(search: Search, head: Candidate, sources: int, target_images: int) -> Flat:
    """The head learns from all images, or from as many as the time that is left can encode."""
    assert head.images_per_second and search.state.sample
    affordable = 0.8 * search.seconds_left() * head.images_per_second - target_images
    if search.state.unencoded[head.name] <= max(0, affordable):
        return {}
    most = search.state.sample + int(max(0, affordable) / sources)
    log.info("To keep to the budget, the head learns from %d images of each source at most", most)
    return {"most_images": most}


def full_sample(sources: Sources) -> int:
    """The images of each source that judge. Many sources share the number that five would give."""
    dataset = sources.dataset
    sample = max(_SAMPLE, _SAMPLE_A_CLASS * len(dataset.classes))
    return max(_LEAST_SAMPLE, min(sample, sample * _MANY_SOURCES // len(dataset.domain_names)))


def _open(search: Search, settings: Settings) -> _Opened | None:
    sources = search.dataset.sources(settings, stores=False)
    try:
        (head := Head(fitted_to(settings, sources))).prepare(sources, fresh=True)
    except DownloadError as error:
        log.warning("Leaving out %s. %s", settings.backbone, error)
        return None
    return head.members[0], head.settings, sources, head.cost(len(sources.dataset.classes), 1)


def _affordable_sample(search: Search, sources: Sources, heads: list[_Opened]) -> int:
    sample = full_sample(sources)
    while sample // 2 >= _LEAST_SAMPLE:
        rows = judging_rows(sources, np.arange(len(sources.dataset)), sample)
        seconds = sum(m.cache.missing(own.digests[rows]) * c.scoring for m, _, own, c in heads)
        if seconds <= _SHARE_OF_BUDGET * search.seconds_left():
            break
        sample //= 2
    return sample
