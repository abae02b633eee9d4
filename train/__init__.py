"""Labelled domains in, a run out."""

from modekit.train.adaptation.evidence import AdaptScores
from modekit.train.adaptation.result import AdaptResult
from modekit.train.adaptation.run import adapt
from modekit.train.auto.candidates import Candidate
from modekit.train.auto.run import AutoResult, train_auto
from modekit.train.config.settings import Options
from modekit.train.data.examples import Batch
from modekit.train.data.mnist import make_mnist
from modekit.train.engine.method import Method, Setup
from modekit.train.engine.update import Trained, Updater
from modekit.train.fit.result import TrainResult
from modekit.train.fit.run import train
from modekit.train.methods.registry import MethodInfo, list_methods
from modekit.train.runs.load import TrainedModel, load_run
from modekit.train.search_picture import ExploreResult, explore
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.families.family import StyleFamily
from modekit.train.styles.fourier import FourierStyle
from modekit.train.styles.mechanism import StyleMechanism

__all__ = [
    "AdaptResult",
    "AdaptScores",
    "AutoResult",
    "Batch",
    "Candidate",
    "ExploreResult",
    "Explorer",
    "FourierStyle",
    "Method",
    "MethodInfo",
    "Options",
    "SearchOptions",
    "Setup",
    "StyleFamily",
    "StyleMechanism",
    "TrainResult",
    "Trained",
    "TrainedModel",
    "Updater",
    "adapt",
    "explore",
    "list_methods",
    "load_run",
    "make_mnist",
    "train",
    "train_auto",
]
