"""What CLIP's text tower makes of the class names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.core.data.dataset import name_key
from modekit.core.errors import InputError, listing
from modekit.core.scores import Floats
from modekit.train.config.layers import read_toml
from modekit.train.models.pretrained import TEXT_TOWER
from modekit.train.models.weights import read_weights

_PROMPTS = (
    "a photo of a {}.",
    "a close-up photo of a {}.",
    "a blurry photo of a {}.",
    "a black and white photo of a {}.",
    "a picture of a {}.",
    "an image of the {}.",
    "a drawing of a {}.",
    "a rendering of a {}.",
)
_HEAD_WIDTH = 64  # of an attention head, in every CLIP
_CLASSES_AT_ONCE = 16
_PROJECTION = "visual.proj"


@dataclass(frozen=True)
class ClassNames:
    """A unit vector for each class, and the `projection` of features into their space."""

    embeddings: Floats
    projection: Floats


def class_texts(classes: Sequence[str], file: str | None) -> list[str]:
    """Each class's description from a TOML file, or else its name with spaces between the words."""
    texts = {name_key(name): name.replace("_", " ") for name in classes}
    for name, text in read_toml(Path(file)).items() if file else ():
        if not isinstance(text, str) or not text.strip():
            raise InputError(
                f'{file}: {name} needs a text, as in nok = "cracked tile". A name with a dot or a '
                "space goes in quotes."
            )
        if name_key(name) not in texts:
            raise InputError(f"{file}: '{name}' is no class. The sources have: {listing(classes)}.")
        texts[name_key(name)] = text.strip()
    return list(texts.values())


def read_text_tower(file: Path) -> dict[str, Tensor] | None:
    """With the images' projection. None unless the file is a CLIP in open_clip's layout."""
    weights = read_weights(str(file), lambda name: name.startswith((*TEXT_TOWER, _PROJECTION)))
    return weights if {_PROJECTION, "text_projection"} <= weights.keys() else None


@torch.no_grad()
def embed_names(
    texts: Sequence[str], weights: Mapping[str, Tensor], quick_gelu: bool
) -> ClassNames:
    """Each text's mean over the prompts."""
    from open_clip.tokenizer import SimpleTokenizer
    from open_clip.transformer import QuickGELU, TextTransformer

    state = {name: value.float() for name, value in weights.items() if name.startswith(TEXT_TOWER)}
    prompts = [prompt.format(text) for text in texts for prompt in _PROMPTS]
    tokens = SimpleTokenizer()(prompts, len(state["positional_embedding"]))
    length = int(tokens.argmax(dim=1).max()) + 1  # attention is causal, so padding only costs time
    state["positional_embedding"] = state["positional_embedding"][:length]
    words, width = state["token_embedding.weight"].shape
    tower = TextTransformer(
        context_length=length,
        vocab_size=words,
        width=width,
        heads=max(1, width // _HEAD_WIDTH),
        layers=sum(name.endswith(".ln_1.weight") for name in state),
        output_dim=state["text_projection"].shape[1],
        act_layer=QuickGELU if quick_gelu else nn.GELU,
    )
    tower.eval().load_state_dict(state, assign=True)
    parts = tokens[:, :length].split(_CLASSES_AT_ONCE * len(_PROMPTS))
    embedded = F.normalize(torch.cat([tower(part) for part in parts]), dim=1)
    means = F.normalize(embedded.view(len(texts), len(_PROMPTS), -1).mean(dim=1), dim=1)
    return ClassNames(means.numpy(), weights[_PROJECTION].float().numpy().copy())
