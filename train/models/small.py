"""The small networks that the papers train from scratch on digits."""

from torch import nn

from modekit.train.models.insertion import stages

Network = tuple[nn.Module, dict[str, str]]  # with the paths of its insertion points


def digits_net() -> Network:
    """The network of Dai et al. At 32 pixels it gives 256 features."""
    blocks = (
        nn.Sequential(nn.Conv2d(channels, 64, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2))
        for channels in (3, 64, 64, 64)
    )
    return nn.Sequential(*blocks, nn.Flatten()), stages(["0", "1", "2", "3"])


def mnist_net() -> Network:
    """DomainBed's MNIST ConvNet: table 4 of CCFP's supplement."""
    blocks = (
        nn.Sequential(nn.Conv2d(ins, outs, 3, stride, 1), nn.ReLU(True), nn.GroupNorm(8, outs))
        for ins, outs, stride in ((3, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1))
    )
    network = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return network, stages(["0", "1", "2", "3"])


def perceptron(size: tuple[int, int], width: int) -> Network:
    """The two hidden layers of Arjovsky et al. for Colored MNIST."""
    first, second = nn.Linear(3 * size[0] * size[1], width), nn.Linear(width, width)
    for layer in (first, second):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(True), second, nn.ReLU(True)), {}
