"""What a training step costs: ResNet-18, 224 pixels, batch 16, as ratios within one run.

    python benchmarks/steps.py [--device cuda] [--memory] [--no-exact]

modekit's steps include drawing and augmenting the batch. The plain ones get it ready-made.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import plain
import torch
from common import hardware, interleaved, run

from modekit.cli.show import table
from modekit.core.data.shapes import draw_shapes
from modekit.train.config.settings import Settings
from modekit.train.data.batches import Batches
from modekit.train.data.dataset import Dataset
from modekit.train.data.sources import Sources
from modekit.train.engine.method import updater_for, use_bfloat16
from modekit.train.hardware.devices import choose_device, uses_bfloat16
from modekit.train.methods.registry import build_method, resolve

COMMON = {"batch_size": 16, "model.pretrained": False, "data.cache": "off"}
_AS_PRETRAINED: dict[str, object] = {"chain": 1, "consistency": 0}
STEPS: dict[str, dict[str, object]] = {
    "erm": {"method": "erm"},
    "mode-f, random": {"method": "mode-f", "search": "random"},
    "mode-f, fast": {"method": "mode-f"},
    "mode-a, fast": {"method": "mode-a"},
    "mode-x, share=0.5": {"method": "mode-x", "share": 0.5} | _AS_PRETRAINED,
    "mode-x": {"method": "mode-x"} | _AS_PRETRAINED,
    "mode-f, exact, 8 providers": {"method": "mode-f", "search": "exact", "providers": 8},
}
BARE = "plain erm"


def our_step(settings: Settings, sources: Sources, device: torch.device) -> Callable[[], object]:
    dataset = sources.dataset
    method = build_method(settings, 7, len(dataset.domain_names), len(dataset)).to(device).train()
    use_bfloat16(method, uses_bfloat16("auto", device))
    update, numbers = updater_for(method, settings), count()
    batches = Batches(sources.examples(sources.training), settings, device)
    return lambda: method.step(batches[next(numbers)], update)


def repeated(step: Callable[[], object], device: torch.device) -> None:
    for _ in range(20 if device.type == "cuda" else 1):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="also the peaks of whole processes")
    parser.add_argument("--no-exact", action="store_true", help="leave out the two slow steps")
    parser.add_argument("--only", choices=STEPS, help="take --rounds such steps, and stop")
    given = parser.parse_args()
    device = choose_device(given.device)
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as folder:
        draw_shapes(Path(folder), each=4)
        settings = resolve(COMMON | {"size": given.size})
        sources = Dataset(folder, settings.data).sources(settings)
    own = {name: resolve(COMMON | STEPS[name] | {"size": given.size}) for name in STEPS}
    if given.only:
        interleaved({given.only: our_step(own[given.only], sources, device)}, given.rounds)
        return

    batch = Batches(sources.examples(sources.training), settings, device)[0]
    steps = {BARE: plain.erm_step(batch.images, batch.labels)}
    steps |= {name: our_step(own[name], sources, device) for name in STEPS}
    steps["plain mode-f, exact, 8 providers"] = plain.mode_f_step(batch.images, batch.labels)
    jobs = {name: partial(repeated, step, device) for name, step in steps.items()}
    quick = {name: job for name, job in jobs.items() if "exact" not in name}
    jobs = quick if given.no_exact else jobs
    interleaved(jobs if device.type == "cuda" else quick, 1)  # warm-up
    seconds = interleaved(jobs, given.rounds)

    def ratio(name: str, base: str) -> str:
        ratios = [a / b for a, b in zip(seconds[name], seconds[base], strict=True)]
        return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    print(torch.cuda.get_device_name(device) if device.type == "cuda" else hardware())
    rows = [[name, ratio(name, BARE), ratio(name, "erm")] for name in jobs]
    table(["step", "in plain steps", "in modekit's ERM steps"], rows)
    if given.memory:
        for name in ("erm", "mode-f, fast", "mode-x"):
            command = [sys.executable, __file__, "--only", name, "--size", given.size, "--rounds"]
            idle, peak = (run([*command, rounds])[1] for rounds in (0, 2))
            print(f"Peak memory of {name}: {peak:.0f} MB, of which the steps add {peak - idle:.0f}")


if __name__ == "__main__":
    main()
