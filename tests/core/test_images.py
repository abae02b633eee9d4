import io
import os
import struct
import sys
import zlib
from pathlib import Path
from unittest.mock import Mock

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from modekit.core import Frame, InputError, images, load_image
from modekit.core.images import ImageError
from modekit.core.loading import decode

FRAME = Frame((24, 36))
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [240, 240, 30]]], np.uint8)
PICTURE = COLOURS.repeat(12, axis=0).repeat(18, axis=1)
GREY = PICTURE[..., 0]


def error(path, expected, frame=FRAME):
    expected = expected[..., None] if expected.ndim == 2 else expected
    return np.abs(load_image(path, frame).astype(int) - expected).mean()


# How a camera stores an upright picture, under each value of the EXIF tag.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    extra = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(STORED[orientation](PICTURE)).save(f"a.{suffix}", exif=exif, **extra)
    assert error(f"a.{suffix}", PICTURE) < 1
    with Image.open(f"a.{suffix}") as opened:
        assert error(opened, PICTURE) < 1


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "CMYK", {"quality": 100}),
        ("a.JPEG", "RGB", {"progressive": True, "quality": 100, "subsampling": 0}),
        ("a.jpg", "RGB", {"format": "PNG"}),
        ("a.bmp", "RGB", {}),
        ("a.ppm", "RGB", {}),
        ("a.png", "P", {}),
        ("a.gif", "P", {}),
        ("a.tif", "CMYK", {"compression": "tiff_lzw"}),
        ("a.avif", "RGB", {"quality": 100, "subsampling": "4:4:4"}),
    ],
)
def test_formats_and_modes(name, mode, options):
    Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE).save(name, **options)
    assert error(name, PICTURE) < 2


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY.astype(np.int32) * 257),
        ("a.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_every_bit_depth(name, values):
    Image.fromarray(values).save(name)
    assert error(name, GREY) == 0


def test_one_bit():
    Image.fromarray(GREY > 100).save("a.png")
    assert error("a.png", (GREY > 100) * 255) == 0


def test_floats_beyond_white_are_refused():
    Image.fromarray(GREY.astype(np.float32)).save("a.tif")
    with pytest.raises(ImageError, match="white is unknown"):
        load_image("a.tif", FRAME)


@pytest.mark.parametrize("way", ["RGBA", "LA", "P", "gif", "L key", "RGB key", "I;16 key"])
def test_transparency_is_white(way):
    ink = GREY > 100
    black, alpha = np.zeros_like(GREY), (ink * 255).astype(np.uint8)
    keyed = (~ink).astype(np.uint8)  # 1, nearly black, is the transparent value
    palette = Image.frombytes("P", (36, 24), keyed.tobytes())
    palette.putpalette([0, 0, 0, 1, 1, 1])
    image, options = {
        "RGBA": (Image.fromarray(np.dstack([black] * 3 + [alpha])), {}),
        "LA": (Image.fromarray(np.dstack([black, alpha])), {}),
        "P": (palette, {"transparency": 1}),
        "gif": (palette, {"transparency": 1, "format": "GIF"}),
        "L key": (Image.fromarray(keyed), {"transparency": 1}),
        "RGB key": (Image.fromarray(np.dstack([keyed] * 3)), {"transparency": (1, 1, 1)}),
        "I;16 key": (Image.fromarray(keyed.astype(np.uint16)), {"transparency": 1}),
    }[way]
    image.save("a.png", **options)
    assert error("a.png", 255 - alpha) == 0


@pytest.mark.parametrize("suffix", ["gif", "tif", "png"])
def test_the_first_frame_counts(suffix):
    later = [Image.fromarray(255 - PICTURE)]
    Image.fromarray(PICTURE).save(f"a.{suffix}", save_all=True, append_images=later)
    assert error(f"a.{suffix}", PICTURE) == 0


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.fromarray(PICTURE).save("swapped.png", icc_profile=swapped)
    Image.fromarray(PICTURE).save("broken.png", icc_profile=b"nonsense")
    assert error("swapped.png", PICTURE[..., ::-1]) < 1
    assert error("broken.png", PICTURE) == 0


def test_heic_works_with_its_extra_and_names_it_without(monkeypatch):
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(PICTURE)).save(
        "a.heic", quality=-1, chroma=444
    )
    assert error("a.heic", PICTURE) < 2
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(images, "_formats", images._formats.__wrapped__)
    with pytest.raises(ImageError, match="extra 'heif'"):
        load_image("a.heic", FRAME)


def test_the_three_fits():
    wide = np.zeros((10, 40, 3), np.uint8)
    wide[:, 10:30] = 255
    squash, crop, pad = (
        load_image(wide, Frame((20, 20), fit)) for fit in ("squash", "crop", "pad")
    )
    assert (squash[:, :4] == 0).all() and (squash[:, 6:14] == 255).all()
    assert (crop == 255).all()
    assert (pad[:7] == 128).all() and (pad[12:] == 128).all() and (pad[7:12] == squash[:5]).all()
    assert load_image(np.zeros((1, 5000), np.uint8), Frame((20, 20), "pad")).shape == (20, 20, 3)


def test_bad_files_name_their_cause(tmp_path):
    whole = io.BytesIO()
    Image.effect_noise((200, 200), 50).save(whole, "JPEG")
    cases = {
        "cut.jpg": (whole.getvalue()[:3000], "truncated"),
        "empty.png": (b"", "empty"),
        "page.jpg": (b"<html>404</html>", "not an image"),
        "script.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
    }
    for name, (content, cause) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ImageError, match=f"{name}: .*{cause}"):
            load_image(name, FRAME)
    with pytest.raises(ImageError, match="No such file"):
        load_image("absent.png", FRAME)
    with pytest.raises(InputError, match="uint8"):
        load_image(np.zeros((4, 4, 3)), FRAME)


def test_a_hundred_megapixels_work():
    Image.new("L", (11_600, 8_700), 77).save("large.jpg")
    assert error("large.jpg", np.full((24, 36), 77)) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 200_000])
def test_more_pixels_than_the_limit_are_refused_from_the_header(side, tmp_path):
    Image.new("L", (1, 1)).save("a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ImageError, match="limit of 250 megapixels"):
        load_image("a.png", FRAME)


def test_malformed_exif_does_not_hide_a_picture():
    Image.fromarray(PICTURE).save("a.png", exif=b"Exif\0\0not a directory")
    assert error("a.png", PICTURE) == 0


@pytest.mark.parametrize(
    ("values", "pixel_range", "options"),
    [
        (GREY.astype(np.uint16) * 4 + 7000, (7000, 8020), {}),
        (GREY.astype(np.int16) * 4 - 500, (-500, 520), {}),
        (GREY.astype(np.float64) / 10 + 20, (20, 45.5), {}),
        (PICTURE.astype(np.uint16) * 4, (0, 1020), {"compression": "lzw"}),
        (PICTURE.astype(np.float32) / 255, None, {}),
        (PICTURE.astype(np.float32), (0, 255), {"compression": "zlib", "predictor": True}),
        (
            PICTURE.transpose(2, 0, 1) / 255,
            None,
            {"photometric": "rgb", "planarconfig": "separate"},
        ),
        (np.rot90(PICTURE) / 255, None, {"extratags": [(274, "H", 1, 6)]}),
        (np.rot90(GREY).astype(np.uint16), (0, 255), {"extratags": [(274, "H", 1, 6)]}),
        (np.rot90(PICTURE).astype(np.uint16), (0, 255), {"extratags": [(274, "H", 1, 6)]}),
        (PICTURE, (0, 1020), {}),
    ],
)
def test_deep_tiffs_under_their_range(values, pixel_range, options):
    tifffile.imwrite(
        "a.tif", values, **{"photometric": "rgb" if values.ndim > 2 else None} | options
    )
    expected = GREY if values.ndim == 2 else PICTURE
    assert error("a.tif", expected, Frame(FRAME.size, pixel_range=pixel_range)) == 0


def test_a_png_keeps_the_low_bits_of_its_colours():
    opaque = np.full_like(GREY, 65535, np.uint16)
    imagecodecs.imwrite("a.png", np.dstack([PICTURE.astype(np.uint16) * 4, opaque]))
    assert error("a.png", PICTURE, Frame(FRAME.size, pixel_range=(0, 1020))) == 0


def test_a_tiff_is_refused_for_its_real_cause():
    tifffile.imwrite("bands.tif", np.zeros((8, 8, 7), np.uint16), planarconfig="contig")
    tifffile.imwrite("hot.tif", PICTURE.astype(np.float32), photometric="rgb")
    Image.fromarray(PICTURE).save("cut.tif", compression="tiff_lzw")
    os.truncate("cut.tif", 60)
    for name, cause in (
        ("bands", "7 channels"),
        ("hot", "30 to 240.*--pixel-range"),
        ("cut", "cut"),
    ):
        with pytest.raises(ImageError, match=f"tif: .*{cause}"):
            load_image(f"{name}.tif", FRAME)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(options):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save("a.jpg", **options)
    whole, expected = Path("a.jpg").read_bytes(), load_image("a.jpg", FRAME)
    for lost in (1, 2):
        Path("a.jpg").write_bytes(whole[:-lost])
        assert error("a.jpg", expected) == 0
    restart = whole.find(b"\xff\xd1")
    for end in (len(whole) - 40, max(restart, len(whole) // 2)):
        Path("a.jpg").write_bytes(whole[:end])
        with pytest.raises(ImageError, match="truncated"):
            load_image("a.jpg", FRAME)


def test_a_named_pipe_does_not_hang():
    os.mkfifo("x.jpg")
    with pytest.raises(ImageError, match="a pipe"):
        load_image("x.jpg", FRAME)


def test_an_image_too_large_for_the_memory_is_one_failure(monkeypatch):
    Image.fromarray(PICTURE).save("a.png")
    monkeypatch.setattr(Image.Image, "resize", Mock(side_effect=MemoryError))
    assert decode(["a.png"], FRAME).failures[0].message == "too large for the memory that is left"


def test_pillows_warnings_stay_inside(recwarn):
    images._formats.cache_clear()
    Image.fromarray(PICTURE).save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0")
    load_image("a.jpg", FRAME)
    assert not recwarn


def test_bytes_decode_like_their_file():
    Image.fromarray(PICTURE).save("a.jpg")
    assert (load_image(Path("a.jpg").read_bytes(), FRAME) == load_image("a.jpg", FRAME)).all()
    for content, cause in (
        (b"", "empty"),
        (b"<html>", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (Path("a.jpg").read_bytes()[:-80], "damaged"),
    ):
        with pytest.raises(ImageError, match=cause):
            load_image(content, FRAME)


@pytest.mark.parametrize("size", [(20, 20), (9, 31), (33, 7)])
def test_working_in_bands_gives_pillows_pixels_but_for_rounding(size, monkeypatch):
    monkeypatch.setattr(images.depth, "_BAND_PIXELS", 500)
    monkeypatch.setattr(images, "_PIXELS_COPIED", 500)
    noise = np.random.default_rng(0).integers(0, 256, (53, 71, 4), np.uint8)
    layer, page = Image.fromarray(noise), Image.new("RGB", (71, 53), "white")
    page.paste(layer, mask=layer)
    cropped = ImageOps.fit(page, size[::-1], Image.BICUBIC)
    assert error(layer, np.array(cropped), Frame(size, "crop", None, "bicubic")) < 0.5
    assert error(layer, np.array(page.resize(size[::-1], Image.BILINEAR)), Frame(size)) < 0.5
    deep = Image.fromarray(noise[..., 0].astype(np.uint16) * 257)
    assert error(deep, noise[..., 0], Frame((53, 71))) == 0
