"""Data sets as the usual tools write them, and as people leave them."""

import io
import json
import os
import random
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from modekit.core import InputError, check
from modekit.core.data.index import index_dataset

PETS = ("cat", "dog")


def lay(files, root="data"):
    """Each file's text, or None for an image, which indexing does not decode."""
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text or "")
    return Path(root)


def images(*names):
    return dict.fromkeys(names)


def classes(*homes, names=PETS):
    return images(*(f"{home}/{name}/{n}.png" for home in homes for name in names for n in "12"))


def rows(found):
    return {entry.file: f"{entry.label} {entry.split}".strip() for entry in found.entries}


def said(found):
    return "\n".join(f"{p.kind}: {p.path}: {p.message}" for p in found.problems)


SPLIT = images("train/a.jpg", "train/b.jpg", "test/a.jpg")
SPLIT_ROWS = {"train/a.jpg": "cat train", "train/b.jpg": "dog train", "test/a.jpg": "dog test"}
SPLIT_TABLES = {
    "roboflow": {
        "train/_classes.csv": "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1\n",
        "test/_classes.csv": "filename, cat, dog, Unlabeled\na.jpg, 0, 1, 0\n",
        "README.roboflow.txt": "Three images.",
    },
    "hugging face": {
        "train/metadata.csv": "file_name,label\na.jpg,cat\nb.jpg,dog\n",
        "test/metadata.jsonl": '{"file_name": "a.jpg", "label": "dog"}\n',
    },
    "hugging face, one table": {
        "metadata.csv": "file_name,label\ntrain/a.jpg,cat\ntrain/b.jpg,dog\ntest/a.jpg,dog\n"
    },
    "kaggle": {
        "Training_set.csv": ",image_id,Class\n0,a,cat\n1,b,dog\n",
        "Testing_set.csv": ",image_id,Class\n0,a,dog\n",
    },
    "standard columns": {
        "train.csv": "path,label\ntrain/a.jpg,cat\ntrain/b.jpg,dog\n",
        "test.csv": "path,label\ntest/a.jpg,dog\n",
    },
    "another machine's paths": {
        "meta/all.tsv": "filepaths\tlabels\tdata set\nC:\\x\\train\\a.jpg\tcat\ttrain\n"
        "C:\\x\\train\\b.JPG\tdog\ttrain\nC:\\x\\test\\a.jpg\tdog\ttest\n"
    },
}


@pytest.mark.parametrize("tool", SPLIT_TABLES)
def test_tables_of_splits(tool):
    found = index_dataset(lay(SPLIT | SPLIT_TABLES[tool]))
    assert (rows(found), found.domain_names, said(found)) == (SPLIT_ROWS, ("data",), "")


def task(image, choice):
    result = [{"value": {"choices": [choice]}}]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": result}]}


UPLOADED, LOCAL = "/data/upload/7/0a1b2c3d-1.jpg", "/data/local-files/?d=batch2/b%20c.jpg"
FLAT_TABLES = {
    "a.csv": f"id,image,choice,lead_time\n1,{UPLOADED},cat,2.5\n2,{LOCAL},dog,1\n",
    "b.json": json.dumps([task(UPLOADED, "cat"), task(LOCAL, "dog")]),
    "c.json": json.dumps([{"image": UPLOADED, "choice": "cat"}, {"image": LOCAL, "choice": "dog"}]),
    "d.csv": "path,label,annotator_confidence\nbatch1/1.jpg,cat,0.9\nbatch2/b c.jpg,dog,1\n",
    "e.csv": "Our pets, May\n\nFile name;Category\n1;cat\nb c;dog\n",
    "f.csv": "image,cat,dog\n1,1.0,0.0\nb c,0.0,1.0\n",
    "numpy.csv": "image,cat,dog\n1,1.00e+00,0.00e+00\nb c,0.00e+00,1.00e+00\n",
    "g.jsonl": '{"img": "1.jpg", "labels": ["cat"]}\n\n{"img": "b c.jpg", "labels": ["dog"]}',
}


@pytest.mark.parametrize("name", FLAT_TABLES)
def test_a_table_labels_batches(name):
    root = lay(images("batch1/1.jpg", "batch2/b c.jpg") | {name: FLAT_TABLES[name]})
    for data in (root, root / name):
        found = index_dataset(data)
        assert (rows(found), said(found)) == ({"batch1/1.jpg": "cat", "batch2/b c.jpg": "dog"}, "")


def test_a_competition_is_read_without_its_sample_submission():
    tables = {"train_labels.csv": "id,label\na,0\nb,1\n", "sample_submission.csv": "id,label\nc,0"}
    found = index_dataset(lay(images("train/a.tif", "train/b.tif", "test/c.tif") | tables))
    assert rows(found) == {"train/a.tif": "0 train", "train/b.tif": "1 train"}
    assert "unlisted: data/test: 1 images" in said(found) and "submission.csv: not" in said(found)


def test_whole_numbers_are_one_label_however_they_are_stored():
    lines = '{"file": "a.png", "label": 1}\n{"file": "b.png", "label": 1.0}'
    assert index_dataset(lay(images("a.png", "b.png") | {"t.jsonl": lines})).classes == ("1",)


def test_a_table_in_each_site_gives_the_domains():
    tables = {f"{site}/labels.csv": "file,label\na.png,cat\n" for site in ("north", "south")}
    found = index_dataset(lay(images("north/a.png", "south/a.png") | tables))
    assert (found.domain_names, found.classes) == (("north", "south"), ("cat",))


def test_unknown_columns_are_shown_and_can_be_named(cli, put):
    table = "scan,finding,ward\nbatch1/a.png,cat,A\nbatch2/b.png,dog,B\n"
    lay({"notes.csv": table}, put("batch1/a.png", "batch2/b.png"))
    refused = cli("check", "data")
    assert refused.status == 2
    assert "notes.csv" in refused.err and "scan, finding, ward" in refused.err
    assert "--columns path=scan,label=NAME" in refused.err
    named = cli("check", "data", "--columns", "path=scan,label=finding,domain=ward", "--json")
    assert named.json["counts"] == {"A": {"cat": 1, "dog": 0}, "B": {"cat": 0, "dog": 1}}


def test_an_encoding_is_asked_for_and_taken():
    root = lay(images("images/a.png", "images/b.png"))
    for header, encoding in (("path;label", "cp1252"), ("file;class", "utf-16")):
        text = f"{header}\nimages/a.png;fêlé\nimages/b.png;sain\n"
        (root / "labels.csv").write_text(text, encoding)
        with pytest.raises(InputError, match="--encoding"):
            index_dataset(root)
        assert index_dataset(root, encoding=encoding).classes == ("fêlé", "sain")
    with pytest.raises(InputError, match="--encoding hex is unknown"):
        index_dataset(root, encoding="hex")


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"t.csv": "train/a.jpg,cat\ntrain/b.jpg,dog\n"}, "has no header"),
        ({"t.csv": "id,label\na,cat\nb,dog\n"}, "'a' could be test/a.jpg, train/a.jpg"),
        ({"t.csv": "file,class,target\nb.jpg,cat,1\n"}, "Which column.*file, class, target"),
        ({"t.csv": "file,cat,dog\nb.jpg,1,1\n"}, "Which column"),
        ({"t.csv": "file,cat,dog,remark\nb.jpg,1,0,blurred\n"}, r"label=cat\+dog"),
        ({"t.jsonl": '{"file": "b.jpg", "label": ["cat", "dog"]}'}, "line 1: the label.*is a list"),
        ({"t.jsonl": '{"file": "b.jpg", "label": "cat"}\n{"file'}, "t.jsonl, line 2"),
        ({"t.xlsx": ""}, "t.xlsx is damaged"),
        ({"t.mat": ""}, "t.mat: not used"),
        ({"train.csv": 'file,label\n"b.jpg', "test.csv": "file,label\na.jpg,dog"}, "train.csv, li"),
        (dict.fromkeys(("old.csv", "new.csv"), "file,label\nb.jpg,cat\n"), "several tables"),
        ({}, r"none in a class folder \(test, train are no classes\)"),
    ],
)
def test_no_guess_is_made_where_it_could_be_wrong(tables, cause):
    with pytest.raises(InputError, match=cause):
        index_dataset(lay(SPLIT | tables))


def test_a_missing_file_is_not_taken_for_its_namesake():
    table = {"t.csv": "path,label\na.png,cat\nb.png,dog\n"}
    assert list(rows(index_dataset(lay(images("a.png", "old/b.png") | table)))) == [
        "a.png",
        "b.png",
    ]


def test_a_missing_training_image_is_not_taken_from_the_test_split():
    files = images("train/1.png", "train/2.png", "test/1.png", "test/2.png", "test/3.png")
    found = index_dataset(lay(files | {"trainLabels.csv": "id,label\n1,cat\n2,dog\n3,cat\n"}))
    assert sorted(rows(found)) == ["3", "train/1.png", "train/2.png"]


WHOLE = [(f"{name}/{n}.png", name) for name in PETS for n in "12"]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("review.csv", "path,label\ncat/1.png,cat\n", "names only 1 of the 4"),
        ("all.csv", "file,class\n" + "".join(f"{f},{c == 'cat'}\n" for f, c in WHOLE), "the same"),
        ("all.csv", "file,category\n" + "".join(f"{f},{f[4]}\n" for f, _ in WHOLE), "gives others"),
        ("sizes.csv", "file,width,height\ncat/1.png,8,8\n", "file, width, height"),
        ("p.csv", "path,label,confidence\ncat/1.png,dog,0.9\n", "modekit's predictions"),
        ("meta/train.txt", "cat/1\n", "no format that is read"),
        ("coco.json", '{"images": [{"file": "1.png"}, {"file": "2.png"}]}', "no format"),
        ("art_train.txt", "cat/1.png 0\n", "'art' is none of the domains"),
        ("cat/3.nii", "", "not read as images"),
    ],
)
def test_class_folders_stand_and_what_was_not_used_is_reported(name, text, reason):
    found = index_dataset(lay(classes(".") | {name: text}))
    assert (rows(found), found.domain_names) == (dict(WHOLE), ("data",))
    [problem] = found.problems
    assert problem.path == f"data/{name}" and reason in problem.message


def test_a_table_that_corrects_or_omits_says_so():
    table = {"t.csv": "path,label\ncat/1.png,dog\ncat/2.png,cat\ndog/1.png,dog\n"}
    found = index_dataset(lay(classes(".") | table))
    assert rows(found) == {"cat/1.png": "dog", "cat/2.png": "cat", "dog/1.png": "dog"}
    assert [(p.kind, p.message[-9:]) for p in found.problems] == [
        *(("unlisted", "dog/2.png"), ("label-conflict", "cat/1.png"))
    ]


def test_a_table_takes_its_split_from_the_folders():
    table = {"t.csv": "path,label\ntrain/a.jpg,cat\ntrain/b.jpg,dog\ntest/a.jpg,dog\n"}
    found = index_dataset(lay(SPLIT | table))
    assert (rows(found), said(found)) == (SPLIT_ROWS, "")
    assert not index_dataset("data", columns="split=").splits.any()


COLUMNS = "".join(f"x/{n}.png,{PETS[n % 2]},{{{n // 2}}}\n" for n in range(4))
FLAT = images(*(f"x/{n}.png" for n in range(4)))


@pytest.mark.parametrize(
    ("header", "cells", "role", "expected"),
    [
        ("file,class,Site ID", "AB", "domain", "AABB"),
        ("file,class,patient_id", "12", "group", "1122"),
        ("path,label,set", ("train", "test"), "split", "traintraintesttest"),
        ("file,class,is_valid", ("False", "True"), "split", "traintrainvalidationvalidation"),
        ("file,class,is_train", "10", "split", "traintraintesttest"),
    ],
)
def test_a_column_that_may_matter_is_reported_and_can_be_named(header, cells, role, expected):
    root = lay(FLAT | {"t.csv": f"{header}\n{COLUMNS.format(*cells)}"})
    option = f"{role}={header.split(',')[2]}"
    assert f"--columns {shlex.quote(option)} " in said(index_dataset(root))
    found = index_dataset(root, columns=option)
    assert "".join(str(getattr(entry, role)) for entry in found.entries) == expected
    assert said(found) == said(index_dataset(root, columns=f"{role}=")) == ""


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        ("cat,dog,cat,NaN", "'NaN' may mean no label"),
        ("0,1,0,-1", "'-1' may mean no label"),
        ("rust,scab,rust,scab rust", "'scab rust' may be several labels"),
        ("1,-1,1,-1", None),
        ("dog,hot dog,dog,none", None),
    ],
)
def test_labels_that_may_be_no_class(labels, doubt):
    table = "".join(f"x/{n}.png,{label}\n" for n, label in enumerate(labels.split(",")))
    found = said(index_dataset(lay(FLAT | {"t.csv": f"file,label\n{table}"})))
    assert doubt in found if doubt else not found


@pytest.mark.parametrize("stray", ["papers/1.png", "notes/may/1.png"])
def test_a_stray_folder_beside_the_folder_of_the_splits(stray):
    found = index_dataset(lay(classes("pets/train", "pets/test") | images(stray)))
    assert (found.classes, found.domain_names, len(found.for_training())) == (PETS, ("pets",), 4)
    assert [problem.kind for problem in found.problems] == ["stray-folder"]


def test_a_split_of_unsorted_images_gives_no_class():
    found = index_dataset(lay(classes("train") | images("test/images/1.png")))
    assert found.classes == PETS and "unlabelled: data/test/images: 1 images" in said(found)


@pytest.mark.parametrize("stray", ["plots/monday/loss.png", "extra/cat/1.png", "samples/1.png"])
@pytest.mark.parametrize(
    "homes",
    [("train", "test"), ("Training Set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test")],
)
@pytest.mark.parametrize("site", [".", "north"])
def test_a_stray_folder_leaves_the_splits_alone(site, homes, stray):
    lay(classes(*homes) | images(stray), Path("data", site))
    found = index_dataset("data")
    assert (found.classes, len(found.domain_names), len(found)) == (PETS, 1, 8)
    assert all(homes[0] in entry.file for entry in found.for_training().entries)
    [problem] = found.problems
    assert problem.kind == "stray-folder" and stray.split("/")[0] in problem.path


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        (classes(".", names=("train", "test", "plots")), "test, train are named like splits"),
        (classes(".", names=("images_001", "batch 2")), "folders that only hold files"),
        (classes(".", names=("site_a", "Hospital 2")), "sites with one class each"),
        (classes("cat", "dog", names=("2024-05-01", "2024-05-02")), "named like dates"),
        (classes("north", "south") | images("notes/may/1.png"), "no other has its classes (may)"),
        (classes("art_train", "art_test", "photo_train"), "the domains art_test, art_train"),
        (classes("eu/day", "eu/night", "us/day", "us/night"), "holds the folders cat, dog"),
        (classes("a/train", "a/test", "a/full"), "repeat the other splits"),
        (classes(".") | {"fox/.keep": ""}, "data/fox: an empty folder"),
    ],
)
def test_doubtful_folders_are_reported(files, doubt):
    assert doubt in said(index_dataset(lay(files)))


@pytest.mark.parametrize(
    "names", [("valid", "invalid"), ("train", *"abcde"), ("test_tube", "bullet_train", "data_bus")]
)
def test_real_classes_raise_no_doubt(names):
    found = index_dataset(lay(classes("north", "south", names=names)))
    assert (set(found.classes), said(found)) == (set(names), "")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            classes("train", names=("ant", "cat")) | classes("val"),
            ["'dog' has no training image", "'ant' has no validation image"],
        ),
        (classes("north", "south", names=["cat"]), ["north, south have only the class 'cat'"]),
        (classes(".", names=("turn_left", "turn_right")), ["augment.flip=false"]),
        (classes(".", names=("cat", os.fsdecode(b"caf\xe9"))), ["is not UTF-8"]),
    ],
)
def test_classes_that_cannot_be_learned(files, expected, put):
    problems = check(put(*files)).problems
    assert all(text in p.message for text, p in zip(expected, problems, strict=True))


def test_check_takes_an_unlabelled_folder(cli, put):
    (put("a.png", "b.png") / "cut.png").touch()
    found = cli("check", "data", "--sheet", "sheet.png", "--json").json
    assert (found["classes"], found["domains"]) == ([], {"data": 3})
    assert [problem["kind"] for problem in found["problems"]] == ["unlabelled", "unreadable"]


def test_own_outputs_are_no_data(put, repository):
    root = put(*classes("."))
    shutil.copytree(repository / "tests/fixtures/format-1/run", root / "runs/first")
    shutil.copytree(repository / "tests/fixtures/format-1/sweep", root / "sweep")
    for sheet in ("sheet.png", "plots/sheet.jpg", "sheet.png"):
        found = check(root, sheet=root / sheet)
        assert (found.classes, found.problems) == (list(PETS), [])


def test_parquet_with_the_images_inside(monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write(name, *labels):
        cells = []
        for label in labels:
            Image.new("L", (8, 8), 100 + label).save(content := io.BytesIO(), "PNG")
            cells.append({"bytes": content.getvalue(), "path": None if label else "../up.png"})
        features = {"label": {"names": PETS, "_type": "ClassLabel"}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        parquet.write_table(arrow.table({"img": cells, "label": labels}, metadata=metadata), name)

    Path("hub/data").mkdir(parents=True)
    write("hub/data/train-00000-of-00002.parquet", 0, 1)
    write("hub/data/train-00001-of-00002.parquet", 1)
    write("hub/data/test-00000-of-00001.parquet", 0, -1)
    found = index_dataset("hub")
    assert list(rows(found).values()) == ["cat test", "cat train", "dog train", "dog train"]
    assert [Image.open(found.path(row)).getpixel((0, 0)) for row in range(4)] == [
        100,
        100,
        101,
        101,
    ]
    assert [problem.kind for problem in found.problems] == ["unlabelled"]
    Path("hub/data/train-00001-of-00002.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="00001-of-00002.parquet is damaged"):
        index_dataset("hub")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="extra 'parquet'"):
        index_dataset("hub")


def random_tree(draw):
    """The files of a data set with clutter, and the true label and split of each image."""
    names = draw.sample(
        ["cat", "Dog", "sea lion", "é", "0", "1", "train", "left"], draw.randint(2, 4)
    )
    sites = draw.choice([[""], [""], ["north", "south"]])
    splits = draw.choice(
        [[""], ["train", "test"], ["Training", "valid", "test"], ["train_set", "test_set"]]
    )
    in_tables, wrapper = draw.random() < 0.5, draw.choice(["", "", "unzipped"])
    column, extension = draw.choice(["path", "file_name", "id", "scan"]), draw.choice(["", ".png"])
    heading = draw.choice(["label", "Class", "finding", "one-hot"])
    files, truth = {}, {}
    for site, split in ((site, split) for site in sites for split in splits):
        home, lines = Path(wrapper, site, split), []
        for name in names * 2:
            stem = f"{draw.getrandbits(40):x}"
            folder = draw.choice(["", "images", "batch1"]) if in_tables else name
            truth[(home / folder / f"{stem}.png").as_posix()] = name, split
            cell = ",".join(str(int(name == n)) for n in names) if heading == "one-hot" else name
            lines += [f"{stem}{extension},{cell}"] * (draw.random() < 0.95)
        if in_tables and draw.random() < 0.95:
            header = f"{column},{','.join(names) if heading == 'one-hot' else heading}"
            files[home / "labels.csv"] = "\n".join([header, *lines])
    for stray in draw.sample(
        ["cover.png", "plots/loss.png", "plots/may/loss.png"], draw.randint(0, 2)
    ):
        truth[Path(wrapper, stray).as_posix()] = None, ""
    return files | images(*truth), truth


@pytest.mark.slow
def test_every_image_of_a_random_tree_is_labelled_truly_or_accounted_for():
    read = 0
    for seed in range(200):
        files, truth = random_tree(random.Random(seed))
        root = lay(files, str(seed))
        try:
            found = index_dataset(root)
        except InputError:
            continue
        entries = {entry.file: entry for entry in found.entries}
        places = {Path(problem.path): problem.kind for problem in found.problems}
        doubted = "layout" in places.values()
        absent = entries.keys() - truth.keys()  # reported as unreadable, once they are decoded
        assert not absent or "path,label" in "".join(filter(None, files.values())).lower(), seed
        read += not doubted and not absent
        assert doubted or len(found.domain_names) == 1 or found.domain_names == ("north", "south")
        for file, (label, split) in truth.items():
            if file not in entries:
                assert places.keys() & set((root / file).parents), (seed, file)
            elif not doubted:
                assert entries[file].label == label, (seed, file)
                assert ("test" in split) == (str(entries[file].split) == "test"), (seed, file)
    assert read > 120
