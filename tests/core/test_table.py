import csv
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modekit.core import InputError
from modekit.core.data.dataset import Entry, Split
from modekit.core.data.index import index_dataset

CLEAN = "path,label,domain,split,group\na/1.png,cat,north,train,g1\na/2.png,dog,south,val,g2\n"
ENTRIES = [
    Entry("a/1.png", "cat", "north", Split.TRAIN, "g1"),
    Entry("a/2.png", "dog", "south", Split.VALIDATION, "g2"),
]


def read(text, folder=Path(), encoding="utf-8"):
    (folder / "set.csv").write_bytes(text.encode(encoding))
    return index_dataset(folder / "set.csv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("path,label", "Path,LABEL").replace("val", "Validation"),
        CLEAN.replace("a/", ".\\a\\"),
        "Images of May,,,,\n\n" + CLEAN.replace("g1\n", "g1\n,,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + CLEAN,
    ],
)
def test_a_spreadsheets_table_reads_like_a_clean_one(text):
    assert read(text).entries == ENTRIES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,class\na.png,cat\n", "No column of set.csv names the images. It has: file, class"),
        ("path,label,label\na.png,cat,dog\n", "label twice"),
        ("path,label\na.png,cat\na.png,dog\n", "line 3: a.png is also on line 2"),
        ("path,label\na.png,cat, tabby\n", "line 2: more cells"),
        ("path,label,split\na.png,cat,later\n", "line 2: the split 'later'"),
        ("path,label,domain\na.png,cat,\n", "line 2: the domain is empty"),
        ('path,label\n"a.png,cat\nb.png,dog\n', "line 3"),
        ("path,label\n", "no row"),
        ("path,label\na.png,#N/A\n", "line 2: the label is #N/A"),
        ("path,label,group\na.png,cat,#DIV/0!\n", "line 2: the group is #DIV/0!"),
    ],
)
def test_a_bad_table_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_refused(encoding):
    with pytest.raises(InputError, match="UTF-8"):
        read(CLEAN.replace("cat", "café"), encoding=encoding)


def test_a_folder_is_read_through_its_table_but_not_through_predictions(put):
    root = put("a/1.png", "b/1.png")
    (root / "predictions.csv").write_text("path,label,confidence\na/1.png,b,0.9\n")
    assert index_dataset(root).classes == ("a", "b")
    read(CLEAN, root)
    assert index_dataset(root).entries == ENTRIES


CELLS = st.text("ab é,;\t\"'=|", min_size=1, max_size=6).filter(lambda cell: cell == cell.strip())


@given(
    rows=st.dictionaries(CELLS, CELLS, min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.permutations(range(3)),
)
def test_any_cells_survive(rows, delimiter, quoting, order):
    text = io.StringIO()
    lines = [("path", "label", "note"), *((path, label, "x") for path, label in rows.items())]
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([line[column] for column in order] for line in lines)
    with tempfile.TemporaryDirectory() as folder:
        assert {e.file: e.label for e in read(text.getvalue(), Path(folder)).entries} == rows
