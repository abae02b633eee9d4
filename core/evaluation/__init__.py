"""Scoring any model on labelled images, and showing where it errs."""

from modekit.core.evaluation.job import evaluate, images_to_score, predict_labelled, unseen
from modekit.core.evaluation.results import Evaluation, Mistake

__all__ = ["Evaluation", "Mistake", "evaluate", "images_to_score", "predict_labelled", "unseen"]
