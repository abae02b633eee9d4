"""Steps written the plain way, as baselines: torchvision's ResNet-18 in float32."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models import resnet18


def erm_step(images: Tensor, labels: Tensor) -> Callable[[], None]:
    network = resnet18(num_classes=7).to(images.device)
    optimizer = torch.optim.SGD(network.parameters(), 5e-4, momentum=0.9)
    images = images.contiguous()

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()

    return step


def mode_f_step(images: Tensor, labels: Tensor, providers: int = 8) -> Callable[[], None]:
    """Algorithm 2 as it is printed: an inverse FFT and a whole backward pass at each of K steps."""
    network = resnet18(num_classes=7).to(images.device)
    optimizer = torch.optim.SGD(network.parameters(), 5e-4, momentum=0.9)
    images, size = images.contiguous(), len(images)

    def step() -> None:
        spectrum = torch.fft.fft2(images)
        slots = torch.cat([torch.arange(size)[:, None], torch.randint(size, (size, providers))], 1)
        amplitudes, phase = spectrum.abs()[slots], spectrum.angle()

        def render(weights: Tensor) -> Tensor:
            alpha = weights / weights.sum(1, keepdim=True)
            amplitude = (alpha[..., None, None, None] * amplitudes).sum(1)
            return torch.fft.ifft2(amplitude * torch.exp(1j * phase)).real

        network.eval()
        weights = torch.full(slots.shape, 1 / (providers + 1), device=images.device)
        for _ in range(10):
            F.cross_entropy(network(render(weights.requires_grad_())), labels).backward()
            assert weights.grad is not None
            weights = (weights + 0.05 * weights.grad.sign()).clamp(0, 1).detach()
        network.train()
        optimizer.zero_grad()
        clean, explored = network(torch.cat([images, render(weights)])).chunk(2)
        (0.7 * F.cross_entropy(clean, labels) + 0.3 * F.cross_entropy(explored, labels)).backward()
        optimizer.step()

    return step
