"""timm's models by name: what a name stands for, and where its weights are."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from timm.models._hub import load_model_config_from_path

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.provenance import PretrainedWeights
from modekit.train.models import hub
from modekit.train.models.releases import OPENAI_LICENCE, OPENAI_TERMS, RELEASES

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
        return _from_hub(name, full.partition(":")[2])
    try:
        if stored:
            return Blueprint(**json.loads(stored)[name])
        config, architecture, arguments = load_model_config_from_path(full.removeprefix(_FOLDER))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{name} has no config.json that timm can use: {error!r}.") from error
    return Blueprint(architecture, config, arguments)


def _from_hub(name: str, address: str) -> Blueprint:
    """The address keeps the commit of its `config.json`, so the weights come from the same."""
    repository, revision = _pinned(address)
    with downloading(name):
        folder = hub.fetch(repository, ["config.json"], revision).parent
        config, architecture, arguments = load_model_config_from_path(folder)
        own = json.loads((folder / "config.json").read_bytes()).get("pretrained_cfg", {})
    config |= {"source": "hf-hub", "hf_hub_id": f"{repository}@{folder.name}"}
    config |= {"file": None, "hf_hub_filename": own.get("hf_hub_filename")}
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
    with downloading(name):
        return hub.fetch(*_on_hub(config))


def _pinned(address: str) -> tuple[str, str | None]:
    repository, _, revision = address.partition("@")
    release = RELEASES.get(repository)
    return repository, revision or (release.revision if release else None)


def _on_hub(config: dict[str, Any]) -> tuple[str, tuple[str, ...], str | None]:
    """The repository, the files that may hold the weights, and the revision."""
    repository, revision = _pinned(config["hf_hub_id"])
    names: tuple[str, ...] = _FILES
    if (release := RELEASES.get(repository)) and release.revision == revision:
        names = (release.file,)
    elif own := config.get("hf_hub_filename"):
        names = (str(Path(own.replace("_pytorch", "")).with_suffix(".safetensors")), own)
    return repository, names, revision


def provenance(name: str, blueprint: Blueprint) -> PretrainedWeights:
    """It asks no network, so weights that are not pinned have a revision only once downloaded."""
    config, licence = blueprint.config, blueprint.config.get("license")
    if not config.get("hf_hub_id"):
        source = config.get("url") or Path(config.get("file") or name).name
        return PretrainedWeights(source=source, licence=licence)
    repository, names, revision = _on_hub(config)
    if file := hub.cached(repository, names, revision):
        revision = file.parent.name
    terms = RELEASES[repository].terms if repository in RELEASES else None
    if repository.startswith("timm/") and ".openai" in repository:
        terms = OPENAI_TERMS
        licence = OPENAI_LICENCE if repository.endswith(".openai") else licence
    return PretrainedWeights(source=repository, revision=revision, licence=licence, terms=terms)


def say_licence(name: str, blueprint: Blueprint) -> None:
    weights = provenance(name, blueprint)
    terms = f". {weights.terms}" if weights.terms else ""
    log.info("Weights: %s. Licence: %s%s", weights.source, weights.licence or "unknown", terms)


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AssertionError, MemoryError):
        raise
    except Exception as error:  # each hub client has errors of its own
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise DownloadError(
            f"Cannot get pretrained weights for {name}: "
            f"{error if isinstance(error, hub.HubError) else cause.rstrip('.')}. "
            "Try again, give a file with --weights FILE, or start from scratch with "
            "--no-pretrained."
        ) from error
