"""What ONNX Runtime can use on this machine."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from modekit.core.errors import ModekitError
from modekit.core.findings import Finding
from modekit.infer.runtime import conflict, installed_builds, open_session, ort

# An ONNX model of one node, y = Relu(x) on one float. It is spelt out in protobuf's wire format
# because an install for inference has no onnx package.
_VALUE = b"\x12\x0a\x0a\x08\x08\x01\x12\x04\x0a\x02\x08\x01"
_GRAPH = (
    b"\x0a\x0c\x0a\x01x\x12\x01y\x22\x04Relu\x12\x01g"
    + (b"\x5a\x0f\x0a\x01x" + _VALUE)
    + (b"\x62\x0f\x0a\x01y" + _VALUE)
)
_PROBE = b"\x08\x08\x3a" + bytes([len(_GRAPH)]) + _GRAPH + b"\x42\x02\x10\x0e"


def runtime_findings() -> list[Finding]:
    """Each provider is tried on a real graph, since being listed does not mean that it loads."""
    clash = conflict()
    build = clash or f"{' '.join(installed_builds())} {ort.__version__}"
    findings = [Finding("ONNX Runtime", clash is None, build)]
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder) / "probe.onnx"
        probe.write_bytes(_PROBE)
        for device in ("cpu", "cuda", "tensorrt"):
            try:
                session, _ = open_session(probe, device, 1)
                session.run(None, {"x": np.ones(1, np.float32)})
                works, detail = True, session.get_providers()[0]
            except ModekitError as error:
                works, detail = False, str(error)
            findings.append(Finding(f"predicting on {device}", works, detail))
    heif = find_spec("pillow_heif") is not None
    return [*findings, Finding("HEIC photos", heif, "pillow-heif" if heif else _HEIF_FIX)]


_HEIF_FIX = "They need the extra 'heif': pip install pillow-heif"
