"""A run in, one verified ONNX file out."""

from modekit.export.pipeline import ExportResult, export

__all__ = ["ExportResult", "export"]
