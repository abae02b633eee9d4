"""What microscopes, X-ray machines and satellites write."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage
from starlette.testclient import TestClient

import modekit
from modekit.core import Frame, InputError, check, load_image
from modekit.core.data.index import index_dataset
from modekit.core.data.reading import with_range
from modekit.core.depth import fitting_range
from modekit.infer import Predictor
from modekit.infer.server import create_app

GREY = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)


def error(path, twin=GREY, **frame):
    return np.abs(
        load_image(path, Frame((16, 16), **frame)).astype(int) - np.atleast_3d(twin)
    ).max()


def write_dicom(path, values, kind="MONOCHROME2", bits=12, **tags):
    file = Dataset()
    file.SOPClassUID = SecondaryCaptureImageStorage
    file.set_pixel_data(values, kind, bits)
    file.update(tags)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def test_zero_may_be_white(scale, order):
    tifffile.imwrite("a.tif", (255 - GREY) * scale, photometric="miniswhite", byteorder=order)
    assert error("a.tif") == 0


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_fourth_band_is_no_transparency(scale):
    colours = np.dstack([GREY, GREY.T, GREY[::-1]])
    bands = np.dstack([colours, 20 + GREY // 8]) * scale
    tifffile.imwrite("a.tif", bands, photometric="rgb", extrasamples=["unassalpha"])
    assert error("a.tif", colours) == 0


TWELVE = np.round(GREY * (4095 / 255)).astype(np.uint16)
HOUNSFIELD = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowWidth": [511, 80]}


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (TWELVE, {}),
        (4095 - TWELVE, {"kind": "MONOCHROME1"}),
        (np.stack([TWELVE, 0 * TWELVE]), {}),
        (GREY.astype(np.int16) + 400, {"bits": 16, "WindowCenter": [55.5, 40], **HOUNSFIELD}),
        (np.dstack([GREY] * 3), {"kind": "RGB", "bits": 8}),
    ],
)
def test_dicom_is_read_as_a_viewer_shows_it(values, options):
    path = write_dicom("IM0001", values, **options)
    assert error(path) == error(Path(path).read_bytes()) == 0
    Path(path).write_bytes(Path(path).read_bytes()[:-300])
    if len(values) == 16:
        with pytest.raises(InputError, match="DICOM file that cannot be decoded"):
            error(path)


@pytest.mark.parametrize("name", ["{}.dcm", "IM{:04}", "1.2.840.10008.{}"])
def test_dicom_is_found_by_any_name_and_grouped_by_patient(name):
    for n in range(8):
        write_dicom(
            f"scans/{'ab'[n % 2]}/{name.format(n)}", TWELVE // (1 + n), PatientID=f"p{n // 2}"
        )
    write_dicom("scans/a/DICOMDIR", TWELVE)
    Path("scans/a/README").write_text("Scans")
    groups = [entry.group for entry in index_dataset("scans").entries]
    assert sorted(groups) == [f"p{n // 2}" for n in range(8)]
    assert not any(entry.group for entry in index_dataset("scans", group_by="none").entries)


def test_frames_that_are_not_read_are_reported():
    for n in range(4):
        frames = np.stack([TWELVE // (1 + n)] * (3 if n == 0 else 1)).squeeze()
        write_dicom(f"scans/{'ab'[n % 2]}/{n}.dcm", frames, PatientID="anonymous")
    found = [p for p in check("scans").problems if p.kind == "unread-content"]
    assert [(Path(p.path).name, "3 frames" in p.message) for p in found] == [("0.dcm", True)]
    assert not any(entry.group for entry in index_dataset("scans").entries)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0, 65535, None),
        (0.0, 0.9, None),
        (90, 3900, (0, 4095)),
        (0, 255, (0, 255)),
        (7000, 8000, (6900, 8100)),
        (-1000, 400, (-1140, 540)),
    ],
)
def test_the_range_follows_the_values(low, high, expected):
    assert fitting_range(low, high) == expected


@pytest.fixture
def twelve_bits(shapes):
    """A source's unseen images in grey, in 8 bits and in 12."""
    from modekit.core.data.shapes import draw_shapes

    draw_shapes(Path("drawn"), each=15, seed=1, styles=["chalk"])
    for path in Path("drawn/chalk").glob("*/*.png"):
        grey = np.array(Image.open(path).convert("L"))
        deep = np.round(grey * (4095 / 255)).astype(np.uint16)
        for folder, values in (("plain", grey), ("new site", deep)):
            Path(folder, path.parent.name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(Path(folder, path.parent.name, path.name))
    return "new site"


@pytest.mark.slow
def test_training_takes_the_range_from_the_data(quick, twelve_bits):
    deep, plain = (modekit.load(quick(data).run) for data in (twelve_bits, "plain"))
    assert (deep.card.pixel_range, plain.card.pixel_range) == ((0, 4095), None)
    assert not any(each.blank for each in deep.predict(twelve_bits))


@pytest.mark.slow
def test_images_that_decode_blank_are_flagged_and_take_a_range(cli, onnx_file, twelve_bits):
    expected = cli("evaluate", onnx_file, "plain", "--json").json["accuracy"]
    for command, key in (("predict", "predictions"), ("evaluate", "blank")):
        done = cli(command, onnx_file, twelve_bits, "--json")
        assert "--pixel-range" in done.err and len(done.json[key]) == 60
        done = cli(command, onnx_file, twelve_bits, "--json", "--pixel-range", "0,4095")
        assert "decode" not in done.err and '"blank": true' not in done.out
    assert done.json["accuracy"] == expected > 0.5
    [advice] = cli("diagnose", onnx_file, "--target", twelve_bits, "--json").json["advice"]
    again = cli(*shlex.split(advice.partition(": ")[2])[1:], "--json").json
    assert again["check"]["accuracy"] == expected

    file = Path(twelve_bits, "disc/0000.png").read_bytes()
    for given in (None, "0,4095"):
        with TestClient(create_app(with_range(Predictor(onnx_file), given))) as client:
            [row] = client.post("/predict", content=file).json()["predictions"]
        assert row.get("blank", False) == (given is None)


@pytest.mark.slow
def test_an_adapted_run_and_an_exported_file_keep_the_range(good_run, twelve_bits, traced_once):
    parent = modekit.load(good_run.run)
    adapted = parent.adapt(twelve_bits, pixel_range=(0, 4095), steps=1, batch_size=8)
    exported = modekit.load(parent.export("model.onnx", pixel_range="0,4095").path)
    for model in (adapted, exported):
        assert model.card.pixel_range == (0, 4095) and model.card.format == 2
        assert not model.evaluate(twelve_bits).blank


@pytest.mark.slow
def test_every_printed_command_runs_when_pasted(cli, quick, shapes, fill_in, traced_once):
    def pasted(text):
        lines = [line[line.index("modekit ") :] for line in text.splitlines() if "modekit " in line]
        return {words[1]: words[1:] for words in map(shlex.split, lines)}

    quick(shutil.copytree(shapes, "old place"), target="fog", out="my run")
    Path("old place").rename("new place")
    options = ["--target", "fog", "--data", "new place", "--encoding", "cp1252"]
    advice = pasted(cli("diagnose", "my run", *options).out)
    diagnosing = pasted(cli(*advice["label"]).out)["diagnose"]
    text = Path(fill_in()).read_text()
    Path("labels.csv").write_text(f"Étiquettes\n{text}", "cp1252")
    assert cli(*diagnosing, "--json").json["labels"]["images"] == 50
    following = pasted(cli(*advice["adapt"], "--steps", 0).out)
    assert cli(*following["label"]).status == 0
    assert json.loads(cli(*following["export"], "--json").out)["accuracy"] is not None
