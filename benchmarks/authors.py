"""MODE-F's losses in the authors' code and in ours, from the same weights, batches and providers.

    python benchmarks/authors.py PACS [CHECKOUT] [--steps 200] [--size 48]

CHECKOUT is a copy of github.com/Rxsw/MODE, whose own training loop runs. Both have the recipe
`pacs` with the exact search, in float32 and without dropout, whose masks would differ. Without
CHECKOUT the other run is ours again, from weights that differ by a millionth: what rounding does.
"""

import argparse
import contextlib
import importlib
import io
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from common import hardware
from torch import Tensor, nn

from modekit.cli.show import table
from modekit.train.config.settings import Settings
from modekit.train.data.batches import Batches
from modekit.train.data.dataset import Dataset
from modekit.train.data.examples import Batch
from modekit.train.engine.method import updater_for
from modekit.train.fit.fitting import fitted_to
from modekit.train.fit.recipe import configure
from modekit.train.hardware.cpu import keep_freed_memory
from modekit.train.methods.mode.objective import Mode
from modekit.train.methods.registry import build_method
from modekit.train.models.classifier import Classifier

Steps = list[tuple[Batch, Tensor]]  # each with its images' providers


def ours(
    method: Mode, settings: Settings, batches: Batches, count: int
) -> tuple[np.ndarray, Steps]:
    """The clean and the explored loss at each step."""
    update, steps, found = updater_for(method, settings), [], []
    for step in range(count):
        batch = batches[step]
        with torch.random.fork_rng():  # the step draws the same providers again
            steps.append((batch, method.explorer.palette(batch.images, batch.domains).slots[:, 1:]))
        losses = method.step(batch, update)
        found.append([losses[name].item() for name in ("clean_loss", "explored_loss")])
    return np.array(found), steps


def theirs(checkout: Path, start: Classifier, settings: Settings, steps: Steps) -> np.ndarray:
    sys.path.insert(0, str(checkout))
    sys.modules["utils.data_reader"] = ModuleType("unused")  # it would need h5py and OpenCV
    code, options, rates = importlib.import_module("main"), settings.options, settings.optimizer
    model = code.resnet18(num_classes=start.head.out_features)
    model.load_state_dict(start.backbone.state_dict() | start.head.state_dict(prefix="fc."))
    model.dropout = nn.Identity()
    search = code.MODE_F(
        "cpu", 1, options["providers"] + 1, options["search_steps"], options["step_size"]
    )
    lenders = (column for _, providers in steps for column in providers.T)
    search.shuffle_data = lambda spectra: spectra[next(lenders)]
    optimizer = torch.optim.SGD(
        model.parameters(), rates.lr, rates.momentum, weight_decay=rates.weight_decay
    )
    images = [((batch.images - start.mean) / start.std).contiguous() for batch, _ in steps]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = SimpleNamespace(
            train_loader=[
                ((x, b.labels), b.domains) for x, (b, _) in zip(images, steps, strict=True)
            ],
            task_model=model,
            task_model_optimizer=optimizer,
            task_model_scheduler=torch.optim.lr_scheduler.ConstantLR(optimizer, 1),
            MODE=search,
            criterion=nn.CrossEntropyLoss(),
            device="cpu",
            output_path=folder,
            current_times=0,
            val=lambda **_: (1, 0),  # only the losses of training are compared
            test=lambda **_: (1, 0),
        )
        length = {"num_epochs": 1, "save_epoch": 1, "move_step": options["search_steps"]}
        code.Trainer.train(trainer, SimpleNamespace(beta=options["beta"], **length))
        return np.array(torch.load(f"{folder}/log_0.pth")["train_loss"][::2]).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path)
    parser.add_argument("checkout", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--size", type=int, default=48)
    given = parser.parse_args()
    keep_freed_memory()
    own = {"size": given.size, "target": "sketch", "device": "cpu", "model.dropout": 0}
    settings = configure({"preset": "pacs"} | own)
    sources = Dataset(given.pacs, settings.data).sources(settings)
    settings, dataset = fitted_to(settings, sources), sources.dataset
    counts = len(dataset.classes), len(dataset.domain_names), len(dataset)
    start, method = (build_method(settings, *counts, fresh=True).train() for _ in range(2))
    batches = Batches(sources.examples(sources.training), settings, torch.device("cpu"))
    with torch.random.fork_rng():
        first, steps = ours(method, settings, batches, given.steps)
    if given.checkout:
        both = first, theirs(given.checkout, start.classifier, settings, steps)
    else:
        with torch.no_grad(), torch.random.fork_rng():
            for weight in start.parameters():
                weight *= 1 + 1e-6 * torch.randn_like(weight)
        both = first, ours(start, settings, batches, given.steps)[0]

    rows = []
    for part in [np.arange(1), *np.array_split(np.arange(given.steps), 4)]:
        means = [each[part, kind].mean() for kind in (0, 1) for each in both]
        figures = *means, np.abs(both[0] - both[1])[part].mean()
        rows.append([f"{part[0] + 1} to {part[-1] + 1}", *(f"{each:.4f}" for each in figures)])
    print(hardware())
    table(["steps", "clean: ours", "other", "explored: ours", "other", "a step's gap"], rows)


if __name__ == "__main__":
    main()
