"""Doubtful data stops training, and each option that the message prints settles it."""

import json
import re
import shlex
import zipfile
from pathlib import Path

import pytest

from modekit.core import InputError
from modekit.core.data.index import index_dataset
from modekit.core.data.problems import index_problems

PETS = ("cat", "dog")


def lay(*images, **texts):
    files = dict.fromkeys(images, "") | {".".join(n.rsplit("_", 1)): t for n, t in texts.items()}
    for name, text in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)


def folders(*names, files=("a.png", "b.png")):
    return [f"{name}/{name.replace('/', '')}{file}" for name in names for file in files]


def table(header, *cells):
    lay(*(f"x/{n}.png" for n in range(len(cells))))
    lay(t_csv="\n".join([header, *(f"x/{n}.png,{cell}" for n, cell in enumerate(cells))]))


def questions(**options):
    return [p.message for p in index_problems(index_dataset("data", **options)) if p.stops]


def answers(**options):
    """The data set after each option of the one question, pasted as a shell would split it."""
    [message] = questions(**options)
    found = []
    for text in re.findall(r"""add (--\S+ (?:'[^']*'|\S+))""", message):
        flag, value = shlex.split(text)
        pasted = options | {flag[2:].replace("-", "_"): value}
        assert not questions(**pasted), text
        found.append(index_dataset("data", **pasted))
    return found


def counts(found):
    return dict(zip(found.classes, found.counts().sum(axis=0).tolist(), strict=True))


@pytest.mark.parametrize(
    "label",
    [
        "NaN",
        "-1",
        "\N{MINUS SIGN}1.0",
        "cat|dog",
        "fox; big owl",
        "cat, dog",
        "Unlabeled",
        "no_label",
    ],
)
def test_a_label_that_is_no_class(label):
    table("path,label", *PETS, f'"{label}"')
    assert [set(found.classes) for found in answers()] == [{*PETS}, {*PETS, label}]


@pytest.mark.parametrize("name", ["_unlabeled", "Unlabelled images", "unsorted", "cat dog"])
@pytest.mark.parametrize("layout", ["auto", "classes"])
def test_a_tools_folder_of_unlabelled_images(name, layout):
    lay(*folders(*PETS, name))
    assert [set(found.classes) for found in answers(layout=layout)] == [{*PETS}, {*PETS, name}]


@pytest.mark.parametrize("name", ["test", "batch 2", "site_b", "lot7", "2024-05-01"])
def test_a_folder_that_is_no_class(name):
    lay(*folders(*PETS, name))
    assert [set(found.classes) for found in answers()] == [{*PETS}, {*PETS, name}]


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        (("north", "south"), {"t_csv": "scan,finding\nnortha.png,cat\nsoutha.png,dog\n"}),
        (("north", "south"), {"t_txt": "northa.png cat\nsoutha.png dog\n"}),
        (("up", "down"), {"t_csv": "file,category\nupa,x\nupb,y\ndowna,x\ndownb,y\n"}),
        (("Tray11", "Tray12"), {"labels_mat": ""}),
    ],
)
def test_folders_beside_an_unread_file_of_labels(names, texts):
    lay(*folders(*names), **texts)
    assert [set(found.classes) for found in answers()] == [set(names)]


def test_a_list_of_test_images_that_is_not_read():
    lay(*folders(*PETS), test_list_txt="cata.png\ndoga.png\n")
    assert [len(found) for found in answers()] == [4]


def test_blanks_can_be_a_class_or_left_out():
    table("path,label", "1.0", "", "0.0", "", "1")
    assert list(map(counts, answers())) == [{"0.0": 3, "1.0": 2}, {"0.0": 1, "1.0": 2}]


def test_an_option_keeps_the_pairs_that_were_given():
    table("file,My finding,Patient ID,subset", "1,p,train", "0,p,train", "1,q,test", "-1,q,test")
    options = {"columns": "label=My finding", "classes": "-1=,0=no finding"}
    used, unused = answers(**options)
    assert [(e.group, str(e.split)) for e in used.entries] == [("p", "train")] * 2 + [("q", "test")]
    assert {e.group for e in unused.entries} == {""} and unused.classes == ("1", "no finding")
    [left_out, _] = answers(columns="label=My finding,group=,split=", classes="0=no finding")
    assert left_out.classes == ("1", "no finding")


def test_a_table_adds_its_patients_to_the_folders_domains():
    files = folders("north/cat", "north/dog", "south/cat", "south/dog")
    rows = [f"{file},{file.split('/')[1]},{n // 2}" for n, file in enumerate(files)]
    lay(*files, t_csv="\n".join(["file,class,patient_id", *rows]))
    used, unused = answers()
    assert used.domain_names == unused.domain_names == ("north", "south")
    assert len({entry.group for entry in used.entries}) == 4


@pytest.mark.parametrize(
    "name",
    [
        "patient{g:03}/study1/{n}.png",
        "Subject ID {g} ({n}).png",
        "clip_{g}_{n}.png",
        "Case-A{g}-{n}.png",
        "walk {g}_frame{n}.png",
    ],
)
def test_groups_that_the_paths_name(name):
    files = [name.format(g=g, n=n) for g in range(4) for n in range(2)]
    lay(*files, t_csv="path,label\n" + "".join(f"{f},{PETS[i % 2]}\n" for i, f in enumerate(files)))
    assert [len({entry.group for entry in found.entries}) for found in answers()] == [4, 1]


def test_similar_names_can_be_joined_or_kept():
    lay(*folders("cat", "dog", "dogs"), "dog/more.png")
    assert [found.classes for found in answers()] == [PETS, (*PETS, "dogs")]


def test_a_class_that_only_validates():
    lay(*folders("train/cat", "train/dog", "val/cat", "val/dog", "val/fox"))
    assert [found.classes for found in answers()] == [PETS, (*PETS, "fox")]


@pytest.mark.parametrize(
    "names",
    [
        ("new", "used"),
        ("raw", "cooked"),
        ("mask", "no_mask", "with mask"),
        ("grade1", "grade2"),
        ("person1", "person2"),
        ("-1", "1"),
    ],
)
def test_real_classes_raise_no_question(names):
    files = [f"{site}/{name}/case_{n}.png" for site in "ns" for name in names for n in range(3)]
    lay(*files, notes_txt="Taken in May.\nTwo sites.", names_json='["a", "b"]')
    options = {"layout": "domains"} if "person1" in names else {}
    assert (questions(**options), len(index_dataset("data"))) == ([], len(files))


def test_values_are_mapped_to_classes():
    table("path,label", "1", "3.0", "3", "Mass|Edema", "Edema", "other", "")
    found = index_dataset("data", classes="*=rest,*edema*=edema,1=01,3=three,=")
    assert counts(found) == {"01": 1, "rest": 3, "three": 2}
    found = index_dataset("data", classes={"*edema*": "edema", "*": "rest", "": "none"})
    assert counts(found) == {"edema": 2, "none": 1, "rest": 4}
    assert "--classes names it" in str(index_dataset("data", classes="typo=1").problems)
    for classes, cause in (("cat", "give pairs"), ("*=", "leaves no image")):
        with pytest.raises(InputError, match=cause):
            index_dataset("data", classes=classes)


def test_a_spreadsheets_numbers_are_a_models_classes():
    table("path,label", "3.0", "1", "1.00e+01")
    known = ("01", "10", "3")
    assert index_dataset("data", model_classes=known).labels_among(known).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask.png"),
        ("{c}/{n}.jpg", "{c}/{n}_mask_1.png"),
        ("{c}/{n}_img.jpg", "{c}/{n}-Overlay.png"),
        ("{c}/{n}.jpg", "{c}/mask_{n}.png"),
        ("{c}/images/{n}.png", "{c}/masks/m{n}.png"),
        ("{c}/{n}.jpg", "{c}/overlays/{n}.png"),
        ("{c}/{n}.jpg", "{c}_masks/{n}.png"),
        ("images/{c}/{n}.jpg", "masks/{c}/{n}.png"),
        ("train/{c}/{n}.png", "ground_truth/{c}/{n}_mask.png"),
    ],
)
def test_masks_are_left_out_and_counted(image, mask):
    images, masks = ({t.format(c=c, n=n) for c in PETS for n in range(3)} for t in (image, mask))
    lay(*images, *masks)
    for options in ({}, {"layout": "classes"}, {"require_labels": False, "model_classes": PETS}):
        found = index_dataset("data", **options)
        assert ({entry.file for entry in found.entries}, found.classes) == (images, PETS)
        assert [(p.kind, p.message[:7]) for p in found.problems] == [("mask", "6 masks")]


def test_label_studios_export_beside_its_uploads():
    names = {"0a1b2c3d-shot 1.jpg": "cat", "ffee0011-shot 1.jpg": "dog", "12345678-b.jpg": None}
    tasks = [
        {
            "data": {"image": f"/data/upload/7/{name.replace(' ', '%20')}"},
            "annotations": [{"result": [{"value": {"choices": [label]}}]}] if label else [],
        }
        for name, label in names.items()
    ]
    lay(*(f"upload/7/{name}" for name in names), export_json=json.dumps(tasks))
    found = {Path(entry.file).name: entry.label for entry in index_dataset("data").entries}
    assert (found | {"12345678-b.jpg": None}, questions()) == (names, [])


def write_workbook(*sheets, merged=""):
    def cell(value):
        text = f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return text if isinstance(value, str) else f"<c><v>{value}</v></c>"

    numbers = range(len(sheets))
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = "".join(f'<sheet name="Sheet{n}" sheetId="{n}" r:id="s{n}"/>' for n in numbers)
    links = "".join(
        f'<Relationship Id="s{n}" Type="{kind}/worksheet" Target="worksheets/{n}.xml"/>'
        for n in numbers
    )
    top = f'<Relationship Id="w" Type="{kind}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile("data/labels.xlsx", "w") as book:
        book.writestr("_rels/.rels", f"<Relationships>{top}</Relationships>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        book.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{listed}</sheets></workbook>'
        )
        for n, rows in enumerate(sheets):
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            joined = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' * bool(merged)
            sheet = f"<worksheet><sheetData>{data}</sheetData>{joined}</worksheet>"
            book.writestr(f"xl/worksheets/{n}.xml", sheet)


def test_labels_in_a_workbook():
    lay("Box1/1.tif", "Box1/2.tif", "Box2/3.tif", "~$labels.xlsx")
    sheet = [("Graded in May",), (), ("Image", "Class"), (1, 0), (2, 3.0), (3,)]
    write_workbook([("Read me",)], sheet, merged="B5:B6")
    for data in ("data", "data/labels.xlsx"):
        found = index_dataset(data)
        assert ([entry.label for entry in found.entries], found.problems) == (["0", "3", "3"], ())
    write_workbook(sheet, sheet)
    with pytest.raises(InputError, match="several sheets.*Sheet0, Sheet1"):
        index_dataset("data/labels.xlsx")
    assert "several sheets" in questions()[0]
    lay(labels_csv="image,class\n1,cat\n2,dog\n3,dog\n")
    assert (index_dataset("data").classes, questions()) == (PETS, [])
