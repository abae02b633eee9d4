"""Image classifiers for sites that they never saw.

    model = modekit.fit("SITES", auto=True)
    model.diagnose("NEW_SITE")
    model.label("NEW_SITE")
    model.adapt("NEW_SITE", labels="labels.csv").export("model.onnx")

Importing this loads no library. docs/python.md has all public names.
"""

from modekit.api import Model, fit, load

__all__ = ["Model", "fit", "load"]
