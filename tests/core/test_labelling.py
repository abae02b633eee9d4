import csv
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from modekit.core import Card, InputError, label
from modekit.core.data.site import open_site
from modekit.core.labelling.read import read_labels

CLASSES = ("cross", "disc", "square", "triangle")


def model(classes=CLASSES):
    """It can give no answer, so the page cannot show one."""
    card = Card(classes=classes, size=(16, 16), fit="squash", method="erm", backbone="any")
    return SimpleNamespace(card=card)


def rows(file="labels.csv"):
    return list(csv.reader(Path(file).read_text().splitlines()))


def read(folder, classes=CLASSES):
    site = open_site(folder, classes, 0)
    found = read_labels("labels.csv", site, classes)
    files = (site.dataset.entries[row].file for row in found.rows)
    return dict(zip(files, found.labels.tolist(), strict=True))


def test_a_sample_is_drawn_and_no_work_is_lost(cli, onnx_file, shapes, fill_in):
    asked = ["label", onnx_file, "--target", shapes / "fog"]
    files = {"path": "labels.csv", "page": "labels.html"}
    assert cli(*asked, "--json").json == files | {"images": 50, "labelled": 0}
    header, *drawn = rows()
    assert header == ["path", "image_id", "label"] and {row[2] for row in drawn} == {""}
    assert cli(*asked).status == cli(*asked, "--count", 70, "--out", "more.csv").status == 0
    assert rows("more.csv")[1:51] == drawn
    for text in ("my notes\n", "path,label,confidence\ndisc/0000.png,disc,0.9\n"):
        Path("own.csv").write_text(text)
        done = cli(*asked, "--out", "own.csv")
        assert done.status == 2 and "another --out" in done.err
        assert Path("own.csv").read_text() == text


def labels_at(folder):
    return read_labels("labels.csv", open_site(folder, CLASSES, 0), CLASSES)


@pytest.mark.slow
def test_labelling_more_goes_on_with_the_file_and_asks_for_no_image_twice(shapes, fill_in):
    label(model(), shapes / "fog")
    lines = Path(fill_in(rows=[*range(10), *range(12, 30)])).read_text().splitlines()
    Path("labels.csv").write_text("".join(f"=note;{line.replace(',', ';')}\n" for line in lines))
    first = read(shapes / "fog")
    result = label(model(), shapes / "fog", seed=3)
    header, *drawn = rows()
    assert (result.labelled, result.images, len({row[0] for row in drawn})) == (28, 50, 80)
    assert header[2] == drawn[0][2] == "'=note" and read(shapes / "fog") == first
    fill_in(rows=range(30, 80))
    found = labels_at(shapes / "fog")
    assert (len(found.rows), found.drawn.all(), found.skipped) == (78, True, 2)
    assert label(model(), shapes / "fog", count=500).images == 80
    fill_in(rows=range(80, 160))
    with pytest.raises(InputError, match="have been drawn already"):
        label(model(), shapes / "fog")


@pytest.mark.parametrize("keeps_ids", [True, False])
def test_images_that_arrive_later_do_not_void_the_labels(keeps_ids, shapes, fill_in):
    label(model(), shutil.copytree(shapes / "fog", "site"))
    fill_in()
    if not keeps_ids:
        Path("labels.csv").write_text("".join(f"{path},{name}\n" for path, _, name in rows()))
    shutil.copytree(shapes / "chalk", "site/later", copy_function=shutil.copyfile)
    found = labels_at("site")
    assert (found.drawn.sum(), found.skipped) == (50, 0)


def test_deleted_lines_count_as_skipped_and_added_ones_as_not_drawn(shapes, fill_in):
    label(model(), shapes / "fog")
    header, *lines = Path(fill_in()).read_text().splitlines()
    own = next(p for p in (shapes / "fog/disc").iterdir() if str(p) not in "".join(lines))
    Path("labels.csv").write_text("\n".join([header, f"{own},,disc", *lines[:2:-1]]))
    found = labels_at(shapes / "fog")
    assert (found.drawn.tolist(), found.skipped) == ([True] * 47 + [False], 3)


def test_unreadable_images_are_passed_over(shapes):
    shutil.copytree(shapes / "fog", "site")
    for number in range(100):
        Path(f"site/empty{number}.png").touch()
    assert label(model(), "site").images == 50 and "empty" not in Path("labels.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: (
            "My labels\n\n" + text.replace("path,image_id,label", "Path, Image_ID, Label") + ",\n"
        ),
        lambda text: text.replace(",disc", ", DISC ").replace("/", "\\"),
        lambda text: "\n".join(f"note,{line}" for line in text.splitlines()),
    ],
)
def test_labels_as_a_spreadsheet_saves_them(change, shapes, fill_in):
    label(model(), shapes / "fog")
    text, clean = Path(fill_in()).read_text(), read(shapes / "fog")
    Path("labels.csv").write_text(change(text))
    assert read(shapes / "fog") == clean
    assert all(file.startswith(CLASSES[number]) for file, number in clean.items())


def test_labels_follow_a_site_that_has_moved_but_not_to_another(shapes, fill_in):
    label(model(), shutil.copytree(shapes / "fog", "first"))
    fill_in()
    with pytest.raises(InputError, match="line 2: .* is no image of .*chalk"):
        read(shapes / "chalk")
    assert read("first") == read(Path("first").rename("second"))
    with pytest.raises(InputError, match="line 2: .* is no image of .*chalk"):
        read(shapes / "chalk")


@pytest.mark.parametrize("keeps_ids", [True, False])
def test_a_deleted_image_or_an_odd_name_costs_no_other_label(keeps_ids, shapes, fill_in):
    shutil.copytree(shapes / "fog", "site")
    for path in Path("site/disc").iterdir():
        path.rename(path.with_name(f"caf\udce9 {path.name}"))
    label(model(), "site")
    fill_in()
    header, *drawn = rows()
    Path(next(path for path, _, name in drawn if name != "disc")).unlink()
    if not keeps_ids:  # and as the page saves such a name
        lines = (f"{path},{name}\n" for path, _, name in [header, *drawn])
        Path("labels.csv").write_text("".join(lines).replace("\\udce9", "\ufffd"), "utf-8")
    found = read("site")
    assert len(found) == 49 and all(file.startswith(CLASSES[n]) for file, n in found.items())


def test_labels_follow_images_that_were_renamed(shapes, fill_in):
    label(model(), shutil.copytree(shapes / "fog", "site"))
    fill_in()
    for shape in Path("site").iterdir():
        shape.rename(f"site/was-{shape.name}")
    found = read("site")
    assert len(found) == 50 and all(f.startswith(f"was-{CLASSES[n]}") for f, n in found.items())


@pytest.mark.parametrize("seed", [0, 1])
def test_a_file_without_ids_is_known_by_its_sample(seed, shapes, fill_in):
    label(model(), shutil.copytree(shapes / "fog", "first"), seed=seed)
    fill_in()
    expected = read("first")
    Path("labels.csv").write_text("".join(f"{path},{name}\n" for path, _, name in rows()))
    assert read(Path("first").rename("second")) == expected
    with pytest.raises(InputError, match="may be another site's file"):
        read(shapes / "chalk")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("path,label\ndisc/0000.png,disk\n", "line 2: Unknown class 'disk'. Did you mean 'disc'"),
        ("path,label\ndisc/0000.png,\n", "has no label yet"),
        ("path,label\nnone.png,disc\n", "'none.png' is no image"),
        ("path,label\ndisc/0000.png,disc\ndisc/0000.png,cross\n", "line 3: .* listed twice"),
        ("file,class\ndisc/0000.png,disc\n", "It has: file, class"),
        ("", "It has: none"),
    ],
)
def test_a_bad_file_names_its_fault(text, fault, shapes):
    Path("labels.csv").write_text(text)
    with pytest.raises(InputError, match=fault):
        read(shapes / "fog")


@pytest.mark.slow
def test_the_page_in_a_browser(browser, shapes):
    """A page around it presses keys, clicks, reloads, and then shows what would be saved."""
    classes = ("=1+1", 'a, "b"', "</script><img src=x>", "größe")
    label(model(classes), shapes / "fog", count=6)
    Path("frame.html").write_text(
        """<iframe src="labels.html" onload="
        const page = this.contentDocument;
        const press = key => page.dispatchEvent(new KeyboardEvent('keydown', {key}));
        if (!window.reloaded) {
          window.reloaded = true;
          ['1', '4', 'ArrowLeft', '2'].forEach(press);
          page.querySelectorAll('#classes button')[2].click();
          this.contentWindow.location.reload();
        } else {
          ['ArrowRight', '4', 'x'].forEach(press);
          document.body.textContent = page.images.length + ' ' + page.getElementById('save').href;
        }"></iframe>"""
    )
    images, saved = browser("frame.html").split("<body>")[1].split("</body>")[0].split()
    Path("labels.csv").write_text(unquote(saved.partition(",")[2]))
    assert images == "1" and rows()[1][2] == "'=1+1"
    assert list(read(shapes / "fog", classes).values()) == [0, 1, 2, 3]
    assert [bool(row[2]) for row in rows()[1:]] == [True, True, True, False, True, False]
