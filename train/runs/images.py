"""The record, in a run, of which images it was trained and validated on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.images import Frame, ImageError, Pixels
from modekit.core.loading import decode_batches, digest, to_hex
from modekit.core.run import Run, SplitRecord
from modekit.core.scores import Integers
from modekit.train.data.sources import Sources


def record_of(sources: Sources) -> SplitRecord:
    dataset = sources.dataset
    return SplitRecord.model_construct(
        classes=list(dataset.classes),
        domain_names=list(dataset.domain_names),
        files=[entry.file for entry in dataset.entries],
        labels=dataset.labels.tolist(),
        domains=dataset.domains.tolist(),
        digests=to_hex(sources.digests),
        validation=sources.validation.tolist(),
        ids=to_hex(sources.keys["id"]),
    )


def differences(old: SplitRecord, new: SplitRecord) -> list[str]:
    """How the data has changed, in words."""
    before, after = _by_file(old), _by_file(new)
    shared = [file for file in before if file in after]
    changes = {
        "gone or unreadable": [file for file in before if file not in after],
        "new": [file for file in after if file not in before],
        "changed": [file for file in shared if before[file][0] != after[file][0]],
        "relabelled": [file for file in shared if before[file][1] != after[file][1]],
    }
    return [f"{len(files)} {how} ({listing(files, 3)})" for how, files in changes.items() if files]


def _by_file(record: SplitRecord) -> dict[str, tuple[str, tuple[str, str]]]:
    columns = record.files, record.digests, record.labels, record.domains
    return {
        file: (digest, (record.classes[label], record.domain_names[domain]))
        for file, digest, label, domain in zip(*columns, strict=True)
    }


class RunImages:
    """The source images of a finished run. `training` and `validation` are the rows still there.

    `data` is the data set's new place, if it has moved.
    """

    def __init__(self, run: Run, frame: Frame, data: StrPath | None = None) -> None:
        record = run.split()
        self.data = Path(run.manifest().data if data is None else data)
        self.labels, self.domains = np.array(record.labels), np.array(record.domains)
        self.paths = run.paths(record.files, data)
        self._frame, self._digests, self._warned = frame, record.digests, False
        self.rows = np.flatnonzero([Path(path).is_file() for path in self.paths])
        self.validation = np.intersect1d(self.rows, record.validation)
        self.training = np.setdiff1d(self.rows, self.validation)
        if self.present and (gone := len(self.paths) - len(self.rows)):
            log.warning("%d of the run's %d images are gone", gone, len(self.paths))

    @property
    def present(self) -> bool:
        return bool(len(self.validation) and len(self.training))

    def required(self) -> Self:
        if not self.present:
            raise InputError(
                f"This needs the run's images, such as {self.paths[0]}, and they are not there. "
                "Name the data set's new place with --data."
            )
        return self

    def batches(self, rows: Integers) -> Iterator[Pixels]:
        expected = (int(self._digests[row], 16) for row in rows)
        for batch in decode_batches((self.paths[row] for row in rows), self._frame):
            if failure := next(iter(batch.failures.values()), None):
                raise ImageError(failure.path, f"{failure.message}. Restore it, or delete it.")
            for path, image in zip(batch.paths, batch.images, strict=True):
                if digest(image) != next(expected) and not self._warned:
                    log.warning("Some images differ from those of the training, such as %s", path)
                    self._warned = True
            yield batch.images

    def pixels(self, rows: Integers) -> Pixels:
        return np.concatenate(list(self.batches(rows)))
