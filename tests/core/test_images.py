import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from modekit.core import Frame, InputError, images, load_image
from modekit.core.images import ImageError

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
