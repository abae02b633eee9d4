"""Every test and figure that needs a GPU, in stages. Repeat the command to go on.

    ./dev gpu [PACS] [--minutes N] [--only STAGE,...]

PACS is that data set's folder. A finished stage leaves its output as STAGE.txt under --out, and is
not run again. Training that is stopped, by --minutes or by Ctrl-C, resumes at its step.
"""

import argparse
import math
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

Stages = Mapping[str, Sequence[object]]

HERE = Path(__file__).resolve().parent
PACS_METHODS = ("erm", "mode-f", "mode-a", "mode-x")


def plan(pacs: Path | None, out: Path, seeds: int) -> Stages:
    """The short stages come first."""
    modekit, cuda = [sys.executable, "-m", "modekit.cli"], ["--device", "cuda"]
    stages: dict[str, Sequence[object]] = {
        "doctor": [*modekit, "doctor"],
        "tests": [sys.executable, "-m", "pytest", HERE.parent / "tests", "-m", "cuda", "-n0"],
        "steps": [sys.executable, HERE / "steps.py", *cuda],
    }
    if pacs is None:
        return stages
    run, sweep, photos = out / "run", out / "pacs", pacs / "cartoon"
    short = ["--target", "cartoon", "--method", "erm", "--size", 224, "--epochs", 3]
    resume = ["--resume"] if (run / "run.json").exists() else []
    serving = [sys.executable, HERE / "serving.py", run / "model-fp16.onnx", photos, *cuda]
    stages |= {
        "train": [*modekit, "train", pacs, *short, *cuda, "--out", run, *resume],
        "export": [*modekit, "export", run, "--precision", "fp16"],
        "inference": [sys.executable, HERE / "inference.py", run, photos, *cuda],
        "serving": [*serving, "--images", 2000],
        "soak": [*serving, "--soak", 20_000],
    }
    for count in range(1, seeds + 1):  # a whole table of one seed, before the next seed
        for method in PACS_METHODS:
            options = ["--size", 224, "--methods", method, "--seeds", count, *cuda]
            stages[f"pacs-{method}-{count}"] = [*modekit, "sweep", pacs, *options, "--out", sweep]
        stages[f"table-{count}"] = [*modekit, "table", sweep, "--format", "markdown"]
    return stages


def run_stages(stages: Stages, out: Path, seconds: float) -> dict[str, str]:
    """What became of each. One that fails does not keep the others from running."""
    deadline, outcomes = time.monotonic() + seconds, {}
    out.mkdir(parents=True, exist_ok=True)
    for name, command in stages.items():
        finished, log = out / f"{name}.txt", out / f"{name}.log"
        if finished.exists():
            outcomes[name] = "finished"
        elif (left := deadline - time.monotonic()) <= 0:
            outcomes[name] = "not begun"
        else:
            print(f"{name}: running, into {log}", flush=True)
            outcomes[name] = run_stage(command, log, left)
            print(log.read_text(errors="replace")[-4000:], flush=True)
            if outcomes[name] == "finished":
                log.replace(finished)
            elif outcomes[name] == "stopped":
                deadline = 0
    return outcomes


def run_stage(command: Sequence[object], log: Path, seconds: float) -> str:
    words = list(map(str, command))
    with log.open("wb") as file, subprocess.Popen(words, stdout=file, stderr=file) as process:
        try:
            return "failed" if process.wait(seconds if seconds < math.inf else None) else "finished"
        except subprocess.TimeoutExpired:
            process.terminate()  # training ends its step, and saves
        except KeyboardInterrupt:  # which the stage has received too
            pass
        process.wait()
    return "stopped"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pacs", type=Path, nargs="?", metavar="PACS")
    parser.add_argument("--out", type=Path, default=Path("sweeps/gpu"))
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--seeds", type=int, default=3, help="for the table")
    parser.add_argument("--only", metavar="STAGE,...")
    given = parser.parse_args()
    if given.pacs and not (given.pacs / "cartoon").is_dir():
        parser.error(f"{given.pacs} is not PACS: it has no folder cartoon")
    stages = plan(given.pacs, given.out, given.seeds)
    names = given.only.split(",") if given.only else list(stages)
    if not set(names) <= stages.keys():
        parser.error(f"the stages are: {', '.join(stages)}")
    require_gpu()
    outcomes = run_stages({name: stages[name] for name in names}, given.out, 60 * given.minutes)
    for name, outcome in outcomes.items():
        print(f"{name:16} {outcome}")
    sys.exit(any(outcome != "finished" for outcome in outcomes.values()))


def require_gpu() -> None:
    """Without one the tests would all be skipped, and count as finished."""
    import torch

    from modekit.infer.runtime import gpu_obstacle
    from modekit.train.hardware.devices import cuda_obstacle

    if obstacle := cuda_obstacle(torch.device("cuda")) or gpu_obstacle("cuda"):
        sys.exit(f"No stage can run: {obstacle}")


if __name__ == "__main__":
    main()
