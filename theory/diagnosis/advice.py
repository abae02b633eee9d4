"""What to do next. Each line ends in a command to copy."""

from dataclasses import replace
from pathlib import Path

from modekit.core.console import command_line
from modekit.core.data.reading import flags_of
from modekit.core.data.site import Site
from modekit.core.depth import PixelRange
from modekit.core.files import StrPath
from modekit.core.model import Model
from modekit.core.run import run_of
from modekit.theory.diagnosis.results import Assessment


def advise(
    found: Assessment,
    model: Model,
    referee: Model | None,
    labels: StrPath | None,
    seed: int,
    at: Site,
    lacking: PixelRange | None,
) -> list[str]:
    def line(why: str, *words: object) -> str:
        return f"{why}: {command_line(['modekit', *words])}"

    run, own, site = run_of(model), _path_of(model), ["--target", found.target, *at.flags()]
    if lacking:
        again = replace(at, reading={**at.reading, "pixel_range": lacking}).flags()
        return [line("The images lack their pixel range", "diagnose", own, *site[:2], *again)]
    if not found.complete:
        return [
            line(
                "Find the files that cannot be read",
                "check",
                at.dataset.name,
                *flags_of(at.reading),
            )
        ]
    advice, needed = [], flags_of({"pixel_range": at.reading.get("pixel_range"), "data": at.data})
    sure = found.estimated_from == "labels"
    draw: list[object] = (
        ["--out", labels] if labels and Path(labels).suffix.lower() == ".csv" else []
    )
    draw += ["--seed", seed] * bool(seed)
    if not found.in_doubt:
        advice += [line("To be sure, label 50 images", "label", own, *site, *draw)] * (not sure)
        return [*advice, line("To deploy it", "export" if run else "serve", own, *needed)]
    start = (run.before_adapting() if found.adapted else run.path) if run else "RUN"
    whose = "the model" if run else "the RUN that this file came from"
    adapt: list[object] = ["adapt", start, *site]
    if referee and found.referee and found.referee.weight and found.referee.independent:
        adapt += ["--teacher", _path_of(referee)]
    if labels and found.labels and found.labels.images > found.labels.learned:
        advice.append(line(f"Adapt {whose} with these labels", *adapt, "--labels", labels))
    else:
        more = "more " * bool(labels or sure)
        advice.append(line(f"Label 50 {more}images", "label", own, *site, *draw))
        file = labels if "--out" in draw else "labels.csv"
        advice.append(
            line(f"Then adapt {whose}, and learn how good it is", *adapt, "--labels", file)
        )
    return advice


def _path_of(model: Model) -> object:
    return run.path if (run := run_of(model)) else getattr(model, "path", "MODEL")
