"""Between a network's last layer and a head of `core.linear`, whose logits are calibrated."""

import numpy as np
import torch
from torch import nn

from modekit.core.scores import Floats


def head_of(layer: nn.Linear, temperature: float = 1) -> Floats:
    weight, bias = (each.detach().cpu().numpy() for each in layer.parameters())
    return np.vstack([weight.T, bias]) / temperature


def set_head(layer: nn.Linear, head: Floats, temperature: float = 1) -> None:
    solved = torch.from_numpy(temperature * head)
    layer.load_state_dict({"weight": solved[:-1].T, "bias": solved[-1]})
