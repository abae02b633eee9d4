"""Near copies and groups stay on one side, and doubtful data stops every kind of training."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modekit.core import InputError, check, evaluate
from modekit.core.data.copies import find_scenes
from modekit.train.data.dataset import Dataset
from modekit.train.methods.registry import resolve

TINY = ("--backbone", "convnet", "--size", "16", "--steps", "1")


def shoot(scene, *names):
    """Frames of one scene, with their own noise and exposure."""
    random = np.random.default_rng(scene)
    coarse = Image.fromarray(random.integers(30, 220, (5, 5, 3), np.uint8))
    pixels = np.asarray(coarse.resize((48, 48), Image.Resampling.BICUBIC), float)
    for name in names:
        frame = pixels + random.normal(random.uniform(-3, 3), 3, pixels.shape)
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame.clip(0, 255).astype(np.uint8)).save(f"data/{name}.jpg", quality=85)


def sides(**given):
    settings = resolve({"size": 16, "data.validation": 0.3} | given)
    sources = Dataset("data", settings.data).sources(settings)
    paths = sources.keys["path"]
    return [{Path(p).stem for p in paths[rows]} for rows in (sources.training, sources.validation)]


def scenes(names):
    return {name.split("-")[0] for name in names}


def test_a_burst_stays_on_one_side_at_any_size():
    for scene in range(16):
        shoot(scene, *(f"{'ab'[scene % 2]}/{scene}-{n}" for n in range(5)))
    training, validation = sides()
    assert validation and not scenes(training) & scenes(validation)
    assert sides(size=8) == sides(size="40x64", fit="pad") == [training, validation]
    assert set.intersection(*map(scenes, sides(**{"data.near_copies": False})))
    [problem] = check("data").problems
    assert problem.kind == "near-copy" and problem.message.startswith("64 images")


def test_an_official_validation_split_of_near_copies_is_replaced():
    for scene in range(12):
        shoot(scene, *(f"{side}/{'ab'[scene % 2]}/{scene}-{side}" for side in ("train", "val")))
    training, validation = sides()
    assert validation and not scenes(training) & scenes(validation)


def test_a_class_without_official_validation_images_gets_some():
    for scene, home in enumerate(["train/a"] * 4 + ["train/b"] * 4 + ["val/a"]):
        shoot(scene, f"{home}/{home[-1]}-{scene}")
    assert sorted(name[0] for name in sides()[1]) == ["a", "b"] and "a-8" in sides()[1]


def test_a_picture_with_two_labels_never_validates():
    for scene in range(12):
        shoot(scene, f"a/{scene}")
        shoot(scene if scene < 9 else 100 + scene, f"b/{scene}")
    assert sides()[1] == {"9", "10", "11"}


def test_a_fixed_camera_stops_with_its_way_out():
    shoot(0, *(f"{name}/{name}{n}" for name in "ab" for n in range(20)))
    with pytest.raises(InputError, match="20 of the 20 .* --set data.near_copies=false"):
        sides()
    assert len(sides(**{"data.near_copies": False})[1]) == 12


def test_near_copies_and_parted_groups_stay_out_of_the_scores(quick):
    for scene in range(8):
        name = "ab"[scene % 2]
        copies = [f"north/test/{name}/copy{scene}", f"south/train/{name}/copy{scene}"]
        shoot(scene, f"north/train/{name}/g{scene}", *copies[: 2 * (scene < 3)])
        shoot(20 + scene, f"north/test/{name}/g{scene + 6}")
        shoot(40 + scene, f"south/train/{name}/g{scene}")
    result = quick("data", method="erm", steps=1, target="south", settings={"group_by": r"g\d+"})
    north, south = (evaluate(result.run, f"data/{site}") for site in ("north", "south"))
    assert (north.images, north.trained_on, south.images, south.trained_on) == (6, 5, 8, 3)
    assert result.target_accuracy == south.accuracy


def test_many_look_alikes_are_linked_without_comparing_all_pairs():
    random = np.random.default_rng(0)
    small = random.integers(20, 230, (2, 67))[np.arange(20_000) % 2]
    small = (small + random.integers(-2, 3, small.shape)).astype(np.uint8)
    ids = np.arange(len(small), dtype=np.uint64)
    found = find_scenes(small, np.zeros(len(small), int), ids, small.__getitem__)
    assert found.tolist() == [0, 1] * 10_000


@pytest.mark.parametrize(
    "command", [("train",), ("train", "--auto", "--no-pretrained"), ("sweep", "--methods", "erm")]
)
def test_a_doubt_stops_before_any_work(command, cli, put):
    put(*(f"{d}/{c}/{n}.png" for d in "ns" for c in ("a", "b", "not labeled") for n in "12"))
    refused = cli(command[0], "data", *command[1:], *TINY, "--out", "out")
    assert refused.status == 2 and "add --classes 'not labeled=' " in refused.err
    assert not Path("out").exists()
    listed = cli("check", "data", "--json")
    assert listed.status == 0 and [p["stops"] for p in listed.json["problems"]] == [True]


def test_a_run_of_an_earlier_format_keeps_its_images(quick, put):
    put(*(f"{c}/{n}{kind}.png" for c in ("a", "NaN") for n in range(4) for kind in ("", "_mask")))
    rows = [f"{path.relative_to('data')},{path.parent.name}" for path in Path("data").glob("*/*")]
    Path("data/t.csv").write_text("\n".join(["path,label", *rows]))
    result = quick("data", method="erm", out="run", settings={"data.classes": "NaN=*"})
    Path("data/t.csv").unlink()
    Path("run/result.json").unlink()
    manifest, split = (json.loads(Path(f"run/{n}.json").read_text()) for n in ("run", "split"))
    del manifest["settings"]["data"]["classes"], split["ids"]
    Path("run/run.json").write_text(json.dumps(manifest))
    Path("run/split.json").write_text(json.dumps(split | {"domain_names": ["data"]}))
    assert quick("data", out="run", resume=True).validation_accuracy == result.validation_accuracy
