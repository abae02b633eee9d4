"""How often a heat map's peak lies on the drawn shape, for new images in the sources' styles.

    python benchmarks/heat_maps.py [--backbone dinov2 --size 84] [--images 120]

`convnet` is trained with ERM. Any other backbone stays frozen, and gets a head.
"""

import argparse
import tempfile
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np

from modekit.core import load_image
from modekit.core.data import shapes
from modekit.core.evaluation.heat_maps import heat_map
from modekit.train import load_run, train

SOURCES = ("chalk", "paint", "stripes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="convnet")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--images", type=int, default=120)
    given = parser.parse_args()
    scratch = given.backbone == "convnet"
    recipe = {"method": "erm", "steps": 160, "batch_size": 16, "lr": 3e-3} if scratch else {}
    with tempfile.TemporaryDirectory() as name:
        data, run = Path(name, "data"), Path(name, "run")
        shapes.draw_shapes(data, each=40 if scratch else 10)
        network = {"backbone": given.backbone, "size": given.size}
        train(data, target="fog", out=run, **network, **recipe or {"method": "probe"})
        model = load_run(run)

    found = []
    kinds = islice(cycle(product(SOURCES, shapes.SHAPES)), given.images)
    for seed, (style, shape) in enumerate(kinds, 1):
        drawn = shapes.draw_shape(shape, style, np.random.default_rng(seed))
        image, again = load_image(drawn, model.card.frame), np.random.default_rng(seed)
        shapes.STYLES[style](again)
        mask = (255 * shapes._mask(shape, again)[..., 0]).astype(np.uint8)
        on_shape = load_image(mask, model.card.frame)[..., 0] > 127
        label = int(model.probabilities(image[None]).argmax())
        hit = on_shape.flat[heat_map(model, image, label).argmax()]
        found.append((hit, on_shape.mean(), model.card.classes[label] == shape))
    hits, area, accuracy = np.mean(found, axis=0)
    print(f"On the shape: {hits:.1%} of {len(found)} peaks, and {area:.1%} of the pixels")
    print(f"Accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
