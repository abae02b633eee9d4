"""The candidates' recipes: a TOML file for each, in `portfolio/` or from the user."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError, explain, listing
from modekit.core.files import StrPath
from modekit.core.images import MAX_PIXELS, typical_size
from modekit.train.config.layers import gather, merge, with_preset
from modekit.train.config.settings import Flat, Fraction, Options, Settings
from modekit.train.fit.recipe import configure
from modekit.train.methods.probe import ProbeOptions
from modekit.train.methods.registry import DEFAULT_METHOD, PROBE, taken_by

PORTFOLIO = Path(__file__).with_name("portfolio")
_FOR_ALL = ("target", "sources", "seed", "device", "data.")
_FOR_HEADS = (*_FOR_ALL, "fit", *ProbeOptions.model_fields)
_NOT_WITH_AUTO = ("mechanism", "init")


class Rules(Options):
    """The table `[candidate]`: when a candidate is tried. docs/training.md has the meanings."""

    least_side: int = 0
    most_side: int = MAX_PIXELS
    unless_reached: Fraction | None = None


@dataclass(frozen=True)
class Recipe:
    name: str
    settings: Settings
    rules: Rules


def read_files(files: Iterable[StrPath]) -> dict[str, Flat]:
    """Each is named after its file."""
    found: dict[str, Flat] = {}
    for file in map(Path, files):
        own = gather(None, file)
        if fixed := [k for k in own if k.startswith((*_FOR_ALL, *_NOT_WITH_AUTO))]:
            raise InputError(f"{file}: a candidate cannot have its own {listing(fixed)}.")
        if found.setdefault(file.stem, own) is not own:
            raise InputError(f"Two candidates are called {file.stem}. Rename one of the files.")
    return found


def recipes_for(given: Flat, added: Mapping[str, Flat]) -> list[Recipe]:
    """The user's settings win over the portfolio's, and the files that were `added` over both."""
    if clashing := [key for key in ("method", *_NOT_WITH_AUTO) if given.get(key)]:
        raise InputError(
            f"--auto chooses the model itself, so it takes no {listing(clashing)}. "
            "Leave out one of the two."
        )
    given = with_preset({key: v for key, v in given.items() if v is not None}, DEFAULT_METHOD)
    recipes: list[Recipe] = []
    builtin = read_files(sorted(PORTFOLIO.glob("*.toml")))
    for name, file in [*(("", each) for each in builtin.values()), *added.items()]:
        own = {key: value for key, value in file.items() if not key.startswith("candidate.")}
        try:
            rules = Rules(
                **{k.removeprefix("candidate."): file[k] for k in file.keys() - own.keys()}
            )
        except ValidationError as error:
            raise InputError(f"The table [candidate] of {name}: {explain(error)}.") from error
        own = {"method": DEFAULT_METHOD} | with_preset(own, DEFAULT_METHOD)
        if is_head := own["method"] == PROBE:
            own = merge({key: v for key, v in given.items() if key.startswith(_FOR_HEADS)}, own)
        elif name:
            own = merge(taken_by(own["method"], given), own)
        else:
            own = merge(own, {k: v for k, v in given.items() if k not in ProbeOptions.model_fields})
        settings = configure(own)
        usual = settings.backbone if is_head else f"{settings.method} on {settings.backbone}"
        if name in ("average", *(each.name for each in recipes)):
            raise InputError(f"The portfolio has a candidate called {name}. Rename your file.")
        recipes.append(Recipe(name or usual, settings, rules))
    return recipes


def applicable(recipes: Iterable[Recipe], sources: DomainDataset) -> list[Recipe]:
    paths = map(sources.path, np.random.default_rng(0).permutation(len(sources)))
    side = max(typical_size(paths) or [MAX_PIXELS])
    return [each for each in recipes if each.rules.least_side <= side <= each.rules.most_side]
