"""The families that a setting can name."""

from collections.abc import Iterable

from modekit.train.config.plugins import Plugins, short_name
from modekit.train.styles.families import appearance, camera, geometry
from modekit.train.styles.families.family import StyleFamily

GEOMETRY: dict[str, type[geometry.Geometric]] = {"scale": geometry.Scale, "turns": geometry.Turns}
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
    "stain": appearance.Stain,
    "background": appearance.Background,
    "adain": appearance.AdaIN,
    **GEOMETRY,
}
DEFAULT_FAMILIES = tuple(name for name in FAMILIES if name not in ("adain", *GEOMETRY))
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
