"""DICOM files, as a viewer shows them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from modekit.core.depth import PixelRange, Samples, UnsupportedImage, eight_bit
from modekit.core.files import StrPath, open_bytes

SUFFIXES = (".dcm", ".dicom")
_MARK, _MARK_AT = b"DICM", 128


def is_dicom(file: IO[bytes]) -> bool:
    file.seek(_MARK_AT)
    mark = file.read(len(_MARK))
    file.seek(0)
    return mark == _MARK


def has_bare_name(name: str) -> bool:
    """Whether a scanner may have named it, as IM0001 or by a UID. DICOMDIR is its index."""
    extension = name.rpartition(".")[2] if "." in name else "0"
    return extension.isdecimal() and name.upper() != "DICOMDIR"


def is_dicom_file(path: StrPath) -> bool:
    with suppress(OSError, ValueError), open_bytes(path) as file:
        return is_dicom(file)
    return False


def patient_of(path: str) -> str:
    """Empty if the file names none."""
    with suppress(OSError, UnsupportedImage), open_bytes(path) as file, _reading() as pydicom:
        return str(pydicom.dcmread(file, specific_tags=["PatientID"]).get("PatientID") or "")
    return ""


def frames_of(file: IO[bytes]) -> int:
    with suppress(UnsupportedImage), _reading() as pydicom:
        return int(pydicom.dcmread(file, stop_before_pixels=True).get("NumberOfFrames") or 1)
    return 1


def shown(file: IO[bytes], pixel_range: PixelRange | None, max_pixels: float) -> Samples | None:
    """The first frame in 8 bits, or None if it is too large. Its own window wins over the range."""
    with _reading() as pydicom:
        header = pydicom.dcmread(file, stop_before_pixels=True)
        if "Rows" not in header:
            raise UnsupportedImage("a DICOM file without a picture")
        if header.Rows * header.Columns > max_pixels:
            return None
        file.seek(0)
        values, kind = pydicom.pixels.pixel_array(file, index=0), header.PhotometricInterpretation
        if kind == "PALETTE COLOR":
            return eight_bit(pydicom.pixels.apply_color_lut(values, header), None)
        white = 2**header.BitsStored - 1
        if not kind.startswith("MONOCHROME"):
            return eight_bit(values, (0, white))
        scaled = pydicom.pixels.apply_modality_lut(values, header)
        if header.get("VOILUTSequence"):
            bits = header.VOILUTSequence[0].LUTDescriptor[2]
            scaled, pixel_range = pydicom.pixels.apply_voi(scaled, header), (0, 2**bits - 1)
        elif header.get("WindowWidth") and header.get("WindowCenter") is not None:
            centre, width = (
                float(np.ravel(header.get(f"Window{k}"))[0]) for k in ("Center", "Width")
            )
            pixel_range = centre - width / 2, centre + max(width / 2 - 1, 1 - width / 2)
        elif pixel_range is None:  # as a viewer does: all of the stored bits, or else of the values
            plain = header.BitsStored < 16 and scaled is values and values.dtype.kind == "u"
            low, high = float(scaled.min()), float(scaled.max())
            pixel_range = (0, white) if plain else (low, max(high, low + 1))
    levels = eight_bit(scaled.astype(np.float32), pixel_range)
    return 255 - levels if kind == "MONOCHROME1" else levels


@contextmanager
def _reading() -> Iterator[Any]:
    import pydicom

    warnings.filterwarnings("ignore", module="pydicom")  # its remarks name no file
    try:
        yield pydicom
    except UnsupportedImage:
        raise
    except Exception as error:  # it raises a dozen kinds on a damaged file
        cause = " ".join(str(error).split())[:300]
        raise UnsupportedImage(f"a DICOM file that cannot be decoded ({cause})") from error
