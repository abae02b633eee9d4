import sqlite3
from pathlib import Path

import numpy as np
import pytest

from modekit.core import InputError, ModekitError
from modekit.core.loading import digest
from modekit.train.data import vectors
from modekit.train.data.vectors import VectorCache

IMAGES = np.random.default_rng(0).integers(0, 256, (100, 16, 16, 3), np.uint8)
DIGESTS = np.array([digest(image) for image in IMAGES], np.uint64)
FOLDER = Path("cache/vectors")
FILE = FOLDER / "cache.db"


def flat(images):
    return images.reshape(len(images), -1).astype("f4")


def opened(compute=flat, folder=FOLDER):
    return VectorCache("flat", compute, (16, 16), folder)


def test_a_stop_loses_one_batch_at_most():
    def stopping(images):
        if (images[0] == IMAGES[64]).all():
            raise KeyboardInterrupt
        return flat(images)

    with pytest.raises(KeyboardInterrupt):
        opened(stopping)(IMAGES)
    assert opened().missing(DIGESTS) == 36
    np.testing.assert_array_equal(opened()(IMAGES[::-1]), flat(IMAGES[::-1]))
    assert opened().missing(DIGESTS) == 0


def test_a_stale_cache_is_made_anew(caplog):
    opened()(IMAGES)
    np.testing.assert_array_equal(opened(lambda x: 2 * flat(x))(IMAGES), 2 * flat(IMAGES))
    assert "is stale" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"no database" * 100,
        lambda content: content.replace(flat(IMAGES)[7].tobytes(), flat(IMAGES)[8].tobytes()),
        lambda content: content[:-40_000] + bytes(40_000),
    ],
    ids=["cut", "replaced", "one vector", "zeroed end"],
)
def test_damage_never_gives_a_wrong_vector(damage):
    opened()(IMAGES)
    FILE.write_bytes(damage(FILE.read_bytes()))
    np.testing.assert_array_equal(opened()(IMAGES), flat(IMAGES))
    assert opened().missing(DIGESTS) == 0


def test_a_full_disk_is_named_and_keeps_what_was_done(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(vectors._SETTINGS, "sqlite_max_page_count", 60)
        with pytest.raises(ModekitError, match="disk is full.*data.cache=FOLDER") as caught:
            opened()(IMAGES)
    assert isinstance(caught.value.__cause__, sqlite3.Error)
    monkeypatch.setitem(vectors._SETTINGS, "sqlite_max_page_count", 10**6)
    assert 0 < opened().missing(DIGESTS) < 100
    np.testing.assert_array_equal(opened()(IMAGES), flat(IMAGES))


def test_without_a_folder_it_remembers_until_it_ends():
    cache = opened(folder=None)
    np.testing.assert_array_equal(cache(IMAGES), flat(IMAGES))
    assert cache.missing(DIGESTS) == 0 and opened(folder=None).missing(DIGESTS) == 100


def test_nan_is_never_stored():
    with pytest.raises(InputError, match="NaN"):
        opened(lambda images: flat(images) * np.nan)
