"""`train`: from a user's arguments to a trial."""

from collections.abc import Mapping, Sequence

from modekit.core.data.index import Data
from modekit.core.errors import InputError
from modekit.core.files import StrPath
from modekit.core.images import Fit
from modekit.core.run import remember
from modekit.train.config.layers import gather
from modekit.train.config.settings import Selection
from modekit.train.data.dataset import Dataset
from modekit.train.engine.method import Method
from modekit.train.fit.further import with_further
from modekit.train.fit.recipe import configure
from modekit.train.fit.result import TrainResult
from modekit.train.fit.trial import Trial
from modekit.train.hardware import distributed
from modekit.train.methods.registry import (
    OTHER_METHODS,
)
from modekit.train.styles.mechanism import StyleMechanism


def train(
    data: Data | None = None,
    *,
    target: str | None = None,
    sources: str | Sequence[str] | None = None,
    method: str | type[Method] | None = None,
    out: StrPath | None = None,
    backbone: str | None = None,
    size: int | str | tuple[int, int] | None = None,
    fit: Fit | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    select_by: Selection | None = None,
    swad: bool | None = None,
    device: str | None = None,
    init: StrPath | None = None,
    add: Data | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    resume: bool = False,
    mechanism: StyleMechanism | None = None,
) -> TrainResult:
    """Train on the domains in `data`, except `target`, which is scored once at the end.

    The keywords from `target` to `init`, but for `out`, are settings, with the meanings and the
    defaults of docs/training.md. Later wins: `preset`, `config`, those keywords, `settings`.

    Args:
        data: A folder of images, a table, a DataFrame or rows.
        method: A name from `list_methods`, `FILE.py:Class`, or a subclass of `Method`.
        out: A new or empty folder for the run. By default one under `runs/`.
        init: A run to start from, whose method and settings become the defaults.
        add: Further labelled data, or a list of such paths, to learn from beside the parent's.
            `data` may then be left out, and is the parent's sources.
        preset: A recipe, such as `best` or `pacs`.
        config: A TOML file of settings.
        settings: Any setting or option of the method, by the keys of `--set`.
        resume: Go on with the run at `out`, or with the newest on this data.
        mechanism: Replaces MODE's own style mechanism.

    Returns:
        The run's folder, and the accuracies of the checkpoint that it kept.

    Raises:
        InputError: A setting or the data is wrong, or differs from that of the run to resume.
        ModekitError: Training diverged, ran out of memory or was interrupted.
    """
    if method is not None and not isinstance(method, str):
        method = OTHER_METHODS.name_for(method)
    flags = {
        **{"target": target, "sources": sources, "method": method, "backbone": backbone},
        **{"size": size, "fit": fit, "epochs": epochs, "steps": steps, "batch_size": batch_size},
        **{"lr": lr, "seed": seed, "select_by": select_by, "device": device, "init": init},
        "swad": swad,
    }
    given = gather(preset, config, flags, settings or {})
    whole: Data | Dataset | None = data
    if add is not None:
        whole = with_further(data, add, configure(given, mechanism=mechanism is not None))
    if whole is None:
        raise InputError("Give DATA: a folder of images, or a table. Or give --init and --add.")
    result = Trial(whole, given, out, mechanism).run(resume)
    if distributed.is_main_process():
        remember(result.run)
    return result
