"""Labelled domains in, a run out."""

from modekit.train.data.mnist import make_mnist
from modekit.train.finish import TrainResult
from modekit.train.fit import train
from modekit.train.load import TrainedModel, load_run
from modekit.train.methods import MethodInfo, list_methods
from modekit.train.sheet import ExploreResult, explore
from modekit.train.styles.mechanism import StyleMechanism

__all__ = [
    "ExploreResult",
    "MethodInfo",
    "StyleMechanism",
    "TrainResult",
    "TrainedModel",
    "explore",
    "list_methods",
    "load_run",
    "make_mnist",
    "train",
]
