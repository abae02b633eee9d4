"""MODE-A's mechanism (Eqs. 17 to 20): style is the mean and deviation of each encoded channel."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.core.console import Bar
from modekit.train.styles.autoencoders import Encoder
from modekit.train.styles.mechanism import StyleMechanism

_BATCH, _CROP, _RATE = 8, 64, 3e-3
_STYLE_WEIGHT, _REBUILT_WEIGHT = 30.0, 5.0


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each image and channel."""
    mean = features.mean((2, 3), keepdim=True)
    return mean, ((features - mean).square().mean((2, 3), keepdim=True) + 1e-5).sqrt()


class AdaINStyle(StyleMechanism):
    """Adaptive instance normalisation (Huang and Belongie, ICCV 2017) between two fixed networks.

    With `fit_steps`, the decoder is first fitted on the sources.
    """

    def __init__(
        self, encoder: Encoder, decoder: nn.Module, size: tuple[int, int], fit_steps: int
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.size, self._fit_steps = encoder, decoder, size, fit_steps
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(images)[-1]
        mean, deviation = moments(features)
        return torch.cat([mean, deviation], dim=1).flatten(1), (features - mean) / deviation

    def render(self, style: Tensor, content: Tensor) -> Tensor:
        mean, deviation = style[..., None, None].chunk(2, dim=1)
        features = torch.addcmul(mean, content, deviation)
        images: Tensor = self.decoder(features.contiguous(memory_format=torch.channels_last))
        return images[..., : self.size[0], : self.size[1]]

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        if not self._fit_steps:
            return
        optimizer = torch.optim.Adam(self.decoder.requires_grad_().parameters(), fused=True)
        with Bar("Fitting the decoder", self._fit_steps) as bar:
            for step in range(self._fit_steps):
                done = (step + 1) / self._fit_steps
                optimizer.param_groups[0]["lr"] = _RATE * min(20 * done, 1.02 - done)
                loss = self._decoder_loss(_crop(sample(_BATCH)))
                loss.backward()
                nn.utils.clip_grad_norm_(self.decoder.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
                bar.advance()
        self.decoder.requires_grad_(False)

    def _decoder_loss(self, images: Tensor) -> Tensor:
        """Half of the images are rebuilt as they are. The others take the style of those."""
        half, (height, width) = len(images) // 2, images.shape[2:]
        *_, features = layers = self.encoder(images)
        mean, deviation = moments(features)
        content = (features[half:] - mean[half:]) / deviation[half:]
        wanted = torch.cat([features[:half], mean[:half] + deviation[:half] * content])
        decoded = self.decoder(wanted)[..., :height, :width]

        got = self.encoder(decoded)
        pairs = zip([decoded, *got], [images, *layers], strict=True)
        style = sum(
            F.mse_loss(torch.cat(moments(ours[half:])), torch.cat(moments(theirs[:half])))
            / theirs.square().mean().clamp(min=1e-3)
            for ours, theirs in pairs
        )
        errors = (got[-1] - wanted).square() / wanted.square().mean().clamp(min=1e-3)
        rebuilt = errors[:half].mean() + F.l1_loss(decoded[:half], images[:half])
        return errors[half:].mean() + _STYLE_WEIGHT * style + _REBUILT_WEIGHT * rebuilt


def _crop(images: Tensor) -> Tensor:
    """The decoder is convolutional, so small windows teach it at a cost that no size raises."""
    top, left = (int(torch.randint(max(1, side - _CROP + 1), ())) for side in images.shape[2:])
    return images[..., top : top + _CROP, left : left + _CROP]
