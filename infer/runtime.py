"""Opening an ONNX Runtime session on the device that was asked for, and on no other."""

import ctypes
import io
import os
import sys
from contextlib import redirect_stdout
from hashlib import file_digest
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal

from modekit.core.console import log
from modekit.core.errors import InputError, ModekitError, unknown
from modekit.core.files import cache_home
from modekit.core.loading import cores

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import

import onnxruntime

ort = onnxruntime  # other modules take it from here, after the setting above

Device = Literal["auto", "cpu", "cuda", "tensorrt"]

_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
_LIBRARIES = {
    "cuda": "its CUDA or cuDNN libraries did not load. "
    "Install them with: pip install 'onnxruntime-gpu[cuda,cudnn]'",
    "tensorrt": "TensorRT's libraries did not load. Install the TensorRT version that this "
    "ONNX Runtime was built for, and put its lib folder on the library path",
}


def installed_builds() -> list[str]:
    names = ("onnxruntime", "onnxruntime-gpu")
    return [name for name in names if any(distributions(name=name))]


def conflict() -> str | None:
    if len(installed_builds()) < 2:
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
        "Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
    )


def gpu_obstacle(device: str) -> str | None:
    """What stands in the way of a GPU provider, as far as can be told without loading it."""
    if _PROVIDERS[device] not in ort.get_available_providers():
        return conflict() or (
            "this build of ONNX Runtime lacks the provider. "
            "Run: pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
        )
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (a container needs --gpus all)"
    if driver.cuInit(0) != 0:
        return "the NVIDIA driver finds no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


def open_session(path: Path, device: Device, threads: int | None) -> tuple[Any, str]:
    """The session, and the device that it runs on."""
    if device != "auto" and device not in _PROVIDERS:
        raise unknown("device", device, ["auto", *_PROVIDERS])
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {cause}. Give an ONNX file that 'modekit export' wrote.")
    if clash := conflict():
        if not hasattr(ort, "InferenceSession"):
            raise ModekitError(clash)
        log.warning(clash)
    reason = ""
    if device != "cpu":
        gpu = "cuda" if device == "auto" else device
        if (obstacle := gpu_obstacle(gpu)) is None:
            with redirect_stdout(io.StringIO()):
                ort.preload_dlls()
            session = _session(path, _gpu_providers(path, gpu), threads)
            if _PROVIDERS[gpu] in session.get_providers():  # it falls back without a word
                log.info("Running on %s", gpu)
                return session, gpu
            obstacle = _LIBRARIES[gpu]
        if device != "auto":
            raise InputError(f"Cannot run on {gpu}: {obstacle}. Or use --device cpu.")
        reason = f" (no CUDA: {obstacle})"
    session = _session(path, [], threads)
    if device == "auto":
        log.info("Running on the CPU%s", reason)
    return session, "cpu"


def _gpu_providers(path: Path, device: str) -> list[Any]:
    if device == "cuda":
        return [_PROVIDERS["cuda"]]
    with path.open("rb") as file:  # TensorRT would reuse an engine for other weights
        engines = cache_home() / "tensorrt" / file_digest(file, "sha256").hexdigest()[:24]
    engines.mkdir(parents=True, exist_ok=True)
    options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engines)}
    return [(_PROVIDERS["tensorrt"], options), _PROVIDERS["cuda"]]


def _session(path: Path, providers: list[Any], threads: int | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or cores()
    # Threads that spin between batches would take the cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        with redirect_stdout(sys.stderr):
            session = ort.InferenceSession(path, options, [*providers, _PROVIDERS["cpu"]])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        cause = str(error).split("failed:")[-1].strip()[:300]
        raise InputError(
            f"ONNX Runtime cannot load {path}: {cause} Give a file that 'modekit export' wrote."
        ) from error
    session.disable_fallback()
    return session
