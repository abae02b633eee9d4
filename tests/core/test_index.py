import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modekit.core import InputError
from modekit.core.data import dataset
from modekit.core.data.dataset import Split
from modekit.core.data.index import index_dataset


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def fill(root, pattern, domains=("art", "photo"), classes=("cat", "dog"), splits=("",)):
    names = [pattern.format(d=d, c=c, s=s) for d in domains for c in classes for s in splits]
    return touch(root, *names)


def table(found):
    rows = zip(found.entries, found.domains, found.labels, strict=True)
    return {entry.file: (found.domain_names[d], found.classes[c]) for entry, d, c in rows}


@pytest.mark.parametrize(
    "pattern",
    [
        "{d}/{c}/a.jpg",
        "{d}/{c}/a.JPG",
        "unzipped/set/{d}/{c}/a.png",
        "pacs/images/{d}/{c}/a.png",
        "{d}/images/{c}/a.png",
        "{d}/{d}/{c}/a.png",
        "{d}/{c}/burst-{d}-{c}/a.png",
        "{d}/train/{c}/a.png",
        "train/{d}/{c}/a.png",
    ],
)
def test_domains_and_classes_are_found(pattern, tmp_path):
    fill(tmp_path, pattern)
    touch(tmp_path, ".DS_Store", "__MACOSX/art/cat/a.png", "art/cat/._a.jpg", "art/Thumbs.db")
    touch(tmp_path, "photo/.ipynb_checkpoints/a.png", "README.txt")
    expected = {pattern.format(d=d, c=c): (d, c) for d in ("art", "photo") for c in ("cat", "dog")}
    assert table(index_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    "pattern", ["{c}/a.png", "site/{c}/a.png", "{s}/{c}/a.png", "{c}/images/a.png"]
)
def test_class_folders_are_one_domain(pattern, tmp_path):
    found = index_dataset(fill(tmp_path / "site", pattern, splits=("train", "val")))
    assert (found.domain_names, found.classes) == (("site",), ("cat", "dog"))


def test_a_class_may_be_called_train(tmp_path):
    found = index_dataset(fill(tmp_path, "{d}/{c}/a.png", classes=("train", "test", "bus")))
    assert found.classes == ("bus", "test", "train") and not found.splits.any()


def test_vlcs_folders(tmp_path):
    splits = ("train", "crossval", "test", "full")
    found = index_dataset(fill(tmp_path, "{d}/{s}/{c}/a.png", classes="01", splits=splits))
    seen = {(entry.file.split("/")[1], entry.split) for entry in found.entries}
    assert seen == {("train", Split.TRAIN), ("crossval", Split.VALIDATION), ("test", Split.TEST)}
    assert (len(found.for_testing()), len(found.for_training())) == (4, 8)


def test_classes_match_by_name_across_spellings_and_gaps(tmp_path):
    nfd = unicodedata.normalize("NFD", "café")
    touch(tmp_path, "a/ant/1.png", "a/café/1.png", "a/dog/1.png", "a/dog/2.png")
    found = index_dataset(touch(tmp_path, f"b/{nfd}/1.png", "b/Dog/1.png"))
    assert found.classes == ("ant", "café", "dog")
    assert table(found)["b/Dog/1.png"] == ("b", "dog")
    assert found.only(["b"]).classes == ("café", "Dog")


@pytest.mark.parametrize(
    ("images", "lists", "line", "first"),
    [
        ("pacs/images", "pacs/splits/{d}_{s}_kfold.txt", "{d}/{c}/{n}", 1),
        (".", "{d}_{s}.txt", "{d}/{c}/{n}", 0),
        (".", "lists/{d}_{s}.txt", "/home/someone/VLCS/{d}/{c}/{n}", 0),
        (".", "lists/{d}_{s}.txt", "D:\\sets\\{d}\\{c}\\{n}", 5),
    ],
)
def test_split_lists(images, lists, line, first, tmp_path):
    domains = {"Real World": "Real_World", "Art": "Art"}
    for name in ("a b.jpg", "v.jpg", "unlisted.jpg"):
        fill(tmp_path / images, "{d}/{c}/" + name, domains=domains)
    for spelling in domains.values():
        for split, name in (("train", "a b.jpg"), ("val", "v.jpg")):
            rows = [
                f"{line.format(d=spelling, c=c, n=name)} {first + i}"
                for i, c in enumerate(["dog", "cat"])
            ]
            path = touch(tmp_path, lists.format(d=spelling, s=split)) / lists.format(
                d=spelling, s=split
            )
            path.write_bytes("\r\n".join([*rows, "", "x/dog/gone.jpg 0"]).encode("utf-8-sig"))
    found = index_dataset(tmp_path)
    assert (
        found.domain_names == ("Art", "Real World")
        and found.find_domain("realworld") == "Real World"
    )
    assert {(Path(e.file).name, e.split) for e in found.entries} == {
        ("a b.jpg", Split.TRAIN),
        ("v.jpg", Split.VALIDATION),
    }
    assert all(f"/{label}/" in file for file, (_, label) in table(found).items())
    assert {problem.kind for problem in found.problems} == {"unlisted", "missing-file"}
    assert len(index_dataset(tmp_path, lists="none")) == 12


def test_lists_that_lie_apart_from_their_images(tmp_path):
    images = touch(tmp_path / "images", "cat/a.png", "dog/a.png")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/art_train.txt").write_text(f"{images}/cat/a.png 0\n../images/dog/a.png 1\n")
    found = index_dataset(tmp_path / "lists")
    assert sorted(table(found).values()) == [("art", "cat"), ("art", "dog")]
    assert all(Path(found.path(row)).is_file() for row in range(2))


def test_two_sets_of_lists_need_a_choice(tmp_path):
    fill(tmp_path, "{d}/{c}/a.png")
    touch(tmp_path, "splits/art_train.txt", "splits_mini/art_train.txt")
    (tmp_path / "splits_mini/art_train.txt").write_text("art/cat/a.png 0\n")
    with pytest.raises(InputError, match="--lists"):
        index_dataset(tmp_path)
    assert index_dataset(tmp_path, lists="splits_mini").counts().tolist() == [[1, 0], [1, 1]]


def test_an_ambiguous_layout_names_the_option(tmp_path):
    touch(tmp_path, "cat/tom/a.png", "cat/felix/a.png", "dog/rex/a.png")
    with pytest.raises(InputError, match="ambiguous.*--layout classes"):
        index_dataset(tmp_path)
    assert index_dataset(tmp_path, layout="classes").classes == ("cat", "dog")
    assert index_dataset(tmp_path, layout="domains").domain_names == ("cat", "dog")
    assert index_dataset(tmp_path, model_classes=["Cat", "dog"]).classes == ("cat", "dog")


def test_images_without_a_class_are_reported(tmp_path):
    found = index_dataset(touch(fill(tmp_path, "{d}/{c}/a.png"), "new/1.png", "cover.png"))
    assert found.domain_names == ("art", "photo")
    assert [problem.kind for problem in found.problems] == ["unlabelled"] * 2


def test_links_are_followed_and_loops_end(tmp_path):
    root = fill(tmp_path / "set", "{d}/{c}/a.png")
    (root / "linked").symlink_to(touch(tmp_path / "elsewhere", "cat/a.png"))
    for name, target in (("loop", root), ("up", tmp_path), ("self", "self"), ("side", "../dog")):
        (root / "art/cat" / name).symlink_to(target)
    found = index_dataset(root)
    assert found.counts().tolist() == [[1, 1], [1, 0], [1, 1]]
    assert [problem.kind for problem in found.problems] == ["link"] * 3


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="limit of 32 folders"):
        index_dataset(touch(tmp_path / "deep", "d/" * 40 + "a.png"))
    monkeypatch.setattr(dataset, "MAX_CLASSES", 3)
    with pytest.raises(InputError, match="4 classes, and the limit is 3"):
        index_dataset(fill(tmp_path / "wide", "{c}/a.png", classes="abcd"))


def test_group_by(tmp_path):
    touch(tmp_path, "cat/p1_a.png", "cat/p1_b.png", "dog/p2_a.png", "dog/other.png")
    groups = [entry.group for entry in index_dataset(tmp_path, group_by=r"(p\d+)_").entries]
    assert groups == ["p1", "p1", "", "p2"]
    for pattern, cause in (("(", "no regular expression"), ("burst", "matches no path")):
        with pytest.raises(InputError, match=cause):
            index_dataset(tmp_path, group_by=pattern)


NAMES = st.text("abcxyzé0 _=-", min_size=1, max_size=5).filter(lambda name: name == name.strip())


@given(
    domains=st.sets(NAMES.map("D{}".format), min_size=2, max_size=3),
    classes=st.sets(NAMES, min_size=2, max_size=4),
    wrapper=st.sampled_from(["", "zip/", "a/b/"]),
    middle=st.sampled_from(["", "images/", "train/"]),
    gap=st.booleans(),
)
def test_every_image_keeps_its_own_names(domains, classes, wrapper, middle, gap):
    pairs = sorted((d, c) for d in domains for c in classes)[gap:]
    expected = {f"{wrapper}{d}/{middle}{c}/a.png": (d, c) for d, c in pairs}
    with tempfile.TemporaryDirectory() as folder:
        assert table(index_dataset(touch(Path(folder), *expected))) == expected
