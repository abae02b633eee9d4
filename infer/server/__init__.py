"""An ONNX file behind HTTP: image files on `/predict`, and the Open Inference Protocol on `/v2`."""

from modekit.infer.server.app import create_app
from modekit.infer.server.limits import Limits
from modekit.infer.server.process import serve

__all__ = ["Limits", "create_app", "serve"]
