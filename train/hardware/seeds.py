"""Seeding torch's generators, and leaving the caller's as they were."""

from contextlib import AbstractContextManager

import numpy as np
import torch

# What a seed is for. Changing a number changes every run's weights.
BUILD, PREPARE, STEP, AVERAGE, MECHANISM, EPOCH = range(6)


def reseed(seed: int, *purpose: int) -> None:
    """Make what follows a function of the seed and the purpose, so no generator is saved."""
    state = np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)
    torch.manual_seed(int(state[0]))


def forked_rng() -> AbstractContextManager[None]:
    """A driver that is too old counts GPUs that it cannot use."""
    if torch.backends.mps.is_available():
        return torch.random.fork_rng([0], device_type="mps")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return torch.random.fork_rng(range(gpus))
