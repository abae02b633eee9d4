"""What to do next. Each line ends in a command to copy."""

from dataclasses import replace

from modekit.core.console import command_line
from modekit.core.data.reading import Reading, flags_of
from modekit.core.data.site import Site
from modekit.core.depth import PixelRange
from modekit.core.files import StrPath
from modekit.core.model import Model
from modekit.core.run import Run, run_of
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
    advice, strong = [], referee if found.referee and found.referee.weight else None
    sure = bool(found.labels and found.labels.coverage)
    untried = not found.adapted or (strong and found.referee and found.referee.independent)
    if found.verdict != "near" and untried:
        teacher = ["--teacher", _path_of(strong)] if strong else []
        given = ["--labels", labels] if labels else []
        why = "Adapt the model to the site" if run else "Adapt the RUN that this file came from"
        advice.append(line(why, "adapt", run.path if run else "RUN", *site, *teacher, *given))
        if run and not referee and model.card.method != "probe":
            advice.append(
                line("Train a stronger --referee and --teacher", *_auto(run, model, at.data))
            )
    if not sure:
        anew = bool(labels) or any(each.labelled for each in model.card.adapted)
        draw = ["--seed", seed + anew, "--out", f"labels-{seed + anew}.csv"] * bool(seed + anew)
        advice.append(line("To be sure, label 50 images", "label", own, *site, *draw))
    if found.verdict == "near" or not advice:
        needed = flags_of({"pixel_range": at.reading.get("pixel_range"), "data": at.data})
        advice.append(line("To deploy it", "export" if run else "serve", own, *needed))
    return advice


def _auto(run: Run, model: Model, data: StrPath | None) -> list[object]:
    manifest = run.manifest()
    some = manifest.settings.get("target") or manifest.settings.get("sources")
    sources = ["--sources", ",".join(model.card.sources)] if some else []
    read = {
        k: v
        for k, v in manifest.settings["data"].items()
        if k in Reading.__annotations__ or k == "group_by"
    }
    return [
        "train",
        data or manifest.data,
        "--auto",
        *sources,
        *flags_of({k: v for k, v in read.items() if v != "auto"}),
    ]


def _path_of(model: Model) -> object:
    return run.path if (run := run_of(model)) else getattr(model, "path", "MODEL")
