"""From a sweep's flags and its file to named variants: a method, with its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from pydantic import Field, ValidationError

from modekit.core.card import Card
from modekit.core.errors import InputError, explain, listing
from modekit.core.files import StrPath
from modekit.core.run import open_run
from modekit.train.config import space
from modekit.train.config.layers import flat_settings, gather, is_general, merge, read_toml
from modekit.train.config.plugins import short_name
from modekit.train.config.settings import Count, Flat, Names, Options, Settings, canonical_name
from modekit.train.fit.parent import inherited_settings
from modekit.train.methods.registry import find_method, is_probe, resolve
from modekit.train.methods.shared.dual import TWIN_SPACE
from modekit.train.models.backbones import small_side
from modekit.train.runs.migrate import lacked_quick_gelu

_BATCH = {"batch_size", "batch_per_domain"}
# A variant that began with the first release's space of its method goes on with that one.
_FIRST_SPACES: dict[str, space.Space] = {
    **dict.fromkeys(("mixstyle", "dsu", "padain"), TWIN_SPACE),
    **{name: {} for name in ("fact", "cirl", "cnsn", "crossgrad", "ddaig")},
}
SPACE_VERSION = "the version of the search space"


class Protocol(Options):
    """The table `[sweep]` of the file."""

    methods: Names | None = None
    targets: Names | None = None
    seeds: int = Field(default=3, ge=1, le=1000)
    draws: Count = Field(default=1, le=1000)
    shared_draws: bool = False
    leave_one_out: bool = False


@dataclass(frozen=True)
class Variant:
    """`fixed` are the keys that the user gave, which no draw changes.

    `space_version` is None for a method's first search space.
    """

    name: str
    fixed: frozenset[str]
    settings: Settings
    space_version: int | None

    def drawn(self, draw: int, seed: int, target: str | None) -> Flat:
        """Draw 0 is the defaults. All methods get the same draw of a setting, which pairs them.

        A probe tunes itself.
        """
        if draw == 0 or is_probe(self.settings):
            return {}
        common = space.DIGITS if small_side(self.settings.backbone) else space.PHOTOS
        fixed = self.fixed | _BATCH if self.fixed & _BATCH else self.fixed
        method = self.settings.method
        own = find_method(method).space_with(self.settings.options)
        if self.space_version is None:
            own = _FIRST_SPACES.get(method, own)
        return {
            key: choose(Random(ascii([key, draw, seed, target])))
            for key, choose in {**common, **own}.items()
            if key not in fixed
        }


def read_variants(
    asked: Mapping[str, Any],
    preset: str | None,
    config: StrPath | None,
    flags: Flat,
    begun: Mapping[str, Flat],
) -> tuple[Protocol, list[Variant]]:
    """Later wins: the preset, the file's own settings, the flags, the variant's table.

    `begun` has the stored settings of the variants that have results. Those keep what they took
    over from a parent.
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
    unused, variants = {key for key in common if not is_general(key)}, {}
    for name in names:
        table = merge(flat_settings(_table(tables.get(name, {}), f"variants.{name}", config)))
        method = canonical_name(str(table.get("method") or common.get("method") or name))
        if name not in tables:
            name, method = short_name(name), canonical_name(name)
        options = find_method(method).Options.model_fields
        unused -= options.keys()
        shared = {key: value for key, value in common.items() if is_general(key) or key in options}
        explicit = merge(shared, table, {"method": method})
        if "target" in explicit:
            raise InputError("A sweep takes --targets, or targets under [sweep], and no target.")
        try:
            given = gather(None, None, explicit)
            stored = begun.get(name, {})
            inherited = {key: stored.get(key, v) for key, v in inherited_settings(given).items()}
            older = stored and "model.quick_gelu" not in stored
            if older and lacked_quick_gelu(stored["backbone"]):
                inherited["model.quick_gelu"] = False
            settings = resolve(merge(inherited, given))
            if settings.init and (card := open_run(settings.init).card()).adapted_to:
                raise adapted_error(card)
            newest = 2 if method in _FIRST_SPACES else None
            version = stored.get(SPACE_VERSION) if stored else newest
            variants[name] = Variant(name, frozenset(explicit), settings, version)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    if unused:
        raise InputError(f"{listing(sorted(unused))}: no setting, nor an option of these methods.")
    return protocol, list(variants.values())


def adapted_error(card: Card) -> InputError:
    return InputError(
        f"A parent or a teacher was adapted to {listing(card.adapted_to)}, and a sweep's table is "
        "of unseen domains. Give one that was not adapted."
    )


def _table(value: object, key: str, config: StrPath | None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{config}: {key} must be a table, as in [{key}], not {value!r:.40}.")
    return value
