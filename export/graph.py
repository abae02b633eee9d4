"""A trained model as an ONNX graph, from uint8 images to probabilities."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn

from modekit.core.errors import InputError, ModekitError
from modekit.train.runs.load import TrainedModel

_OPSET = 20
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph and the card


class _Deployed(nn.Module):
    def __init__(self, model: TrainedModel, novelty: nn.Module | None, embeddings: bool) -> None:
        super().__init__()
        self.classifier, self.novelty = model.method.classifier, novelty
        self.embeddings = embeddings
        self.temperature = nn.Buffer(torch.tensor(model.card.temperature))

    def forward(self, image: Tensor) -> Tensor | tuple[Tensor, ...]:
        # The cast comes first: TensorRT takes uint8 only as the input of a cast.
        images = image.float().permute(0, 3, 1, 2).contiguous() / 255
        if self.novelty is None and not self.embeddings:
            return torch.softmax(self.classifier(images) / self.temperature, dim=1)
        features = self.classifier.features(images)
        logits = self.classifier.logits(features)
        more = ([self.novelty(features)] if self.novelty else []) + [features] * self.embeddings
        return torch.softmax(logits / self.temperature, dim=1), *more


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantiser talk of their own workings, which users cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def trace(
    model: TrainedModel, novelty: nn.Module | None = None, embeddings: bool = False
) -> onnx.ModelProto:
    deployed = _Deployed(model, novelty, embeddings).eval()
    outputs = ["probabilities", *["novelty"] * bool(novelty), *["embeddings"] * embeddings]
    if sum(tensor.nbytes for tensor in deployed.state_dict().values()) > _MOST_BYTES:
        raise InputError(f"{model.card.backbone} exceeds the 2 GB that one ONNX file can hold.")
    example = torch.zeros(2, *model.card.size, 3, dtype=torch.uint8)  # a batch of 1 is baked in
    try:
        with quiet():
            program = torch.onnx.export(
                deployed,
                (example,),
                input_names=["image"],
                output_names=outputs,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise ModekitError(f"torch cannot export {model.card.backbone}: {cause}") from error
    assert program is not None
    return tidy(program.model_proto)


def tidy(graph: onnx.ModelProto) -> onnx.ModelProto:
    """The graph in topological order, without the exporter's notes, which hold local paths."""
    model = ir.from_proto(graph)
    model.graph.sort()
    nodes = list(model.graph.all_nodes())
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value]
    parts: list[Any] = [model, model.graph, *nodes, *values]
    for part in parts:
        part.metadata_props.clear()
        part.doc_string = None
    return ir.to_proto(model)
