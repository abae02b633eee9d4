import re
import shutil

import numpy as np
import pytest
from PIL import Image

from modekit.core import check


@pytest.mark.slow
def test_a_sound_set_has_no_problems(cli, few_shapes):
    found = cli("check", few_shapes, "--sheet", "sheet.png", "--json").json
    assert found["domains"] == dict.fromkeys(["chalk", "fog", "paint", "stripes"], 20)
    assert found["classes"] == ["cross", "disc", "square", "triangle"]
    assert found["problems"] == []
    assert Image.open("sheet.png").width > 1000


def test_each_kind_of_problem_is_found(put):
    root = put(*(f"{d}/{c}/{n}.png" for d in "ab" for c in ("cat", "dog") for n in "12"))
    put("a/giraffe/1.png", "a/giraffe/2.png", "b/girafe/1.png")
    (root / "a/cat/cut.png").write_bytes(b"")
    Image.open(root / "a/cat/1.png").save(root / "b/cat/copy.bmp")
    shutil.copy(root / "a/cat/2.png", root / "a/dog/copy.png")
    found = {(p.kind, p.path.removeprefix(f"{root}/")): p.message for p in check(root).problems}
    assert found.keys() == {
        ("unreadable", "a/cat/cut.png"),
        ("missing-class", "a"),
        ("missing-class", "b"),
        ("similar-names", "giraffe"),
        ("small-class", "girafe"),
        ("duplicate", "b/cat/copy.bmp"),
        ("duplicate", "a/dog/copy.png"),
    }
    assert found["duplicate", "b/cat/copy.bmp"].endswith("a/cat/1.png, in another domain")
    assert found["duplicate", "a/dog/copy.png"].endswith("in another class")


def test_leaks_between_official_splits(put):
    root = put(*(f"{s}/{c}/{s}{c}.png" for s in ("train", "val") for c in "xy"))
    shutil.copy(root / "train/x/trainx.png", root / "val/x/trainx.png")
    problems = check(root, group_by=r"(\w+)\.png").problems
    assert [problem.kind for problem in problems] == ["group-in-two-splits", "duplicate"]


def test_names_cannot_steer_the_terminal_or_break_the_sheet(cli, put):
    root = put("$x^$\x1b[31m/1.png", "[bold]b/1.png")
    shown = cli("check", root).out
    assert "\x1b" not in shown and "[bold]b" in shown
    assert (
        cli("check", put("$x^$/1.png", "b/1.png", root=root / "2"), "--sheet", "s.png").status == 0
    )


def test_a_resized_and_recompressed_copy_is_found(few_shapes):
    root = shutil.copytree(few_shapes, "data")
    Image.open("data/paint/disc/0001.png").resize((150, 150)).save("data/fog/disc/web.jpg")
    [problem] = check(root).problems
    assert problem.kind == "duplicate"
    assert {"web.jpg", "0001.png"} == set(
        re.findall(r"\w+\.\w+", f"{problem.path} {problem.message}")
    )


def test_numbers_are_similar_only_when_equal(put):
    root = put(*(f"{name}/{n}.png" for name in ("01", "1", "10", "A+", "A-") for n in "ab"))
    assert [problem.message[:12] for problem in check(root).problems] == ["'01' and '1'"]


def test_images_of_one_colour_and_dim_deep_ones(put):
    root = put("a/1.png", "a/2.png", "b/1.png", "b/2.png")
    Image.new("RGB", (8, 8), "navy").save(root / "a/cap.png")
    assert [(p.kind, p.path) for p in check(root).problems] == [("blank", f"{root}/a/cap.png")]
    (root / "a/cap.png").unlink()
    for path in root.glob("*/*.png"):
        Image.fromarray(np.asarray(Image.open(path), np.uint16)[..., 0] * 8 + 400).save(path)
    [problem] = check(root).problems
    assert "3 more images decode to nearly black" in problem.message
    suggested = re.search(r"--pixel-range (\S+)", problem.message)[1]
    assert check(root, pixel_range=suggested).problems == []


def test_a_glyph_that_the_font_lacks_is_no_warning(put, recwarn):
    check(put("猫/1.png", "犬/1.png"), sheet="sheet.png")
    assert not recwarn
