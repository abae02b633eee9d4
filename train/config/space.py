"""Search spaces: how a sweep draws each setting at random."""

from collections.abc import Callable, Mapping
from random import Random

Draw = Callable[[Random], object]
Space = Mapping[str, Draw]


def uniform(low: float, high: float) -> Draw:
    return lambda random: random.uniform(low, high)


def log_uniform(low: float, high: float) -> Draw:
    """Between two numbers, evenly in the logarithm."""
    return lambda random: low * (high / low) ** random.random()


def integer(low: int, high: int) -> Draw:
    return lambda random: random.randint(low, high)


def log_integer(low: float, high: float) -> Draw:
    return lambda random: int(low * (high / low) ** random.random())


def choice(*values: object) -> Draw:
    return lambda random: random.choice(values)


# Table 2 of CCFP's supplement.
PHOTOS: Space = {
    "optimizer.lr": log_uniform(1e-5, 10**-3.5),
    "optimizer.weight_decay": log_uniform(1e-6, 1e-2),
    "batch_per_domain": log_integer(2**3, 2**5.5),
    "model.dropout": choice(0.0, 0.1, 0.5),
}
DIGITS: Space = {
    "optimizer.lr": log_uniform(10**-4.5, 10**-3.5),
    "batch_per_domain": log_integer(2**3, 2**9),
}
