"""The choice of a provider, with stand-ins for the NVIDIA driver and for GPU sessions."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from modekit.core import InputError
from modekit.core.console import log
from modekit.infer import Predictor, runtime
from modekit.infer.doctor import probe_model, runtime_findings

PREFIX = "[ONNXRuntimeError] : 1 : FAIL : "
NO_CUDNN = f"{PREFIX}Conv node: libcudnn.so.9: cannot open shared object file"
NO_MEMORY = (
    f"{PREFIX}/src/cuda_call.cc:129 std::conditional_t<THRW, void> onnxruntime::CudaCall(ERRTYPE, "
    "int) [with ERRTYPE = cudaError] CUDA failure 2: out of memory ; GPU=0 ; hostname=box"
)


@pytest.fixture
def notes(monkeypatch, caplog):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, "modekit")
    return caplog


@pytest.fixture
def machine(monkeypatch):
    """A driver, and GPU sessions that compute on the CPU unless they are told to fail."""

    def arrange(status=0, cuda=99000, loads=True, at_convolution=None):
        def version(pointer):
            pointer.contents.value = cuda

        def session(path, options, providers, **arguments):
            assert arguments == {"enable_fallback": False}
            opened = real(path, options, providers[-1:])
            if len(providers) > 1:
                sessions.append(SimpleNamespace(options=dict(providers[:-1]), sizes=[]))
                opened.run_with_iobinding = partial(watch, opened.run_with_iobinding, sessions[-1])
            if len(providers) > 1 and loads:
                opened.get_providers = lambda: [providers[0][0]]
                if at_convolution and "Conv" in {n.op_type for n in onnx.load(path).graph.node}:
                    opened.run = fail
            return opened

        def watch(run, record, binding):
            run(binding)
            record.sizes.append(binding.get_outputs()[0].shape()[0])

        def fail(*_):
            raise RuntimeError(at_convolution)

        driver = SimpleNamespace(cuInit=lambda _: status, cuDriverGetVersion=version)
        monkeypatch.setattr(runtime, "_driver", lambda: driver)
        monkeypatch.setattr(runtime.ort, "InferenceSession", session)
        return sessions

    real, sessions = runtime.ort.InferenceSession, []
    on_device = runtime.ort.OrtValue.ortvalue_from_numpy
    monkeypatch.setattr(runtime.ort.OrtValue, "ortvalue_from_numpy", lambda a, *_: on_device(a))
    monkeypatch.setattr(runtime.ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(runtime.ort, "get_available_providers", runtime._PROVIDERS.values)
    return arrange


@pytest.mark.parametrize(
    ("fault", "said", "not_said"),
    [
        ({"cuda": 11080}, "driver is for CUDA 11.8.*Update the driver", "pip"),
        ({"status": 803}, "CUDA error 803", "pip"),
        ({"loads": False}, r"a library did not load.*\[cuda,cudnn\]", "TensorRT"),
        ({"at_convolution": NO_CUDNN}, r"libcudnn.so.9.*\[cuda,cudnn\]", "ONNXRuntimeError"),
        ({"at_convolution": NO_MEMORY}, "(cuda|used): CUDA failure 2: out of memory", "pip"),
    ],
)
def test_each_fault_is_named_with_its_own_advice(fault, said, not_said, machine, onnx_file, notes):
    machine(**fault)
    with pytest.raises(InputError, match=said) as refusal:
        Predictor(onnx_file, device="cuda")
    assert not_said not in str(refusal.value)
    assert Predictor(onnx_file).device == "cpu"
    assert "Running on the CPU, as the GPU cannot be used" in notes.text
    found = {finding.name: finding for finding in runtime_findings()}
    assert found["predicting on cpu"].works and not found["predicting on cuda"].works
    assert found["predicting on cuda"].detail == str(refusal.value)
    assert found["predicting on cuda"].broken


def test_the_advice_for_tensorrt_names_its_version(machine, onnx_file):
    machine(at_convolution="Please install TensorRT libraries")
    with pytest.raises(InputError, match=r"TensorRT 10: pip install 'tensorrt-cu\d+==10\.\*'"):
        Predictor(onnx_file, device="tensorrt")


def test_a_machine_without_a_gpu_hears_nothing_of_it(machine, onnx_file, notes):
    machine(status=100)
    assert Predictor(onnx_file).device == "cpu" and not notes.text
    assert any("finds no GPU" in finding.detail for finding in runtime_findings())
    assert not any(finding.broken for finding in runtime_findings())


def test_doctor_fails_for_a_broken_gpu(machine, cli):
    machine()
    assert cli("doctor").status == 0
    machine(at_convolution=NO_CUDNN)
    done = cli("doctor")
    assert done.status == 1 and "broken" in done.out


def test_auto_keeps_int8_on_the_cpu(machine, onnx_file, tmp_path):
    machine()
    model, int8 = onnx.load(onnx_file), tmp_path / "int8.onnx"
    model.metadata_props[0].value = model.metadata_props[0].value.replace('"fp32"', '"int8"')
    onnx.save(model, int8)
    cases = [(onnx_file, "auto"), (int8, "auto"), (int8, "cuda")]
    assert [runtime.open_session(*case, 1)[1] for case in cases] == ["cuda", "cpu", "cuda"]


def test_a_damaged_file_is_not_blamed_on_the_gpu(machine, tmp_path):
    machine()
    (tmp_path / "cut.onnx").write_bytes(probe_model()[:40])
    with pytest.raises(InputError, match="cannot load cut.onnx: Protobuf parsing failed. Give"):
        Predictor("cut.onnx", device="cuda")


def test_each_cuda_session_sees_one_size_and_threads_may_share_them(machine, onnx_file):
    sessions, reference = machine(), Predictor(onnx_file, device="cpu")
    predictor = Predictor(onnx_file, device="cuda", batch_size=12)
    assert [each.sizes for each in sessions] == [[1], [8], [12]]
    images = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    parts = [images[n:] for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for part, result in zip(parts, pool.map(predictor.probabilities, parts), strict=True):
            np.testing.assert_allclose(result, reference.probabilities(part), atol=1e-5)
    assert [each.sizes for each in sessions] == [[1] * 2, [8] * 8, [12] * 5]
    assert not any(each.options["CUDAExecutionProvider"]["use_tf32"] for each in sessions)


def test_tensorrt_has_one_engine_for_each_version_and_range(machine, onnx_file, monkeypatch):
    def options(batch_size=12):
        sessions.clear()
        Predictor(onnx_file, device="tensorrt", batch_size=batch_size)
        [session] = sessions
        return session.options["TensorrtExecutionProvider"]

    sessions = machine()
    found = [options(), options(), options(4)]
    assert found[0]["trt_profile_min_shapes"] == "image:1x32x32x3"
    assert found[0]["trt_profile_max_shapes"] == "image:12x32x32x3"
    monkeypatch.setattr(runtime, "_tensorrt_version", lambda: 109_999)
    found.append(options())
    monkeypatch.setattr(runtime.ort, "__version__", "9.0")
    assert len({each["trt_engine_cache_path"] for each in [*found, options()]}) == 4
