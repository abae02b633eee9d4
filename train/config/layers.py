"""From the dotted keys that users write to typed settings.

Later wins: defaults, preset, file, flags.
"""

import os
import tomllib
from collections.abc import Collection, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modekit.core.console import log
from modekit.core.errors import InputError, explain, listing, unknown
from modekit.core.files import StrPath, read_text
from modekit.train.config.settings import MUTUALLY_EXCLUSIVE, Flat, Options, Settings, flatten

_DEFAULTS = Settings().flat()
_REVISED = ("augment.crop", "augment.jitter", "augment.hue", "augment.grey", "model.dropout")
_ALIASES = {"lr": "optimizer.lr", "group_by": "data.group_by", "swad": "swad.enabled"}


def presets() -> dict[str, Flat]:
    tables = tomllib.loads((files("modekit.train.config") / "presets.toml").read_text("utf-8"))
    bases = tables.pop("bases")
    return {
        name: flatten(bases[table.pop("base")] if "base" in table else {}) | flatten(table)
        for name, table in tables.items()
    }


def named_default(given: Flat) -> str | None:
    """The default recipe that is given as the preset, as for use on the other device."""
    return name if (name := str(given.get("preset")).lower()) in ("cpu", "gpu") else None


def without_default_recipe(given: Flat) -> Flat:
    """For what has begun, which keeps its recipe when a release changes the defaults."""
    return {key: v for key, v in given.items() if key != "preset" or not named_default(given)}


def table_of(recipe: Flat, name: str) -> Flat:
    prefix = f"{name}.".lower()
    return {key.removeprefix(prefix): v for key, v in recipe.items() if key.startswith(prefix)}


def gather(preset: str | None, config: StrPath | None, *flags: Mapping[str, Any]) -> Flat:
    """All that the user asked for, under dotted keys. A flag that is None was not given."""
    given = (
        {key: v for key, v in each.items() if v is not None}
        for each in [*flags, {"preset": preset}]
    )
    merged = merge(flat_settings(read_toml(Path(config))) if config else {}, *given)
    return {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in merged.items()}


def for_method(recipe: Flat, method: str) -> Flat:
    """Its general settings, and those in its table for this method."""
    return {key: v for key, v in recipe.items() if is_general(key)} | table_of(recipe, method)


def with_preset(
    given: Flat, method: str, begun: Mapping[str, Any] = {}, begun_on: Collection[str] = ()
) -> Flat:
    """`given` over its preset. `method` holds unless one of the two names another.

    A default recipe stays under its key, since it takes the place of the defaults.
    Presets of format 2 had other augmentations and no dropout: what has `begun` keeps its own.
    They also named no weights, and what has `begun_on` such a backbone stays on it.
    """
    given, recipes = dict(given), presets()
    if named_default(given) or (preset := given.pop("preset", None)) is None:
        return given
    if (recipe := recipes.get(str(preset).lower())) is None:
        raise unknown("preset", preset, recipes)
    method = given.get("method") or recipe.get("method", method)
    own = for_method(recipe, method)
    own |= {key: begun[key] for key in _REVISED if key in own and key in begun}
    if (plain := own.get("backbone", "").partition(".")[0]) in begun_on:
        own["backbone"] = plain
    given = merge(own, given)
    start = given.get("model.weights") or given.get("backbone")
    if "backbone" in recipe and start != own["backbone"]:
        log.warning("The preset %s was tuned for %s, not %s", preset, own["backbone"], start)
    if method == "mode-a" and "mode-a.search" in recipe and not given.get("encoder"):
        log.warning("The preset %s was tuned for AdaIN's VGG encoder and decoder", preset)
    return given


def merge(*layers: Mapping[str, Any]) -> Flat:
    """Later wins, and replaces any earlier setting that it excludes."""
    merged: Flat = {}
    for layer in layers:
        names = ((key.strip().replace("-", "_"), v) for key, v in flatten(dict(layer)).items())
        flat = {_ALIASES.get(key, key): value for key, value in names}
        for group in MUTUALLY_EXCLUSIVE:
            if any(map(flat.get, group)):
                merged = {key: value for key, value in merged.items() if key not in group}
        merged |= flat
    return merged


def is_general(key: str) -> bool:
    """Whether a key is for every method, and no option of one."""
    return key in _DEFAULTS or key == "preset"


def validate(given: Flat, own: type[Options]) -> Settings:
    """Checked settings from dotted keys. Those that are not general are the method's `own`."""
    if taken := _DEFAULTS.keys() & own.model_fields.keys():
        raise InputError(
            f"The method's options need other names than the settings' {listing(taken)}."
        )
    known = [*_DEFAULTS, *own.model_fields]
    tree: dict[str, Any] = {}
    options = {}
    for key, value in given.items():
        if key not in known:
            raise unknown("setting", key, known)
        if key in _DEFAULTS:
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
        else:
            options[key] = value
    try:
        return Settings(**tree, options=own(**options).model_dump())
    except ValidationError as error:
        raise InputError(f"Bad setting: {explain(error)}.") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        tree = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, "
            "and a path with backslashes needs single ones."
        ) from error
    for key, value in flatten(tree).items():
        if isinstance(value, str) and any(escape in value for escape in "\b\t\n\f\r"):
            raise InputError(
                f"{path}: a backslash in {key} was read as an escape ({value!r}). "
                "Put the value in single quotes."
            )
    return tree


def flat_settings(table: dict[str, Any]) -> Flat:
    return {key.removeprefix("options."): value for key, value in flatten(table).items()}
