"""An ONNX file and images in, predictions out. Nothing here imports torch."""

from modekit.core.loading import Failure
from modekit.core.predicting import Prediction, PredictionList
from modekit.infer.job import PredictResult, predict
from modekit.infer.predictor import Predictor

__all__ = ["Failure", "PredictResult", "Prediction", "PredictionList", "Predictor", "predict"]
