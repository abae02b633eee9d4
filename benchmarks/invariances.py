"""The default, with no flag, on synthetic classes that differ in one thing that it could augment.

    python benchmarks/invariances.py [CASE...]

Where it scores under 98%, ERM without augmentation is trained too, to compare it with.
"""

import argparse
import colorsys
import tempfile
from pathlib import Path

import numpy as np
from common import hardware
from PIL import Image, ImageDraw

from modekit.train import load_run, train
from modekit.train.hardware.cpu import keep_freed_memory

ARROW = np.array([1, 0.2 + 0.7j, 0.2 + 0.25j, -1 + 0.25j, -1 - 0.25j, 0.2 - 0.25j, 0.2 - 0.7j])
# Each class's angle in degrees, radius and hue. What a case does not name is random.
CASES: dict[str, list[dict[str, float]]] = {
    "orientation": [{"angle": angle} for angle in (0, 90, 180, 270)],
    "size": [{"radius": radius} for radius in (0.15, 0.22, 0.32)],
    "colour": [{"hue": hue} for hue in (0, 0.12, 0.33)],
}
IMAGES, SIDE = {"source": 120, "target": 480}, 224
NO_AUGMENTATION = {f"augment.{name}": False for name in ("crop", "flip", "jitter")}


def arrow(fixed: dict[str, float], random: np.random.Generator) -> Image.Image:
    angle = fixed.get("angle", random.uniform(0, 360)) + random.uniform(-8, 8)
    radius = fixed.get("radius", random.uniform(0.2, 0.3)) * random.uniform(0.95, 1.05)
    hue = fixed.get("hue", random.random()) + random.uniform(-0.02, 0.02)
    centre = complex(*random.uniform(0.35, 0.65, 2))
    points = SIDE * (centre + radius * ARROW * np.exp(1j * np.radians(angle)))
    colour = colorsys.hsv_to_rgb(hue % 1, *random.uniform(0.7, 1, 2))
    image = Image.new("RGB", (SIDE, SIDE), (int(random.integers(110)),) * 3)
    corners = [(point.real, point.imag) for point in points]
    ImageDraw.Draw(image).polygon(corners, tuple(int(255 * value) for value in colour))
    return image


def measure(case: str, folder: Path) -> str:
    random = np.random.default_rng(0)
    for domain, count in IMAGES.items():
        for label, fixed in enumerate(CASES[case]):
            (place := folder / "data" / domain / f"class {label}").mkdir(parents=True)
            for number in range(count // len(CASES[case])):
                arrow(fixed, random).save(place / f"{number}.png")
    default = train(folder / "data", target="target", out=folder / "default")
    used = load_run(default.run).settings
    line = f"{case}: {default.target_accuracy:.1%}, with {used.options['geometry']}, {used.augment}"
    if default.target_accuracy >= 0.98:
        return line
    asked = {"method": "erm", "settings": NO_AUGMENTATION}
    plain = train(folder / "data", target="target", out=folder / "erm", **asked)
    return f"{line}; ERM without augmentation {plain.target_accuracy:.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    keep_freed_memory()
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(name, Path(scratch)), flush=True)
    print(hardware())
