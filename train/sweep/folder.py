"""A sweep's folder: reading it, and adding to it without mixing runs that do not compare."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from modekit.core.console import log
from modekit.core.errors import InputError, explain
from modekit.core.files import check_output, require_empty, write_text
from modekit.core.formats import SWEEP_FORMAT, check_format
from modekit.train.config.settings import Flat
from modekit.train.sweep.records import Job, Record, SweepManifest

_JOB = "*_seed*_draw*"
Stored = TypeVar("Stored", Record, SweepManifest)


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
            remedy = " Repeat the sweep's command to make it again." * self._has_work()
            raise InputError(f"{self.path} is not a sweep: it has no sweep.json.{remedy}")
        return _read(SweepManifest, self._manifest)

    def stored(self) -> SweepManifest | None:
        """The plan, or what the records tell of one that was lost. That has no `domains`."""
        if self._manifest.is_file():
            return self.manifest()
        if not self._has_work():
            return None
        records = [_read(Record, path) for path in sorted(self.path.glob("records/*.json"))]
        return SweepManifest(
            domains={},
            data=next((record.data for record in records if record.data), {}),
            variants={r.job.variant: r.settings for r in sorted(records, key=_has_settings)},
            jobs=[record.job for record in records],
        )

    def begun(self) -> dict[str, Flat]:
        """The settings of the variants that have finished a run."""
        stored = self.stored()
        if stored is None:
            return {}
        return {job.variant: stored.variants[job.variant] for job in stored.jobs if self.has(job)}

    def extended(self, manifest: SweepManifest) -> tuple[SweepManifest, list[Job]]:
        """The stored plan with this one, and the stored jobs that it outdates.

        A variant that has finished no run may change, and so may the data while none has.
        """
        old, fixed = self.stored(), self.begun()
        if old is None:
            require_empty(self.path)
            return manifest, []
        old = old.model_copy(update={"domains": old.domains or manifest.domains})
        if not fixed and old.data_change(manifest):
            return manifest, old.jobs
        kept = {
            name: settings
            for name, settings in old.variants.items()
            if name in fixed or not old.setting_changes(manifest, name)
        }
        jobs = [job for job in old.jobs if job.variant in kept]
        joined = old.model_copy(update={"variants": kept, "jobs": jobs}).joined(manifest, self.path)
        return joined, [job for job in old.jobs if job.variant not in kept]

    def extend(self, manifest: SweepManifest) -> None:
        check_output(self._manifest)
        with FileLock(self.path / ".lock"):  # the shards of a job array start together
            joined, outdated = self.extended(manifest)
            for job in outdated:
                self.set_aside(job)
            write_text(self._manifest, joined.model_dump_json(indent=1) + "\n")

    def set_aside(self, job: Job) -> None:
        """Move a job's run out of the way of one with other settings or data."""
        run = self.run(job)
        if not run.is_dir():
            return
        try:
            with FileLock(run / ".lock", blocking=False):
                pass
        except Timeout:
            raise InputError(f"{run} is being trained with other settings or data.") from None
        places = (self.path / "replaced" / f"{job.name}.{number}" for number in count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        run.rename(place)
        log.info("%s had other settings or data, and is now %s", run, place)

    def _has_work(self) -> bool:
        patterns = (f"records/{_JOB}.json", f"logs/{_JOB}.log")
        return any(any(self.path.glob(pattern)) for pattern in patterns)

    @property
    def _manifest(self) -> Path:
        return self.path / "sweep.json"

    def _record(self, job: Job) -> Path:
        return self.path / "records" / f"{job.name}.json"


def _has_settings(record: Record) -> bool:
    return bool(record.settings)


def _read(kind: type[Stored], path: Path) -> Stored:
    try:
        document = json.loads(path.read_bytes())
        check_format(document["format"], SWEEP_FORMAT, path)
        return kind.model_validate(document)
    except (ValueError, KeyError, TypeError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else repr(error)
        raise InputError(
            f"{path} is damaged: {cause}. Delete it, and repeat the sweep's command. "
            "Finished runs are kept."
        ) from error
