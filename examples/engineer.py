"""Ship a small model to a site that has no labels. PACS's sketches stand in for that site.

    python examples/engineer.py PACS

It downloads CLIP, DINOv2 and ResNet-18.
"""

import logging
import sys
from pathlib import Path

from modekit.core import label
from modekit.export import export
from modekit.theory import diagnose
from modekit.train import adapt, load_run, train, train_auto


def main(data: Path, site: str = "sketch", steps: int = 200, **settings: object) -> Path:
    """`settings` go to both trainings, and `steps` is the length of the adaptation."""
    out = Path("runs/engineer")
    best = train_auto(data, target=site, out=out / "best", settings=settings)
    small = train(data, target=site, out=out / "small", settings=settings)

    found = diagnose(load_run(small.run), data / site, referee=load_run(best.run))
    print(f"The site is {found.verdict}.", *found.changes)
    print(f"Estimated accuracy: {found.estimated_accuracy:.0%}. True: {small.target_accuracy:.0%}.")

    adapted = adapt(
        small.run, target=site, teacher=best.run, out=out / "adapted", settings={"steps": steps}
    )
    sample = label(load_run(adapted.run), data / site, out=out / "labels.csv")
    print(f"To be sure of the adapted model, label the images on {sample.page}.")
    return export(adapted.run, out=out / "model.onnx").path


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print(f"Serve it with: modekit serve {main(Path(sys.argv[1]))}")
