"""The one place where what a user asked for becomes a new run's settings."""

from collections.abc import Mapping

from modekit.core.run import open_run
from modekit.train.config.layers import (
    is_general,
    merge,
    named_default,
    presets,
    with_preset,
    without_default_recipe,
)
from modekit.train.config.settings import Flat, OptimizerSettings, Settings, canonical_name
from modekit.train.hardware.devices import choose_device
from modekit.train.methods.registry import DEFAULT_METHOD, METHODS, find_method, resolve
from modekit.train.runs.load import stored_settings

_LR_FACTOR = 0.1
_OF_THE_NETWORK = (
    *("backbone", "size", "fit", "interpolation", "data.pixel_range"),
    *("model.quick_gelu", "model.blueprint"),
)
_INHERITED = (*_OF_THE_NETWORK, "model.dropout", "model.freeze_", "augment.")


def configure(
    given: Flat,
    defaults: Flat | None = None,
    begun: Mapping[str, Flat] = {},
    name: str = "",
    mechanism: bool = False,
) -> Settings:
    """Later wins: the `defaults`, by default the device's; a parent; the preset; all else `given`.

    In a sweep, `begun` has its stored variants. The one called `name` keeps what it inherited.
    `mechanism` says that one is passed from Python.
    """
    parent = stored_settings(open_run(given["init"])) if given.get("init") else None
    method = parent.method if parent and parent.method in METHODS else DEFAULT_METHOD
    if (mechanism or given.get("mechanism")) and not find_method(method).takes_mechanism:
        method = "mode-f"  # the default method has no mechanism to replace
    stored = begun.get(name, {})
    given = {"method": method} | with_preset(
        given, method, stored, [each.get("backbone", "") for each in begun.values()]
    )
    inherited = inherited_settings(parent, given) if parent else {}
    kept = {key: stored.get(key, value) for key, value in inherited.items()}
    asked = merge(kept, without_default_recipe(given))
    if defaults is None:
        defaults = default_recipe(resolve(asked).device, named_default(given))
    return resolve(asked, defaults)


def default_recipe(device: str, named: str | None = None) -> Flat:
    return presets()[named or ("gpu" if choose_device(device).type == "cuda" else "cpu")]


def inherited_settings(parent: Settings, given: Flat) -> Flat:
    """What `--init` takes over. The options come too, if the method is the parent's."""
    general = {key: value for key, value in parent.flat().items() if is_general(key)}
    inherited = {key: value for key, value in general.items() if key.startswith(_INHERITED)}
    if "optimizer.lr" not in given:
        inherited |= _gentler_optimizer(parent, given.get("optimizer.name"))
    if (method := canonical_name(str(given["method"]))) == parent.method:
        return _without_findings(inherited | parent.options)
    changed = find_method(method).defaults
    return _without_findings(
        {key: v for key, v in inherited.items() if key not in changed or key in _OF_THE_NETWORK}
    )


def _without_findings(inherited: Flat) -> Flat:
    """What the parent's sources allowed is tested again, as the new ones may have other classes."""
    allowed = {
        "augment.flip": inherited.get("augment.flip") is True,
        "augment.keep_colour": inherited.get("augment.keep_colour") is False,
        "geometry": bool(inherited.get("geometry")),
    }
    kept = {key: value for key, value in inherited.items() if not allowed.get(key)}
    return kept | ({"stain": "auto"} if kept.get("stain") == 1 else {})  # ResNet's default is 0


def _gentler_optimizer(parent: Settings, name: str | None) -> Flat:
    if name not in (None, parent.optimizer.name):  # the parent's learning rate says nothing
        return {"optimizer.lr": _LR_FACTOR * OptimizerSettings().lr}
    kept = parent.optimizer.model_dump(
        include={"name", "lr", "weight_decay", "backbone_factor", "layer_decay"}
    )
    if not parent.init:  # a chain of runs is slowed once
        kept["lr"] = float(f"{_LR_FACTOR * kept['lr']:.6g}")
    return {f"optimizer.{key}": value for key, value in kept.items()}
