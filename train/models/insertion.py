"""Insertion points: where in a backbone a method may insert a module, or read feature maps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class InsertionPoint:
    """The output of the backbone's module at `path`, or with `before` its input."""

    path: str
    channels: int
    before: bool = False

    def attach(self, backbone: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
        """A hook leaves the names of the backbone's weights as they are."""
        module = backbone.get_submodule(self.path)
        if self.before:
            return module.register_forward_pre_hook(partial(_change_input, change))
        return module.register_forward_hook(partial(_change_output, change))


def _change_input(change: Callable[[Tensor], Tensor], _: object, inputs: tuple[Tensor]) -> Tensor:
    return change(inputs[0])


def _change_output(change: Callable[[Tensor], Tensor], *call: Tensor) -> Tensor:
    return change(call[-1])


class _Enough(Exception):
    pass


def maps_at(
    backbone: nn.Module, points: list[InsertionPoint], forward: Callable[[], object]
) -> list[Tensor]:
    """The feature maps at the points, in the order reached. The pass stops after the last."""
    maps: list[Tensor] = []

    def keep(features: Tensor) -> Tensor:
        maps.append(features)
        if len(maps) == len(points):
            raise _Enough
        return features

    with ExitStack() as hooks, suppress(_Enough):
        for point in points:
            hooks.enter_context(point.attach(backbone, keep))
        forward()
    return maps


def modules_up_to(backbone: nn.Module, point: InsertionPoint, images: Tensor) -> list[nn.Module]:
    """Those that have done their work when the images reach the point."""
    done: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in backbone.modules():
            hooks.enter_context(module.register_forward_hook(lambda ran, *_: done.append(ran)))
        maps_at(backbone, [point], lambda: backbone(images))
    return done


def probe(
    backbone: nn.Module, paths: Mapping[str, str], images: Tensor
) -> tuple[Tensor, dict[str, InsertionPoint]]:
    """The backbone's output, and as points those paths that give `[n, channels, height, width]`."""
    points = {}

    def note(name: str, maps: Tensor) -> Tensor:
        if isinstance(maps, Tensor) and maps.ndim == 4:
            points[name] = InsertionPoint(paths[name], maps.shape[1])
        return maps

    with ExitStack() as hooks:
        for name, path in paths.items():
            hooks.enter_context(InsertionPoint(path, 0).attach(backbone, partial(note, name)))
        return backbone(images), points


def before_batch_norms(backbone: nn.Module) -> Iterator[InsertionPoint]:
    for path, module in backbone.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            yield InsertionPoint(path, module.num_features, before=True)


def stages(paths: list[str]) -> dict[str, str]:
    return {f"stage{number}": path for number, path in enumerate(paths, 1)}
