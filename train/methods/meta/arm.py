"""ARM: a small network sums up a domain's images as one more input channel."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.core.errors import InputError
from modekit.train.config.settings import Count, Options
from modekit.train.config.space import choice
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.domains import BALANCED, Groups
from modekit.train.models.insertion import InsertionPoint

_MOMENTUM = 0.1


class ARMOptions(Options):
    context_width: Count = Field(default=64, description="the channels of the context network")


class ContextChannel(nn.Module):
    """What a further input channel adds to the first convolution's output.

    That channel is `given` for each image in training, and otherwise the `stored` one.
    """

    stored: Tensor
    given: Tensor | None = None

    def __init__(self, first: nn.Conv2d, size: tuple[int, int]) -> None:
        super().__init__()
        geometry = {key: getattr(first, key) for key in ("kernel_size", "stride", "padding")}
        self.convolution = nn.Conv2d(1, first.out_channels, bias=False, **geometry)
        with torch.no_grad():
            self.convolution.weight.copy_(first.weight[:, :1])
        self.register_buffer("stored", torch.zeros(1, 1, *size))

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.convolution(self.stored if self.given is None else self.given)


class ARM(Method):
    paper = "Zhang et al., Adaptive Risk Minimization, NeurIPS 2021; its contextual variant"
    Options = ARMOptions
    defaults = BALANCED
    space = {"context_width": choice(16, 32, 64)}
    needs_domains = True
    options: ARMOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        modules = self.classifier.backbone.named_modules()
        convolutions = [(path, m) for path, m in modules if isinstance(m, nn.Conv2d)]
        if not convolutions:
            raise InputError(
                f"arm adds a channel to a convolution, and {setup.settings.backbone} has none."
            )
        path, first = convolutions[0]
        point = InsertionPoint(path, first.out_channels)
        self.classifier.insert(point, ContextChannel(first, setup.size))
        width, self.context = self.options.context_width, nn.Sequential()
        for channels in (3, width):
            layer = nn.Conv2d(channels, width, 5, padding=2)
            self.context.extend([layer, nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
        self.context.append(nn.Conv2d(width, 1, 5, padding=2))

    def loss(self, batch: Batch) -> Losses:
        classifier, groups = self.classifier, Groups.of(batch.domains, self.domains)
        [channel] = classifier.inserted
        assert isinstance(channel, ContextChannel)
        each = gathered(self.context((batch.images - classifier.mean) / classifier.std))
        channel.stored.lerp_(each.detach().mean(0, keepdim=True), _MOMENTUM)
        channel.given = groups.means(each.flatten(1))[batch.domains].view(-1, *each.shape[1:])
        logits, channel.given = classifier(batch.images), None
        return {"loss": F.cross_entropy(logits, batch.labels)}
