"""The choice of a provider, with stand-ins for the NVIDIA driver and for GPU sessions."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from modekit.core import InputError
from modekit.core.console import log
from modekit.infer import Predictor, runtime
from modekit.infer.doctor import probe_model, runtime_findings
from modekit.infer.runner import BoundRunner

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
            if len(providers) > 1 and loads:
                first = providers[0] if isinstance(providers[0], str) else providers[0][0]
                opened.get_providers = lambda: [first]
                if at_convolution and "Conv" in {n.op_type for n in onnx.load(path).graph.node}:
                    opened.run = fail
            return opened

        def fail(*_):
            raise RuntimeError(at_convolution)

        driver = SimpleNamespace(cuInit=lambda _: status, cuDriverGetVersion=version)
        monkeypatch.setattr(runtime, "_driver", lambda: driver)
        monkeypatch.setattr(runtime.ort, "InferenceSession", session)

    real = runtime.ort.InferenceSession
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


def test_the_advice_for_tensorrt_names_its_version(machine, onnx_file):
    machine(at_convolution="Please install TensorRT libraries")
    with pytest.raises(InputError, match=r"TensorRT 10: pip install 'tensorrt-cu\d+==10\.\*'"):
        Predictor(onnx_file, device="tensorrt")


def test_a_machine_without_a_gpu_hears_nothing_of_it(machine, onnx_file, notes):
    machine(status=100)
    assert Predictor(onnx_file).device == "cpu" and not notes.text
    assert any("finds no GPU" in finding.detail for finding in runtime_findings())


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


def test_batches_are_padded_to_a_power_of_two_and_threads_may_share_the_runner(onnx_file):
    predictor, sizes = Predictor(onnx_file, device="cpu"), []
    session, run = predictor._session, predictor._session.run_with_iobinding

    def watched(binding):
        run(binding)
        sizes.append(binding.get_outputs()[0].shape()[0])

    session.run_with_iobinding = watched
    images = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
    runner, parts = BoundRunner(session, images.shape, "cpu"), [images[n:] for n in range(6)]
    assert sizes == [6, 4, 2, 1]
    with ThreadPoolExecutor(4) as pool:
        for part, [result] in zip(parts, pool.map(runner, parts), strict=True):
            np.testing.assert_allclose(result, predictor.probabilities(part), atol=1e-5)
    assert sorted(sizes[4:]) == [1, 2, 4, 4, 6, 6]
