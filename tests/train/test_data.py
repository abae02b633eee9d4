import gzip
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from modekit.core import Frame, InputError, load_image
from modekit.core.data.dataset import DomainDataset, Entry, Split
from modekit.core.data.index import index_dataset
from modekit.core.loading import KEY
from modekit.train import make_mnist
from modekit.train.config.settings import AugmentSettings
from modekit.train.data import cache
from modekit.train.data.augment import augment
from modekit.train.data.dataset import Dataset
from modekit.train.data.sampler import Sampler
from modekit.train.data.split import choose_validation
from modekit.train.methods.registry import resolve

FRAME = Frame((8, 8))


def validating(entries, seed=0, picture=lambda entry: entry.file, share=0.2):
    dataset = DomainDataset.of(Path(), "", entries)
    bits = [
        np.random.default_rng(list(str(picture(e)).encode())).integers(2**63)
        for e in dataset.entries
    ]
    keys = np.zeros(len(bits), KEY)
    keys["id"] = keys["digest"] = bits
    chosen = choose_validation(dataset, keys, share, seed)
    return {entry for entry, validates in zip(dataset.entries, chosen, strict=True) if validates}


def test_the_split_is_stratified_seeded_and_blind_to_other_domains():
    entries = [Entry(f"{d}{c}{n}", c, d) for d in "abc" for c in "xy" for n in range(20)]
    chosen = validating(entries)
    assert sorted(entry.file[:2] for entry in chosen) == sorted(
        [d + c for d in "abc" for c in "xy"] * 4
    )
    assert validating(entries[40:]) == {entry for entry in chosen if entry.domain != "a"}
    assert validating(entries, seed=1) != chosen


@given(st.lists(st.tuples(*(st.integers(0, n) for n in (1, 1, 30, 25))), min_size=2, max_size=50))
def test_copies_and_groups_stay_on_one_side(rows):
    entries = [
        Entry(f"{n}/{picture}", str(label), str(domain), group=str(group) if group < 8 else "")
        for n, (domain, label, picture, group) in enumerate(rows)
    ]
    chosen = validating(entries, picture=lambda entry: Path(entry.file).name)
    rest = set(entries) - chosen
    assert not {Path(e.file).name for e in chosen} & {Path(e.file).name for e in rest}
    assert not {e.group for e in chosen if e.group} & {e.group for e in rest}
    assert {(e.domain, e.label) for e in rest} == {(e.domain, e.label) for e in entries}


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(16, 40), st.randoms(use_true_random=False))
def test_no_size_name_place_or_order_changes_the_split(tmp_path_factory, seed, size, random):
    pictures = np.random.default_rng(seed).integers(0, 256, (48, 12, 12, 3), np.uint8)

    def split(size, names, classes):
        root = tmp_path_factory.mktemp("split")
        for number, name in enumerate(names):
            folder = root / classes[number % 2] / classes[2 + number // 2 % 2]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pictures[number]).save(folder / f"{name}.png")
        chosen = resolve({"size": size, "seed": seed, "data.validation": 0.3, "data.cache": "off"})
        sources = Dataset(root, chosen.data).sources(chosen)
        return {names.index(int(Path(p).stem)) for p in sources.keys["path"][sources.validation]}

    assert split(8, list(range(48)), "abxy") == split(size, random.sample(range(99), 48), "dcwv")


@pytest.mark.slow
@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(2, 10), st.integers(400, 1500))
def test_a_few_more_images_move_few_of_the_old_ones(seed, domains, classes, count):
    drawn = np.random.default_rng(seed).integers([classes, domains], size=(count * 21 // 20, 2))
    entries = [Entry(f"{seed}/{n}", str(c), str(d)) for n, (c, d) in enumerate(drawn)]
    before, after = (validating(some, seed, share=0.1) for some in (entries[:count], entries))
    assert len(before ^ (after - set(entries[count:]))) < 0.02 * count


def test_official_splits_hold_but_for_copies():
    entries = [
        Entry(f"{n}", "x", "a", Split.TRAIN if n < 7 else Split.VALIDATION) for n in range(10)
    ]
    assert validating(entries) == set(entries[7:])
    assert validating(entries, picture=lambda entry: int(entry.file) % 9) == set(entries[7:9])


LABELS, DOMAINS = np.array([0] * 90 + [1] * 10), np.array([0] * 80 + [1] * 20)


def test_an_epoch_shows_each_image_once_in_any_order_of_asking():
    sampler = Sampler(LABELS, DOMAINS, "none", 10, seed=0)
    batches = [sampler.rows(step).tolist() for step in range(20)]
    assert sorted(np.ravel(batches[:10])) == sorted(np.ravel(batches[10:])) == list(range(100))
    assert set(batches[0]) != set(batches[10])
    assert Sampler(LABELS, DOMAINS, "none", 10, seed=0).rows(13).tolist() == batches[13]


@pytest.mark.parametrize(
    ("balance", "keys", "counts", "weights"),
    [
        ("domains", DOMAINS, [6, 6], [1 / 2, 1 / 2]),
        ("classes", LABELS, [6, 6], [4 / 9, 5 / 9]),
        ("both", DOMAINS + LABELS, [4, 4, 4], [1 / 3, 2 / 3]),
    ],
)
def test_balanced_sampling(balance, keys, counts, weights):
    sampler = Sampler(LABELS, DOMAINS, balance, 12, seed=0)
    assert all(np.bincount(keys[sampler.rows(step)]).tolist() == counts for step in range(30))
    assert sampler.domain_weights == pytest.approx(weights)


def test_each_augmentation_is_a_setting():
    torch.manual_seed(0)
    off = {"crop": "false", "flip": "false", "jitter": "false"}
    images = 0.4 + 0.2 * torch.rand(64, 3, 6, 10)

    def changed(**on):
        return augment(images, AugmentSettings(**off | on))

    assert changed().equal(images)
    mirrored = (changed(flip=True) != images).flatten(1).any(1)
    assert 16 < mirrored.sum() < 48
    assert changed(grey=1).std(1).max() < 1e-6
    turned = changed(hue=0.5)
    torch.testing.assert_close((turned.mean(1), turned.std(1)), (images.mean(1), images.std(1)))
    assert not turned.allclose(images)
    assert (
        0.55 < (gain := changed(jitter=0.4).mean((1, 2, 3)) / 0.5).min() < 0.75 < 1.25 < gain.max()
    )


def test_crops_keep_their_share_of_the_area():
    ramp = torch.linspace(0, 1, 64)
    images = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64)]).expand(200, 2, 64, 64)
    crops = augment(images, AugmentSettings(crop=0.5, flip=False, jitter=0))
    areas = (crops.amax((2, 3)) - crops.amin((2, 3))).prod(1)
    assert 0.48 < areas.min() < 0.55 and areas.max() > 0.95


def test_the_cache_decodes_once_and_notices_changes(put, tmp_path, monkeypatch):
    paths = sorted(map(str, put("a/1.png", "a/2.png", "a/3.png").rglob("*.png")))
    decodings, decode = [], cache._decode
    monkeypatch.setattr(cache, "_decode", lambda *args: decodings.append(1) or decode(*args))

    def load(_=None, folder=tmp_path / "cache"):
        shard = cache.load_shard("a", paths, FRAME, folder)
        assert (shard.pixels == [load_image(path, FRAME) for path in paths]).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load, range(4)))
    assert len(decodings) == 1
    before = Path(paths[0]).stat()
    shutil.copy(paths[1], paths[0])
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    load()
    [stored] = (tmp_path / "cache").rglob("*.pixels")
    os.truncate(stored, 10)
    load()
    assert len(decodings) == 3
    shutil.rmtree(tmp_path / "cache")
    load(folder=cache.cache_folder("off"))
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.fixture
def idx(tmp_path):
    """Bars whose brightness gives away their digit."""
    for part, count in (("train", 2400), ("t10k", 600)):
        digits = np.arange(count, dtype=np.uint8) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[:, 12:16, 2:26] = (100 + digits)[:, None, None]
        for name, array in (("images-idx3", images), ("labels-idx1", digits)):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(head + array.tobytes())
            )
    return tmp_path


def test_colored_mnist(idx):
    with pytest.raises(InputError, match="modekit make"):
        index_dataset(idx)
    made = index_dataset(make_mnist("colored-mnist", "made", mnist=idx))
    centres = np.array([Image.open(made.path(row)).getpixel((14, 14)) for row in range(len(made))])
    assert ((centres.max(1) < 105) == made.labels).mean() == pytest.approx(0.75, abs=0.03)
    for domain, name in enumerate(made.domain_names):
        agrees = (centres.argmax(1) == made.labels)[made.domains == domain]
        assert len(agrees) == 1000 and agrees.mean() == pytest.approx(int(name) / 100, abs=0.04)


def test_rotated_mnist(cli, idx):
    assert cli("make", "rotated-mnist", "--mnist", idx).status == 0
    for angle in range(0, 90, 15):
        y, x = np.nonzero(
            np.asarray(Image.open(next(Path(f"rotated-mnist/{angle}/3").iterdir()))) > 50
        )
        axis = np.linalg.eigh(np.cov(x, -y))[1][:, 1]
        assert np.degrees(np.arctan(axis[1] / axis[0])) == pytest.approx(angle, abs=2)
