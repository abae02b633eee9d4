"""Whose pretrained weights a model started from, and on what terms."""

from pydantic import BaseModel, ConfigDict


class PretrainedWeights(BaseModel):
    """`source` is a repository on the Hugging Face hub, a URL, or a local file's bare name.

    `revision` is the repository's commit, and `terms` what its makers say beyond the licence.
    """

    model_config = ConfigDict(frozen=True)

    source: str
    revision: str | None = None
    licence: str | None = None
    terms: str | None = None
