"""`modekit demo`: the whole chain on drawn images."""

from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Option

from modekit.cli.bound import show_diagnosis
from modekit.cli.show import Json, percent, print_json, say, table

_TARGET = "fog"


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: modekit-demo]")] = None,
    steps: Annotated[int, Option(min=1, help="Training steps for each method.")] = 200,
    json: Json = False,
) -> None:
    """Train, export, predict and diagnose, on shapes drawn here."""
    from modekit.core.console import command_line, log
    from modekit.core.data.shapes import draw_shapes
    from modekit.core.files import require_empty
    from modekit.export import export
    from modekit.infer import predict
    from modekit.theory.from_run import bound
    from modekit.train import train

    names = (Path("modekit-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
    out = out or next(name for name in names if not name.exists())
    require_empty(out)
    data, run, model = out / "data", out / "mode-f", out / "model.onnx"
    log.info("Drawing shapes in four styles. The models never see '%s'", _TARGET)
    draw_shapes(data)
    results = {
        method: train(
            data,
            target=_TARGET,
            method=method,
            out=out / method,
            backbone="convnet",
            steps=steps,
            lr=3e-3,
            settings={"data.cache": "off", "evaluate_every": 100},
        )
        for method in ("erm", "mode-f")
    }
    exported = export(run, out=model)
    predicted = predict(model, data / _TARGET, out=out / "predictions.csv")
    diagnosis = bound(run, target=data / _TARGET)
    if json:
        return print_json({"out": out, "train": results, "export": exported, "bound": diagnosis})

    rows = [
        [
            name,
            percent(r.validation_accuracy),
            percent(r.target_accuracy),
            f"{r.seconds_per_step:.3f}",
        ]
        for name, r in results.items()
    ]
    say()
    table(["method", "sources", f"{_TARGET} (unseen)", "seconds a step"], rows)
    say("One short run each is too few to rank them. `modekit sweep` compares methods over seeds.")
    say(f"\nMODE-F is exported as {model}.")
    say(f"Its {predicted.images} predictions for {_TARGET} are in {out / 'predictions.csv'}.\n")
    show_diagnosis(diagnosis)
    say(f"\nThe images and both runs are under {out}. Try next:")
    say(f"  modekit explore {command_line([run])}")
    say(f"  modekit evaluate {command_line([model, data / _TARGET])}")
    say("  modekit train YOUR_FOLDER")
