"""From a sweep's flags and its file to named variants: a method, with its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from pydantic import Field, ValidationError

from modekit.core.errors import InputError, explain, listing
from modekit.core.files import StrPath
from modekit.train.auto.recipes import recipes_for
from modekit.train.auto.run import reached_settings
from modekit.train.config.layers import (
    flat_settings,
    is_general,
    merge,
    named_default,
    presets,
    read_toml,
    without_default_recipe,
)
from modekit.train.config.plugins import short_name
from modekit.train.config.settings import Count, Flat, Names, Options, Settings, canonical_name
from modekit.train.config.space import Space
from modekit.train.fit.recipe import configure, default_recipe
from modekit.train.fit.trial import learner_for
from modekit.train.methods.registry import (
    DEFAULT_METHOD,
    PROBE,
    as_compared,
    on_one_backbone,
    taken_by,
)
from modekit.train.runs.migrate import lacked_quick_gelu

AUTO = "auto"
_KEPT = ("fit", "families")  # their defaults differ between releases, and are in no recipe
_OF_A_RECIPE = ("size", "optimizer.lr", "share", "beta")
_BATCH = {"batch_size", "batch_per_domain"}


class Protocol(Options):
    """The table `[sweep]` of the file."""

    methods: Names | None = None
    targets: Names | None = None
    seeds: int = Field(default=3, ge=1, le=1000)
    draws: Count = Field(default=1, le=1000)
    shared_draws: bool = False
    leave_one_out: bool = False
    every_checkpoint: bool = False


@dataclass(frozen=True)
class Variant:
    """`given` is what its trials get, and `stored` what the plan keeps. `space` is what is drawn.

    For `auto`, the `settings` are those of its first candidate.
    """

    name: str
    given: Flat
    stored: Flat
    settings: Settings
    space: Space

    def drawn(self, draw: int, seed: int, target: str | None) -> Flat:
        """Draw 0 is the defaults. All methods get the same draw of a setting, which pairs them."""
        pairs = self.space.items() if draw else ()
        return {key: choose(Random(ascii([key, draw, seed, target]))) for key, choose in pairs}


def read_variants(
    asked: Mapping[str, Any],
    preset: str | None,
    config: StrPath | None,
    flags: Flat,
    begun: Mapping[str, Flat],
    defaults: Flat | None,
    gpus: bool,
) -> tuple[Protocol, list[Variant], Flat]:
    """Later wins: the preset, the file's own settings, the flags, the variant's table.

    `begun` has the stored settings of the variants that have results. Without the `defaults` of a
    sweep that has begun, it takes and returns those for this machine, or for a cluster's `gpus`.
    """
    tree = read_toml(Path(config)) if config else {}
    own, tables = (_table(tree.pop(key, {}), key, config) for key in ("sweep", "variants"))
    try:
        protocol = Protocol(**{key.replace("-", "_"): v for key, v in own.items()} | dict(asked))
    except ValidationError as error:
        known = listing(Protocol.model_fields)
        raise InputError(f"Bad sweep: {explain(error)}. Its keys are: {known}.") from error
    if not (names := protocol.methods or list(tables)):
        raise InputError("Name some --methods, or give a --config with [variants.NAME] tables.")

    common = merge(flat_settings(tree), flags, {"preset": preset} if preset else {})
    tables = {n: merge(flat_settings(_table(tables[n], f"variants.{n}", config))) for n in tables}
    methods = [_method_of(name, tables.get(name), common) for name in names]
    compared = [method for method in methods if method != AUTO]
    if defaults is None:
        named = named_default(common) or ("gpu" if gpus else None)
        defaults = on_one_backbone(default_recipe(common.get("device", "auto"), named), compared)
    unused, variants = {key for key in common if not is_general(key)}, {}
    for written, method in zip(names, methods, strict=True):
        name, table = written if written in tables else short_name(written), tables.get(written, {})
        shared = _taken_by(method, common)
        unused -= shared.keys()
        if "target" in (given := merge(shared, table, {"method": method})):
            raise InputError("A sweep takes --targets, or targets under [sweep], and no target.")
        try:
            variants[name] = _variant(name, given, begun, defaults)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    for name in tables.keys() - set(names):  # the file's options may be for the variants left out
        if of_the_file := unused - flags.keys():
            unused -= of_the_file & _taken_by(_method_of(name, tables[name], common), common).keys()
    if unused:
        raise InputError(f"{listing(sorted(unused))}: no setting, nor an option of these methods.")
    return protocol, list(variants.values()), defaults


def _method_of(name: str, table: Flat | None, common: Flat) -> str:
    """A name without a table is a method's."""
    named = None if table is None else table.get("method") or common.get("method")
    return canonical_name(str(named or name))


def _taken_by(method: str, common: Flat) -> Flat:
    methods = [DEFAULT_METHOD, PROBE] if method == AUTO else [method]
    return merge(*(taken_by(each, common) for each in methods))


def _variant(name: str, given: Flat, begun: Mapping[str, Flat], defaults: Flat) -> Variant:
    if given["method"] == AUTO:
        recipes = recipes_for(given | {"method": None}, {})
        return Variant(
            name, given, reached_settings(recipes) | {"method": AUTO}, recipes[0].settings, {}
        )
    stored = begun.get(name, {})
    if stored and "model.quick_gelu" not in stored and lacked_quick_gelu(stored["backbone"]):
        given = {"model.quick_gelu": False} | given
    if stored:
        own = without_default_recipe(given)
        kept = _KEPT if own == given else (*_KEPT, *_OF_A_RECIPE)
        given = merge({key: stored[key] for key in kept if key in stored}, own)
    elif named := named_default(given):
        defaults = presets()[named] | {k: v for k, v in defaults.items() if k.endswith(".methods")}
    settings = configure(given, as_compared(defaults, given["method"]), begun, name)
    fixed = set(given)
    fixed |= _BATCH if fixed & _BATCH else set()
    space = {key: draw for key, draw in learner_for(settings).space().items() if key not in fixed}
    return Variant(name, settings.flat(), settings.flat(), settings, space)


def _table(value: object, key: str, config: StrPath | None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{config}: {key} must be a table, as in [{key}], not {value!r:.40}.")
    return value
