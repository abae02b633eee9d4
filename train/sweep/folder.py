"""A sweep's folder: reading it, and adding to it without mixing runs that do not compare."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.core.files import check_output, read_json, require_empty, write_text
from modekit.core.formats import SWEEP_FORMAT
from modekit.train.config.settings import Flat
from modekit.train.models.backbones import small_side
from modekit.train.sweep.records import Job, Record, SweepManifest

SETS = "sets"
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
        return self._with_sizes(_read(SweepManifest, self._manifest))

    def stored(self) -> SweepManifest | None:
        """The plan, or what the records tell of one that was lost. That has no `domains`."""
        if self._manifest.is_file():
            return self.manifest()
        if not self._has_work():
            return None
        records = [_read(Record, path) for path in sorted(self.path.glob("records/*.json"))]
        lost = SweepManifest(
            format=min((record.format for record in records), default=SWEEP_FORMAT),
            defaults=next((record.defaults for record in records if record.defaults), {}),
            domains={},
            data=next((record.data for record in records if record.data), {}),
            variants={r.job.variant: r.settings for r in sorted(records, key=_has_settings)},
            jobs=[record.job for record in records],
        )
        return self._with_sizes(lost)

    def _with_sizes(self, manifest: SweepManifest) -> SweepManifest:
        """Format 1 left the size to each run, and had no default recipe beside that."""
        if manifest.format > 1:
            return manifest
        variants, defaults = dict(manifest.variants), {"size": [96, 96]}
        finished = {job.variant: job for job in manifest.jobs if self.has(job)}
        for name, stored in variants.items():
            if stored and not stored.get("size"):
                side = small_side(stored["backbone"])
                size = (
                    list(self.record(finished[name]).size) if name in finished else [side or 96] * 2
                )
                variants[name], defaults = (
                    stored | {"size": size},
                    defaults if side else {"size": size},
                )
        return manifest.model_copy(update={"variants": variants, "defaults": defaults})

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
        old = old.model_copy(
            update={"domains": old.domains or manifest.domains, "defaults": manifest.defaults}
        )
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
    remedy = "Delete it, and repeat the sweep's command. Finished runs are kept."
    return read_json(path, kind, SWEEP_FORMAT, remedy)


def sweeps_in(path: Path) -> dict[str, SweepFolder]:
    """A sweep over several data sets has a sweep for each."""
    files = sorted(path.glob(f"{SETS}/*/sweep.json"))
    return {file.parent.name: SweepFolder(file.parent) for file in files}
