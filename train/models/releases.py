"""The weights that modekit's defaults and presets use, each pinned to a commit."""

from dataclasses import dataclass

_IMAGENET = "They were trained on ImageNet, whose own terms are for non-commercial research."
OPENAI_LICENCE = "mit"  # of OpenAI's repository. timm lists its own default for these files
OPENAI_TERMS = (
    "OpenAI's model card for CLIP calls any deployed use out of scope, commercial or not: "
    "https://github.com/openai/CLIP/blob/main/model-card.md"
)


@dataclass(frozen=True)
class Release:
    revision: str
    file: str = "model.safetensors"
    terms: str | None = None


RELEASES = {
    "timm/resnet18.a1_in1k": Release("491b427b45c94c7fb0e78b5474cc919aff584bbf", terms=_IMAGENET),
    "timm/resnet18.tv_in1k": Release("bbd144b3e5565108aad885f145491d11bc6ce807", terms=_IMAGENET),
    "timm/resnet50.a1_in1k": Release("767268603ca0cb0bfe326fa87277f19c419566ef", terms=_IMAGENET),
    "timm/resnet50.tv_in1k": Release("78f3ecfdb38e06d9b8397f662e7ab8fee96026fa", terms=_IMAGENET),
    "timm/vit_small_patch14_dinov2.lvd142m": Release("4610ca143709d58a633b6397a74412c2c3842454"),
    "timm/vit_base_patch32_clip_224.openai": Release(
        "a6f597a30f7b82c51704746581f9a4e41421e878", "open_clip_model.safetensors"
    ),
}
