"""The record, in a run, of which images it was trained and validated on."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.images import Frame, Pixels
from modekit.core.loading import decode_batches
from modekit.core.run import Run
from modekit.core.scores import Integers
from modekit.train.data.sources import Sources

Record = dict[str, list[Any]]


def record_of(sources: Sources) -> Record:
    dataset = sources.dataset
    return {
        "classes": list(dataset.classes),
        "domain_names": list(dataset.domain_names),
        "files": [entry.file for entry in dataset.entries],
        "labels": dataset.labels.tolist(),
        "domains": dataset.domains.tolist(),
        "digests": [f"{digest:016x}" for digest in sources.digests.tolist()],
        "validation": sources.validation.tolist(),
    }


def differences(old: Record, new: Record) -> list[str]:
    """How the data has changed, in words."""
    before, after = _by_file(old), _by_file(new)
    shared = [file for file in before if file in after]
    changes = {
        "gone or unreadable": [file for file in before if file not in after],
        "new": [file for file in after if file not in before],
        "changed": [file for file in shared if before[file][0] != after[file][0]],
        "relabelled": [file for file in shared if before[file][1] != after[file][1]],
    }
    found = [f"{len(files)} {how} ({listing(files, 3)})" for how, files in changes.items() if files]
    if not found and old["validation"] != new["validation"]:
        found.append("the validation split differs")
    return found


def _by_file(record: Record) -> dict[str, tuple[str, tuple[str, str]]]:
    columns = (record[name] for name in ("files", "digests", "labels", "domains"))
    return {
        file: (digest, (record["classes"][label], record["domain_names"][domain]))
        for file, digest, label, domain in zip(*columns, strict=True)
    }


@dataclass(frozen=True)
class RunImages:
    """The source images of a finished run, read from where they are now."""

    data: Path
    frame: Frame
    files: list[str]
    labels: Integers
    domains: Integers
    training: Integers
    validation: Integers

    @classmethod
    def of(cls, run: Run, data: StrPath | None = None) -> "RunImages":
        """`data` is the data set's new place, if it has moved."""
        record = run.read(Run.SPLIT)
        validation = np.array(record["validation"])
        return cls(
            data=Path(run.manifest()["data"] if data is None else data),
            frame=run.card().frame,
            files=record["files"],
            labels=np.array(record["labels"]),
            domains=np.array(record["domains"]),
            training=np.setdiff1d(np.arange(len(record["files"])), validation),
            validation=validation,
        )

    @property
    def present(self) -> bool:
        return Path(next(self._paths(self.validation))).is_file()

    def batches(self, rows: Integers) -> Iterator[Pixels]:
        for batch in decode_batches(self._paths(rows), self.frame):
            if failure := next(iter(batch.failures.values()), None):
                raise InputError(
                    f"The run's image {failure.path} cannot be read: {failure.message}. "
                    "If the data set has moved, name its new place with --data."
                )
            yield batch.images

    def pixels(self, rows: Integers) -> Pixels:
        return np.concatenate(list(self.batches(rows)))

    def _paths(self, rows: Integers) -> Iterator[str]:
        root = self.data.parent if self.data.is_file() else self.data
        return (str(root / self.files[row]) for row in rows)
