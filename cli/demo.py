"""`modekit demo`: the whole way on synthetic images, from training to an adapted ONNX file."""

import csv
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from modekit.cli.by_class import show_classes
from modekit.cli.show import Json, percent, print_json, say, table
from modekit.cli.site import show_site

if TYPE_CHECKING:
    from modekit.train import TrainResult

_SITE, _LABELS = "ink", 100
_METHODS = {"erm": "ERM, plain training", "mode-f": "MODE-F, the paper's", "mode-x": "MODE-X, ours"}


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: modekit-demo]")] = None,
    steps: Annotated[int, Option(min=1, help="Training steps for each method.")] = 200,
    seed: Annotated[int, Option(min=0, help="Decides the images and the training.")] = 0,
    json: Json = False,
) -> None:
    """Train, diagnose a new site, adapt to it and export, on synthetic shapes."""
    from modekit.core import evaluate, label
    from modekit.core.console import only_warnings
    from modekit.core.data.shapes import LIGHT_ON_DARK, draw_shapes
    from modekit.core.files import require_empty
    from modekit.core.run import keeping_last_run
    from modekit.export import export
    from modekit.infer import Predictor, predict
    from modekit.theory import diagnose, write_report
    from modekit.theory.from_run import bound
    from modekit.train import adapt, load_run

    names = (Path("modekit-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
    out = out or next(name for name in names if not name.exists())
    require_empty(out)
    data, model, report = out / "data", out / "model.onnx", out / "report.html"
    unseen, site = data / _SITE, out / "new-site"
    tell = (lambda text: None) if json else say

    with only_warnings(), keeping_last_run():
        tell(f"1. Drawing light shapes in four styles, and dark ones for a new site: {_SITE}.")
        draw_shapes(data, seed=seed, styles=[*LIGHT_ON_DARK, _SITE])
        truth = _draw_without_labels(site, seed + 1)
        tell(
            "2. Training three small networks, without rotation or zoom. None sees the new site.\n"
        )
        runs = {method: _train(data, method, out, steps, seed) for method in _METHODS}
        parent = load_run(runs["mode-x"].run)
        diagnosis = diagnose(parent, site)
        write_report(diagnosis, report)
        if not json:
            rows = [
                [_METHODS[method], percent(run.validation_accuracy), percent(run.target_accuracy)]
                for method, run in runs.items()
            ]
            table(["accuracy", "on the four styles", "at the new site"], rows)
            say("\n3. Diagnosing MODE-X's model at the new site, without labels.\n")
            show_site(diagnosis)

        tell(f"\n4. Adapting it to those {len(truth)} images, of which {_LABELS} get a label.")
        labels = label(parent, site, count=_LABELS, out=out / "labels.csv").path
        _fill_in(labels, truth)
        settings = {"steps": steps, "data.cache": "off"}
        adapted = adapt(
            parent.run.path, target=site, labels=labels, out=out / "adapted", settings=settings
        )
        tell("5. Exporting the adapted model.\n")
        exported = export(adapted.run, out=model)
        predict(model, unseen, out=out / "predictions.csv")
        before, after = (evaluate(each, unseen) for each in (parent, Predictor(model)))
    if json:
        results = {"out": out, "train": runs, "diagnose": diagnosis, "adapt": adapted}
        results |= {"adapted_accuracy": after.accuracy, "export": exported, "report": report}
        return print_json(results | {"bound": bound(runs["mode-f"].run, target=unseen)})

    say(f"The model is {model}, and its predictions are in {out / 'predictions.csv'}.")
    say(f"The diagnosis, with pictures: {report}")
    say("For your own images: modekit train YOUR_FOLDER --auto")
    change = f"from {percent(before.accuracy)} to {percent(after.accuracy)}"
    say(f"\nOn {after.images} other images of the new site, the accuracy went {change}:\n")
    show_classes(after.per_class, before.per_class)


def _draw_without_labels(folder: Path, seed: int) -> dict[str, str]:
    """The shape in each file, by its name."""
    import numpy as np

    from modekit.core.data.shapes import SHAPES, draw_shape

    folder.mkdir()
    random = np.random.default_rng(seed)
    shapes = {f"{n:04}.png": shape for n, shape in enumerate(random.choice(SHAPES, 400).tolist())}
    for name, shape in shapes.items():
        draw_shape(shape, _SITE, random).save(folder / name)
    return shapes


def _fill_in(labels: Path, truth: dict[str, str]) -> None:
    """What a person would do on the page of `modekit label`."""
    header, *rows = csv.reader(labels.read_text("utf-8-sig").splitlines())
    rows = [[*row[:-1], truth[Path(row[0]).name]] for row in rows]
    with labels.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _train(data: Path, method: str, out: Path, steps: int, seed: int) -> "TrainResult":
    from modekit.train import train

    recipe = {"backbone": "convnet", "lr": 3e-3, "data.cache": "off", "evaluate_every": steps}
    if method == "mode-x":  # the sites differ in style alone, and so do the three methods
        recipe["geometry"] = "none"
    return train(
        data, target=_SITE, method=method, out=out / method, steps=steps, seed=seed, settings=recipe
    )
