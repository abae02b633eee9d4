"""A classifier in evaluation mode, made cheap for the many forward passes of a search."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from modekit.train.hardware.cpu import OneDnnLinear
from modekit.train.models.classifier import Classifier

_PAIRS: WeakKeyDictionary[nn.Module, list[tuple[str, str]]] = WeakKeyDictionary()


@contextmanager
def folded_for_eval(classifier: Classifier) -> Iterator[Classifier]:
    """Within the block, each batch norm is folded into the convolution before it."""
    backbone, was_training = classifier.backbone, classifier.training
    classifier.eval()
    if backbone not in _PAIRS:
        _PAIRS[backbone] = _foldable_pairs(backbone)
    originals = {name: backbone.get_submodule(name) for pair in _PAIRS[backbone] for name in pair}
    try:
        for conv, norm in _PAIRS[backbone]:
            backbone.set_submodule(conv, _Folded(originals[conv], originals[norm]))  # type: ignore[arg-type]
            backbone.set_submodule(norm, _activation_of(originals[norm]))
        with OneDnnLinear():
            yield classifier
    finally:
        for name, module in originals.items():
            backbone.set_submodule(name, module)
        classifier.train(was_training)


class _Folded(nn.Module):
    @torch.no_grad()
    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        self.weight, self.bias, self._convolve = weight.detach(), bias.detach(), conv._conv_forward

    def forward(self, inputs: Tensor) -> Tensor:
        return self._convolve(inputs, self.weight, self.bias)


def _activation_of(norm: nn.Module) -> nn.Module:
    """timm's batch norms may carry their activation."""
    activation: nn.Module = getattr(norm, "act", nn.Identity())
    return activation


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.BatchNorm2d) or super().is_leaf_module(m, module_qualified_name)


def _foldable_pairs(backbone: nn.Module) -> list[tuple[str, str]]:
    """Each plain convolution whose output goes to a batch norm alone, past no inserted module."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules()):
        return []
    try:
        nodes = _Tracer().trace(backbone).find_nodes(op="call_module")
    except Exception:  # tracing fails in many ways, and such a network is only slower
        return []
    targets = [node.target for node in nodes]
    single = {node: backbone.get_submodule(node.target) for node in nodes}
    single = {node: module for node, module in single.items() if targets.count(node.target) == 1}
    single = {
        node: m for node, m in single.items() if not (m._forward_hooks or m._forward_pre_hooks)
    }
    return [
        (node.args[0].target, node.target)
        for node, module in single.items()
        if type(module).__name__ in ("BatchNorm2d", "BatchNormAct2d")
        and module.track_running_stats
        and type(single.get(node.args[0])) is nn.Conv2d
        and len(node.args[0].users) == 1
    ]
