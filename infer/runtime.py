"""Opening an ONNX Runtime session on the device that was asked for, and on no other."""

import ctypes
import io
import os
import re
import sys
from contextlib import redirect_stdout
from hashlib import file_digest
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from modekit.core.card import METADATA_KEY, Card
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
# Without this, Ampere and later GPUs round float32 to TF32, and the file was not verified so.
_CUDA_PROVIDER = (_PROVIDERS["cuda"], {"use_tf32": 0})
_CUDA = int(getattr(ort, "cuda_version", "13").split(".")[0] or 13)
_TENSORRT = 10  # what the wheels link. A plain `pip install tensorrt` gives a later one
_INSTALL = {
    "cuda": f"It needs CUDA {_CUDA} and cuDNN: pip install 'onnxruntime-gpu[cuda,cudnn]'",
    "tensorrt": f"It needs TensorRT {_TENSORRT}: pip install 'tensorrt-cu{_CUDA}=={_TENSORRT}.*', "
    "and put its folder tensorrt_libs on the library path",
}
_NO_DRIVER = "no NVIDIA driver is installed (a container needs --gpus all)"
_NO_GPU = "the NVIDIA driver finds no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES"
_CUDA_ERROR_NO_DEVICE = 100


class _Unusable(Exception):
    """A GPU provider does not work, and the cause."""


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
    try:
        driver = _driver()
    except OSError:
        return _NO_DRIVER
    if (status := driver.cuInit(0)) == _CUDA_ERROR_NO_DEVICE:
        return _NO_GPU
    if status:
        return f"the NVIDIA driver fails with CUDA error {status}. See nvidia-smi"
    if _PROVIDERS[device] not in ort.get_available_providers():
        return conflict() or (
            "this build of ONNX Runtime lacks the provider. "
            "Run: pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
        )
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(version))
    if version.value // 1000 < _CUDA:
        return (
            f"the NVIDIA driver is for CUDA {version.value // 1000}.{version.value % 1000 // 10}, "
            f"and this ONNX Runtime needs CUDA {_CUDA}. Update the driver"
        )
    return None


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_installed(device: str) -> bool:
    """Whether this machine has a GPU and the packages for a provider, so that it ought to work."""
    if _PROVIDERS[device] not in ort.get_available_providers():
        return False
    if device == "tensorrt" and not (find_spec("tensorrt_libs") or _tensorrt_version()):
        return False
    return device == "cpu" or gpu_obstacle(device) not in (_NO_DRIVER, _NO_GPU)


def _tensorrt_version() -> int | None:
    name = f"nvinfer_{_TENSORRT}.dll" if sys.platform == "win32" else f"libnvinfer.so.{_TENSORRT}"
    try:
        return ctypes.CDLL(name, winmode=0).getInferLibVersion()
    except (OSError, AttributeError):
        return None


def open_session(
    path: Path, device: Device, threads: int | None, largest_batch: int = 1
) -> tuple[Any, str]:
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
    if device == "cpu":
        return _cpu_session(path, threads), "cpu"
    gpu = "cuda" if device == "auto" else device
    if (obstacle := gpu_obstacle(gpu)) is None:
        int8, image = _inspected(path)
        if int8 and device == "auto":
            log.info("Running on the CPU, which int8 is for. For the GPU, export in fp16")
            return _cpu_session(path, threads), "cpu"
        try:
            providers = [_tensorrt(path, image, largest_batch)] if gpu == "tensorrt" else []
            session = _gpu_session(path, gpu, [*providers, _CUDA_PROVIDER], threads)
        except _Unusable as error:
            obstacle = str(error)
        else:
            log.info("Running on %s", gpu)
            if int8:
                log.warning("This int8 file is made for CPUs. On a GPU, fp16 is the choice")
            return session, gpu
    if device != "auto":
        raise InputError(f"Cannot run on {gpu}: {obstacle}. Or use --device cpu.")
    if obstacle not in (_NO_DRIVER, _NO_GPU):
        log.warning("Running on the CPU, as the GPU cannot be used: %s", obstacle)
    return _cpu_session(path, threads), "cpu"


def another_cuda_session(path: Path, threads: int | None) -> Any:
    """For a file that `open_session` has opened on CUDA."""
    try:
        return _session(path, [_CUDA_PROVIDER], threads)
    except Exception as error:
        raise InputError(f"Cannot run on cuda: {_cause(error)}. Or use --device cpu.") from error


def _inspected(path: Path) -> tuple[bool, tuple[str, list[Any]]]:
    """Whether the file is int8, and its input's name and shape.

    This also refuses a damaged file, before the GPU can be blamed for it.
    """
    session = _cpu_session(path, 1, optimised=False)
    card = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
    image = session.get_inputs()[0]
    int8 = card is not None and Card.parse(card, path).precision == "int8"
    return int8, (image.name, image.shape)


def _gpu_session(path: Path, device: str, providers: list[Any], threads: int | None) -> Any:
    """A session that has run once: cuDNN is loaded only by the first convolution."""
    with redirect_stdout(io.StringIO()):
        ort.preload_dlls()
    try:
        session = _session(path, providers, threads)
        if loaded := _PROVIDERS[device] in session.get_providers():
            [image] = session.get_inputs()
            session.run(None, {image.name: np.zeros([1, *image.shape[1:]], np.uint8)})
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise _Unusable(_with_advice(_cause(error))) from error
    if not loaded:  # it logs the missing library, and raises nothing
        raise _Unusable(
            f"a library did not load, which ONNX Runtime names above. {_INSTALL[device]}"
        )
    return session


def _cause(error: Exception) -> str:
    """ONNX Runtime's message, without the places in its source and the C++ signatures."""
    text = re.sub(r"\S+\.(?:cc|h|cu):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", str(error))
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .* failed:)?", "", text)
    return " ".join(text.split(" ; GPU=")[0].split())[:400].rstrip(".")


def _with_advice(cause: str) -> str:
    """Installing helps only where a library is missing, and not, say, where memory is."""
    if re.search("install TensorRT|nvinfer", cause):
        return f"{cause}. {_INSTALL['tensorrt']}"
    if re.search("cannot open shared object|LoadLibrary|to load|is unavailable", cause):
        return f"{cause}. {_INSTALL['cuda']}"
    return cause


def _tensorrt(path: Path, image: tuple[str, list[Any]], largest: int) -> tuple[str, dict[str, Any]]:
    """One engine for every size of batch. TensorRT would reuse it for other weights or versions."""
    with path.open("rb") as file:
        weights = file_digest(file, "sha256").hexdigest()[:24]
    key = f"{weights}-batch{largest}-ort{ort.__version__}-trt{_tensorrt_version()}"
    engines = cache_home() / "tensorrt" / key
    engines.mkdir(parents=True, exist_ok=True)
    options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engines)}
    name, (batch, *sides) = image
    if not isinstance(batch, int):
        for end, size in (("min", 1), ("opt", largest), ("max", largest)):
            options[f"trt_profile_{end}_shapes"] = f"{name}:{'x'.join(map(str, [size, *sides]))}"
    return _PROVIDERS["tensorrt"], options


def _cpu_session(path: Path, threads: int | None, optimised: bool = True) -> Any:
    try:
        return _session(path, [], threads, optimised)
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot load {path}: {_cause(error)}. "
            "Give a file that 'modekit export' wrote."
        ) from error


def _session(path: Path, providers: list[Any], threads: int | None, optimised: bool = True) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or cores()
    # On a CPU, a plan of memory for each size of batch doubles the memory and saves no time.
    options.enable_mem_pattern = bool(providers)
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Threads that spin between batches would take the cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with redirect_stdout(sys.stderr):
        session = ort.InferenceSession(
            path, options, [*providers, _PROVIDERS["cpu"]], enable_fallback=False
        )
    session.disable_fallback()  # older releases pass over the argument
    return session
