"""The families that a setting can name."""

from collections.abc import Iterable

from modekit.train.config.plugins import Plugins, short_name
from modekit.train.styles.families import appearance, camera
from modekit.train.styles.families.family import StyleFamily

FAMILIES: dict[str, type[StyleFamily]] = {
    "fourier": appearance.Fourier,
    "filters": appearance.Filters,
    "tones": appearance.Tones,
    "outlines": appearance.Outlines,
    "exposure": camera.Exposure,
    "white-balance": camera.WhiteBalance,
    "blur": camera.Blur,
    "noise": camera.Noise,
    "resolution": camera.Resolution,
    "compression": camera.Compression,
    "adain": appearance.AdaIN,
}
DEFAULT_FAMILIES = tuple(name for name in FAMILIES if name != "adain")
OTHER_FAMILIES = Plugins[StyleFamily]("family", StyleFamily, "modekit.families")


def find_family(name: str) -> type[StyleFamily]:
    return FAMILIES.get(name) or OTHER_FAMILIES.find(name, FAMILIES)


def build_families(
    names: Iterable[str], size: tuple[int, int], pretrained: bool = False
) -> dict[str, StyleFamily]:
    """Each under its name without a folder."""
    return {
        short_name(name): (
            appearance.AdaIN(size, pretrained) if name == "adain" else find_family(name)()
        )
        for name in names
    }
