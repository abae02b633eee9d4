"""The last candidate: the mean of the best head's and the best network's logits."""

from collections.abc import Mapping
from dataclasses import replace

from modekit.core.linear import calibrate
from modekit.core.run import Run
from modekit.core.scores import Floats
from modekit.train.auto.candidates import Candidate, Judges, accuracy
from modekit.train.auto.search import Search
from modekit.train.config.settings import Settings
from modekit.train.fit.average import Parts, joined_name
from modekit.train.methods.registry import DEFAULT_METHOD, PROBE

AVERAGE = "average"
_PLAIN_NETWORKS = (DEFAULT_METHOD, "mode-f", "mode-a", "erm")  # others may change the backbone


def judge_average(
    search: Search, recipes: Mapping[str, Settings], judges: Judges
) -> Candidate | None:
    """It needs no training, as both were judged on the same images."""
    judged = [each for each in search.state.candidates if each.name in search.state.logits]
    # Where validation judges, it cannot tell the heads apart, and the widest is the safest.
    held_out = bool(judges.folds[0].held_out)
    heads = [each for each in judged if recipes[each.name].method == PROBE]
    head = max(heads, key=lambda c: accuracy(c) if held_out else c.bytes or 0, default=None)
    networks = (each for each in judged if recipes[each.name].method in _PLAIN_NETWORKS)
    network = max(networks, key=accuracy, default=None)
    if not (head and network and joined_name(recipes[head.name], recipes[network.name])):
        return None
    names = head.name, network.name
    logits = _mean(search, names, _factors(search, names, judges))
    size = sum(each.bytes or 0 for each in (head, network))
    rate = 1 / sum(1 / (each.images_per_second or 1) for each in (head, network))
    return replace(judges.candidate(AVERAGE, logits, size, rate), parts=names)


def train_average(
    search: Search, average: Candidate, recipes: Mapping[str, Settings], judges: Judges
) -> Run:
    """Its parts have their recipes in the search's state."""
    head, network = average.parts
    backbone = joined_name(recipes[head], recipes[network])
    search.state.recipes[AVERAGE] = search.state.recipes[head] | {"backbone": backbone}
    factors = _factors(search, average.parts, judges)
    temperature = calibrate(_mean(search, average.parts, factors), judges.labels)[0]
    runs = [search.trial(name).run for name in average.parts]
    return Run(search.trial(AVERAGE, parts=Parts(runs, [f / temperature for f in factors])).run)


def _factors(search: Search, names: tuple[str, ...], judges: Judges) -> list[float]:
    """Each is calibrated on the judged images, so that the worse one there counts for less."""
    return [1 / calibrate(search.logits(name), judges.labels)[0] / len(names) for name in names]


def _mean(search: Search, names: tuple[str, ...], factors: list[float]) -> list[Floats]:
    folds = zip(*map(search.logits, names), strict=True)
    return [factors[0] * first + factors[1] * second for first, second in folds]
