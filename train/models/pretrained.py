"""timm's models by name: what a name stands for, and where its weights are."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from timm.models._hub import hf_split, load_model_config_from_hf, load_model_config_from_path

from modekit.core.console import log
from modekit.core.errors import InputError, listing

SHORT_NAMES = {
    "clip": "vit_base_patch32_clip_224.openai",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
}
# The weights of a CLIP that are not for images, in open_clip's layout.
TEXT_TOWER = (
    "token_embedding.",
    "positional_embedding",
    "transformer.resblocks.",
    "ln_final.",
    "text_projection",
)
_HUB, _FOLDER = ("hf-hub:", "hf_hub:"), "local-dir:"
_FILES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


class DownloadError(InputError):
    """Pretrained weights are neither on this machine nor within reach."""


@dataclass(frozen=True)
class Blueprint:
    """What timm builds a network from: `config` is its `pretrained_cfg`."""

    architecture: str
    config: dict[str, Any]
    arguments: dict[str, Any]

    @property
    def needs_quick_gelu(self) -> bool:
        """Under its plain name, timm builds OpenAI's CLIP with GELU, and only notes the fault."""
        noted = "natively QuickGELU" in str(self.config.get("notes"))
        return noted or "quickgelu" in self.architecture


def timm_name(name: str) -> str:
    return SHORT_NAMES.get(name.lower(), name).removeprefix("timm/")


def is_registered(name: str) -> bool:
    """Whether timm knows the model without a `config.json` from the hub or from a folder."""
    return not timm_name(name).startswith((*_HUB, _FOLDER))


def find_blueprint(name: str, stored: str | None = None) -> Blueprint:
    """`stored` is a run's blueprints by name, as JSON. They take the place of a `config.json`."""
    full = timm_name(name)
    if is_registered(name):
        return _registered(full)
    if full.startswith(_HUB) and not stored:
        with downloading(name):
            config, architecture, arguments = load_model_config_from_hf(full.partition(":")[2])
        return Blueprint(architecture, config, arguments)
    try:
        if stored:
            return Blueprint(**json.loads(stored)[name])
        config, architecture, arguments = load_model_config_from_path(full.removeprefix(_FOLDER))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{name} has no config.json that timm can use: {error!r}.") from error
    return Blueprint(architecture, config, arguments)


def _registered(name: str) -> Blueprint:
    if not timm.is_model(name):
        ours = [*SHORT_NAMES, "convnet", "mnist-convnet", "mlp-256", "alexnet"]
        close = get_close_matches(name.lower(), [*ours, *timm.list_models()], 5)
        raise InputError(
            f"Unknown backbone '{name}'. Give {listing(ours)} or a name from timm.list_models(), "
            f"such as {listing(close or ['resnet18', 'resnet50', 'convnext_tiny'])}."
        )
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = listing(timm.list_pretrained(f"{name.split('.')[0]}.*")) or "none"
        raise InputError(f"timm has no weights called {name}. It has: {known}.") from error
    return Blueprint(name.split(".")[0], config.to_dict() if config else {}, {})


def weights_file(name: str, blueprint: Blueprint) -> Path | None:
    """The pretrained weights, downloaded if need be. None where timm must find them itself."""
    config = blueprint.config
    if config.get("source") == "local-dir":
        files = (Path(config["file"], file) for file in _FILES)
        return next((file for file in files if file.is_file()), None)
    if not config.get("hf_hub_id") or config.get("custom_load") == "hf":
        return None
    repository, revision = hf_split(config["hf_hub_id"])
    names: tuple[str, ...] = _FILES
    if own := config.get("hf_hub_filename"):
        names = (str(Path(own.replace("_pytorch", "")).with_suffix(".safetensors")), own)
    for file in names:
        if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision), str):
            return Path(cached)
    with downloading(name):
        for file in names[:-1]:
            with suppress(EntryNotFoundError):
                return _download(repository, file, revision)
        return _download(repository, names[-1], revision)


def _download(repository: str, file: str, revision: str | None) -> Path:
    size = hf_hub_download(repository, file, revision=revision, dry_run=True).file_size
    log.info("Downloading %.1f MB from %s", (size or 0) / 1e6, repository)
    return Path(hf_hub_download(repository, file, revision=revision))


def say_licence(name: str, blueprint: Blueprint) -> None:
    config = blueprint.config
    origin = config.get("hf_hub_id") or config.get("file") or config.get("url") or name
    log.info("Weights: %s. Licence, as timm lists it: %s", origin, config.get("license", "none"))


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AssertionError, MemoryError):
        raise
    except Exception as error:  # each hub client has errors of its own
        raise DownloadError(
            f"Cannot get pretrained weights for {name}: {' '.join(str(error).split())[:200]}. "
            "Try again, give a file with --weights FILE, or start from scratch with "
            "--no-pretrained."
        ) from error
