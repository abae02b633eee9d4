"""What a sweep stores: its plan, and a small record of each finished run."""

import hashlib
import re
from typing import Any

from pydantic import BaseModel, ConfigDict

from modekit.core.errors import InputError, listing
from modekit.core.formats import SWEEP_FORMAT
from modekit.train.config.compare import changed_settings
from modekit.train.config.settings import DataSettings, Flat
from modekit.train.fit.target import Checkpoint

# For sweeps from before a setting existed.
_DATA_DEFAULTS = {f"data.{key}": value for key, value in DataSettings()}


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Job(_Stored):
    """One run. With `held_out`, it only serves to select: that source takes the target's place."""

    variant: str
    target: str
    seed: int
    draw: int = 0
    held_out: str | None = None

    @property
    def name(self) -> str:
        name = f"{_slug(self.variant)}_{_slug(self.target)}_seed{self.seed}_draw{self.draw}"
        return name if self.held_out is None else f"{name}_without_{_slug(self.held_out)}"


class Record(_Stored):
    """`settings`, `data` and `defaults` repeat the plan's, so that a lost one is made again."""

    format: int = SWEEP_FORMAT
    job: Job
    drawn: dict[str, Any]
    sources: list[str]
    size: tuple[int, int]
    steps: int
    kept_step: int
    target_accuracy: float
    seconds_per_step: float
    seconds: float
    hardware: str
    checkpoints: list[Checkpoint]
    settings: dict[str, Any] = {}
    data: dict[str, str] = {}
    defaults: Flat = {}


class SweepManifest(_Stored):
    """`domains` counts the images, and `variants` holds the settings that each one's runs share.

    `data` has a digest of each domain, which an early sweep of format 1 lacks. `defaults` is the
    default recipe with which it began, and which variants that are added later get too.
    """

    format: int = SWEEP_FORMAT
    domains: dict[str, int]
    data: dict[str, str] = {}
    defaults: Flat = {}
    variants: dict[str, dict[str, Any]]
    jobs: list[Job]

    def data_change(self, other: "SweepManifest") -> str | None:
        if other.domains != self.domains:
            old, new = (listing(f"{k} {n}" for k, n in p.domains.items()) for p in (self, other))
            return f"It had {old} images, and has {new}"
        if self.data and other.data and (names := changed_domains(self.data, other.data)):
            return f"The images, labels or splits of {listing(names)} have changed"
        return None

    def setting_changes(self, other: "SweepManifest", variant: str) -> list[str]:
        old, new = self.variants.get(variant), other.variants.get(variant)
        return changed_settings(_DATA_DEFAULTS | old, _DATA_DEFAULTS | new) if old and new else []

    def joined(self, other: "SweepManifest", where: object) -> "SweepManifest":
        if change := self.data_change(other):
            raise other_data(where, change)
        for name in self.variants:
            if changes := self.setting_changes(other, name):
                raise InputError(
                    f"{where}: {name} has runs with other settings: {'; '.join(changes)}. "
                    "Give the new variant another name, or the sweep another folder."
                )
        jobs = list(dict.fromkeys([*self.jobs, *other.jobs]))
        data, variants = self.data or other.data, self.variants | other.variants
        joined = {"data": data, "variants": variants, "jobs": jobs}
        return self.model_copy(update=joined | {"format": SWEEP_FORMAT})


def changed_domains(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def other_data(where: object, change: str) -> InputError:
    return InputError(
        f"{where}: the data set differs. {change}. Runs on different data cannot share a table: "
        "restore the data, or sweep into another folder."
    )


def _slug(name: str) -> str:
    """Part of a file name, which no other name shares on any file system."""
    plain = re.sub(r"[^a-z0-9+-]", "-", name.lower())[:40]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
    return plain if plain == name else f"{plain}.{digest}"
