"""Saving a run's classifier, without what only training needs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from modekit.core.card import Card
from modekit.core.files import write_text
from modekit.core.formats import RUN_FORMAT
from modekit.core.run import Run
from modekit.train.config.settings import Settings
from modekit.train.engine.method import Method
from modekit.train.engine.state import save_tensors
from modekit.train.methods.registry import METHODS
from modekit.train.runs.description import Description, StoredMethod, bare_classifier, describe

KEPT_WEIGHTS = ("classifier.", "explorer.")


def save_model(run: Run, method: Method, settings: Settings, card: Card, images: Tensor) -> Card:
    """Write the weights and the card. `images` test whether the description says all.

    A user's method is kept whole, since `load_run(method=...)` hands it back.
    """
    description, weights = describe(method), method.state_dict()
    if not _answers_alike(method, description, settings, card, images):
        description.needs_code = True
    elif settings.method in METHODS and not description.search_needs_code():
        weights = {name: value for name, value in weights.items() if name.startswith(KEPT_WEIGHTS)}
    return write_model(run, weights, description, card)


def write_model(
    run: Run, weights: Mapping[str, Tensor], description: Description, card: Card
) -> Card:
    """The card as it was written, with the teachers and the sites of any parent."""
    if (manifest := run.manifest()).format != RUN_FORMAT:  # an earlier modekit began the run
        run.write(Run.MANIFEST, manifest.model_copy(update={"format": RUN_FORMAT}))
    save_tensors(run / Run.WEIGHTS, weights, description.model_dump(mode="json"))
    fields = card.model_dump()
    for name, records in manifest.inherited.items():
        fields[name] = [*records, *fields.get(name, ())]
    card = Card.model_validate(fields)
    write_text(run / Run.CARD, card.model_dump_json())
    return card


@torch.no_grad()
def _answers_alike(
    method: Method, description: Description, settings: Settings, card: Card, images: Tensor
) -> bool:
    network = description.model_copy(update={"explorer": None})
    try:
        rebuilt = StoredMethod(bare_classifier(settings, card), network, settings, card)
        rebuilt.to(images.device).eval().load(method.state_dict())
        return torch.allclose(rebuilt.classifier(images), method.classifier(images), atol=1e-4)
    except (AttributeError, KeyError, RuntimeError):  # the method has replaced a part of it
        return False
