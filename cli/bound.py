"""`modekit bound`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from modekit.cli.flags import Given, takes_reading
from modekit.cli.models import AnyModel, Device, Target, open_model
from modekit.cli.show import Json, say, table
from modekit.cli.site import Baseline, FailOn, Report, Seed, conclude, show_site
from modekit.cli.training import MovedData, OwnMethod

if TYPE_CHECKING:
    from modekit.theory import Diagnosis
    from modekit.theory.transport import SourceDistance

_FOR_RUNS = (
    *("data", "method", "samples", "network_samples"),
    *("b0", "b1", "loss_cap", "diameter", "weight_lipschitz", "confidence"),
)


@takes_reading
def bound(
    context: Context,
    model: AnyModel = None,
    target: Target = None,
    baseline: Baseline = None,
    fail_on: FailOn = None,
    report: Report = None,
    data: MovedData = None,
    *,
    reading: Given,
    method: OwnMethod = None,
    samples: Annotated[
        int | None, Option(help="Styles in a distance. [default: 300; MODE-A 128]")
    ] = None,
    network_samples: Annotated[int, Option(help="Images for the risks and slopes.")] = 128,
    b0: Annotated[float, Option(help="Assumed for epsilon.")] = 1.0,
    b1: Annotated[float, Option(help="Assumed for epsilon.")] = 1.0,
    loss_cap: Annotated[float, Option(help="Assumed for epsilon: the largest loss.")] = 10.0,
    diameter: Annotated[float, Option(help="Assumed for epsilon: of the weights' space.")] = 1.0,
    weight_lipschitz: Annotated[
        float, Option(help="Assumed for epsilon: the loss's slope in the weights.")
    ] = 1.0,
    confidence: Annotated[float, Option(help="The probability with which epsilon holds.")] = 0.95,
    device: Device = "auto",
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Say how far a site is, and estimate Theorem 2's terms."""
    from modekit import theory
    from modekit.api import site_for
    from modekit.core.model import is_onnx
    from modekit.core.outputs import protect

    protect(report, "report")
    constants = theory.Constants(b0, b1, loss_cap, diameter, weight_lipschitz, confidence)
    if is_onnx(model):
        _warn_of_flags_for_runs(context)
        predictor = open_model(model, device)
        site = site_for(predictor, target, seed, None, reading)
        result = theory.diagnose(predictor, site, baseline=baseline, seed=seed, **reading)
        result.notes.append("Theorem 2's terms need the run and its images, so they are left out.")
    else:
        from modekit.theory import from_run
        from modekit.train import load_run

        result = from_run.bound(
            load_run(model, device=device, method=method),
            target=target,
            baseline=baseline,
            data=data,
            samples=samples,
            network_samples=network_samples,
            constants=constants,
            seed=seed,
            **reading,
        )
    if not json:
        show_diagnosis(result)
    conclude(result, report, fail_on, json)


def _warn_of_flags_for_runs(context: Context) -> None:
    from modekit.core.console import log

    sources = {name: context.get_parameter_source(name) for name in _FOR_RUNS}
    if given := [name for name, source in sources.items() if source and source.name != "DEFAULT"]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        log.warning("Ignored, as Theorem 2's terms need a run and this is an ONNX file: %s", flags)


def show_diagnosis(d: "Diagnosis") -> None:
    show_site(d)
    _show_distances("signatures", d.signatures)
    if d.terms:
        _show_distances(f"whole styles ({d.style})", d.sources)
        _show_terms(d)
    if d.parent:
        _show_adaptation(d)


def _show_distances(kind: str, distances: "dict[str, SourceDistance]") -> None:
    from modekit.theory.report.page import number

    say(f"\nWasserstein-1 between {kind}, {next(iter(distances.values())).size} a side")
    rows = [
        [
            name,
            f"{found.weight:.2f}",
            number(found.distance),
            " to ".join(map(number, found.interval)),
            *map(number, (found.floor, found.target_floor, found.excess)),
        ]
        for name, found in distances.items()
    ]
    table(["to", "weight", "W", "95% of draws", "its floor", "target's floor", "excess"], rows)


def describe_mixture(alpha: Sequence[float], slots: Sequence[str]) -> str:
    """Each source's part of a mixture. A source may lend the styles of several images."""
    parts: defaultdict[str, list[float]] = defaultdict(list)
    for weight, source in zip(alpha, slots, strict=True):
        if weight > 0.005:
            parts[source].append(weight)
    return " + ".join(
        f"{sum(weights):.2f} {source}" + (f" ({len(weights)} images)" if len(weights) > 1 else "")
        for source, weights in parts.items()
    )


def _show_terms(d: "Diagnosis") -> None:
    from modekit.theory.report.page import number

    assert d.explored and d.terms and d.risks and d.lipschitz_estimates and d.epsilon_parts
    explored, slopes, parts = d.explored, d.lipschitz_estimates, d.epsilon_parts
    restyled = d.restyled_risk
    assert restyled
    mixture = describe_mixture(explored.alpha, explored.slots)
    floor = f"floor {number(explored.control_floor)}"
    rows = [
        ("W to the styles before the search", explored.unexplored, ""),
        ("W to the explored styles", explored.distance, f"{explored.size} a side"),
        ("  to those that MODE-F would explore", explored.mode_f_distance, ""),
        ("  the target's floor at that size", explored.floor, ""),
        ("W to the nearest mixture", explored.min_distance, mixture),
        ("  of the sources' styles alone, as in MODE-F", explored.mode_f_min_distance, ""),
        (f"  the same for held-out {explored.control_source}", explored.control, floor),
        ("Lipschitz estimate", d.lipschitz, f"largest secant {number(slopes.secant)}"),
        ("Risk on the sources", d.risk, f"beta {d.beta:g}, clean {number(d.risks.clean)}"),
        ("Risk in the target's styles", restyled.risk, "the theorem's assumption, measured"),
        (
            f"  its upper {restyled.confidence:.0%} limit",
            restyled.upper,
            _vacuity(restyled.vacuous),
        ),
        ("Source term", d.terms.source, ""),
        ("Exploration term", d.terms.exploration, ""),
        ("Bound on the target's risk (Eq. 52)", d.bound, _vacuity(d.vacuous)),
        ("  the true risk, from the class folders", d.check.risk if d.check else None, ""),
        ("  the loss of a uniform guess", d.uniform_guess_risk, ""),
        ("  with the secant alone", d.secant_total, "a heuristic"),
        ("Epsilon (Corollary 1)", d.terms.epsilon, "beside the bound, not in it"),
        *((f"  {name.replace('_', ' ')}", value, "") for name, value in vars(parts).items()),
    ]
    say()
    shown = [[name, number(value), note] for name, value, note in rows if value is not None]
    table(["Theorem 2", "", ""], shown, left=3)
    say("\nAssumed: " + ", ".join(f"{name} {value:g}" for name, value in vars(d.constants).items()))
    for assumption in d.assumptions or ():
        say(assumption)
    say(
        f"A test of the first: shuffling the sources' styles takes their risk from "
        f"{number(d.risks.clean)} to {number(d.risks.shuffled)}."
    )


def _vacuity(vacuous: bool | None) -> str:
    return "vacuous" if vacuous else "not vacuous"


def _show_adaptation(d: "Diagnosis") -> None:
    from modekit.theory.report.page import adaptation_rows, number

    say()
    rows = [[name, *map(number, values)] for name, *values in adaptation_rows(d)]
    table(["Before and after adapting", "parent", "adapted"], rows)
