"""A sweep's folder: what was planned, and a small record of each finished run."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from modekit.core.errors import InputError, explain, listing
from modekit.core.files import check_output, read_text, require_empty, write_text
from modekit.core.formats import SWEEP_FORMAT, check_format
from modekit.train.config.compare import changed_settings
from modekit.train.config.settings import Flat


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


Stored = TypeVar("Stored", bound=_Stored)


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


class Checkpoint(_Stored):
    """`validation` weighs the sources equally. The others are on the target's 80% and 20%."""

    step: int
    validation: float
    reported: float
    oracle: float


class Record(_Stored):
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


class SweepManifest(_Stored):
    """`domains` counts the images, and `variants` holds the settings that each one's runs share."""

    format: int = SWEEP_FORMAT
    domains: dict[str, int]
    variants: dict[str, dict[str, Any]]
    jobs: list[Job]

    def joined(self, other: "SweepManifest", where: object) -> "SweepManifest":
        if other.domains != self.domains:
            old, new = (listing(f"{k} {n}" for k, n in p.domains.items()) for p in (self, other))
            raise InputError(f"{where}: the data set differs. It had {old} images, and has {new}.")
        for name in self.variants.keys() & other.variants.keys():
            if changes := changed_settings(self.variants[name], other.variants[name]):
                raise InputError(
                    f"{where}: {name} has runs with other settings: {'; '.join(changes)}. "
                    "Give the new variant another name, or the sweep another folder."
                )
        jobs = list(dict.fromkeys([*self.jobs, *other.jobs]))
        return SweepManifest(
            domains=self.domains, variants=self.variants | other.variants, jobs=jobs
        )


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    def run(self, job: Job) -> Path:
        return self.path / "runs" / job.name

    def log(self, job: Job) -> Path:
        return self.path / "logs" / f"{job.name}.log"

    def has(self, job: Job) -> bool:
        return self._record(job).is_file()

    def record(self, job: Job) -> Record:
        return _read(Record, self._record(job))

    def write(self, record: Record) -> None:
        write_text(self._record(record.job), record.model_dump_json() + "\n")

    def manifest(self) -> SweepManifest:
        if not self._manifest.is_file():
            raise InputError(f"{self.path} is not a sweep: it has no {self._manifest.name}.")
        return _read(SweepManifest, self._manifest)

    def begun(self) -> dict[str, Flat]:
        """The settings of the variants that have finished a run."""
        if not self._manifest.is_file():
            return {}
        stored = self.manifest()
        return {job.variant: stored.variants[job.variant] for job in stored.jobs if self.has(job)}

    def extended(self, manifest: SweepManifest) -> SweepManifest:
        """The stored manifest with this one. A variant that has finished no run may be replaced."""
        if not self._manifest.is_file():
            require_empty(self.path)
            return manifest
        old = self.manifest()
        fixed = self.begun()
        kept = {k: v for k, v in old.variants.items() if k in fixed or k not in manifest.variants}
        return old.model_copy(update={"variants": kept}).joined(manifest, self.path)

    def extend(self, manifest: SweepManifest) -> None:
        check_output(self._manifest)
        with FileLock(self.path / ".lock"):  # the shards of a job array start together
            write_text(self._manifest, self.extended(manifest).model_dump_json(indent=1) + "\n")

    @property
    def _manifest(self) -> Path:
        return self.path / "sweep.json"

    def _record(self, job: Job) -> Path:
        return self.path / "records" / f"{job.name}.json"


def _read(kind: type[Stored], path: Path) -> Stored:
    try:
        document = json.loads(read_text(path))
        check_format(document["format"], SWEEP_FORMAT, path)
        return kind.model_validate(document)
    except (ValueError, KeyError, TypeError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else repr(error)
        raise InputError(f"{path} is damaged: {cause}. Delete it, and sweep again.") from error


def _slug(name: str) -> str:
    """Part of a file name, which no other name shares on any file system."""
    plain = re.sub(r"[^a-z0-9+-]", "-", name.lower())[:40]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
    return plain if plain == name else f"{plain}.{digest}"
