"""How two sets of settings differ."""

from modekit.core.errors import InputError
from modekit.train.config.plugins import short_name
from modekit.train.config.settings import Flat

CODE_KEYS = ("method", "mechanism")
# The layout only says how to find the images, which are compared themselves.
_MAY_CHANGE = ("device", "data.cache", "data.layout", "tensorboard")


def require_same(run: object, old: Flat, new: Flat) -> None:
    if changes := changed_settings(old, new):
        raise InputError(
            f"Cannot resume {run} with other settings: {'; '.join(changes)}. "
            "Leave them out, or start a new run."
        )


def changed_settings(old: Flat, new: Flat) -> list[str]:
    """In words, how the settings that both have differ, where that would change the result."""
    old, new = ({**s, **{k: short_name(s[k]) for k in CODE_KEYS if s.get(k)}} for s in (old, new))
    return [
        f"{key} was {old[key]}, and is now {new[key]}"
        for key in old
        if key in new and key not in _MAY_CHANGE and old[key] != new[key]
    ]
