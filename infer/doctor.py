"""What ONNX Runtime can use on this machine."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from modekit.core.findings import Finding
from modekit.infer.runtime import conflict, installed_builds, is_installed, open_session, ort

_PROBE = (1, 1, 3, 3)
_HEIF_FIX = "They need the extra 'heif': pip install pillow-heif"


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    """Small fields in protobuf's wire format, as an install for inference has no onnx package."""
    return b"".join(
        bytes([number << 3, value]) if isinstance(value, int)
        else bytes([number << 3 | 2, len(value)]) + value
        for number, value in fields
    )  # fmt: skip


def probe_model() -> bytes:
    """y = Conv(f, f), with f = float(x). Without cuDNN, all but a convolution still runs."""
    float32, uint8, integer = 1, 2, 2
    shape = _message(*((1, _message((1, side))) for side in _PROBE))
    x = _message((1, b"x"), (2, _message((1, _message((1, uint8), (2, shape))))))
    y = _message((1, b"y"), (2, _message((1, _message((1, float32))))))
    to = _message((1, b"to"), (3, float32)) + bytes([0xA0, 1, integer])  # field 20, its type
    cast = _message((1, b"x"), (2, b"f"), (4, b"Cast"), (5, to))
    conv = _message((1, b"f"), (1, b"f"), (2, b"y"), (4, b"Conv"))
    graph = _message((1, cast), (1, conv), (2, b"probe"), (11, x), (12, y))
    return _message((1, 8), (7, graph), (8, _message((2, 14))))


def runtime_findings() -> list[Finding]:
    """Each provider is tried on a real graph, since being listed does not mean that it loads."""
    clash = conflict()
    build = clash or f"{' '.join(installed_builds())} {ort.__version__}"
    findings = [Finding("ONNX Runtime", clash is None, build, broken=clash is not None)]
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder) / "probe.onnx"
        probe.write_bytes(probe_model())
        for device in ("cpu", "cuda", "tensorrt"):
            try:
                session, _ = open_session(probe, device, 1)
                session.run(None, {"x": np.ones(_PROBE, np.uint8)})
                works, detail = True, session.get_providers()[0]
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                works, detail = False, str(error)
            broken = not works and is_installed(device)
            findings.append(Finding(f"predicting on {device}", works, detail, broken))
    heif = find_spec("pillow_heif") is not None
    return [*findings, Finding("HEIC photos", heif, "pillow-heif" if heif else _HEIF_FIX)]
