"""A real server on the loopback address, with real clients."""

import base64
import io
import json
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.http as triton
import uvicorn
from google.protobuf.json_format import ParseDict
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInput
from tritonclient.utils import InferenceServerException
from urllib3 import encode_multipart_formdata

from modekit.core import load_image
from modekit.infer import Predictor
from modekit.infer.server import Limits, create_app, serve

INFER = "/v2/models/model/infer"


class Client:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, **headers):
        with self.connect() as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request("GET" if body is None else "POST", path, body, named)
            return reply_of(connection)

    def upload(self, files, query=""):
        body, kind = encode_multipart_formdata([("file", each) for each in files])
        return self.ask(f"/predict{query}", body, content_type=kind)

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def reply_of(connection):
    reply = connection.getresponse()
    text = reply.read().decode()
    return reply.status, json.loads(text) if "json" in reply.getheader("content-type") else text


def begin(connection, length, start=b""):
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Length", str(length))
    connection.endheaders(start)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def running(stack, predictor, **options):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    server = uvicorn.Server(uvicorn.Config(create_app(predictor, **options), log_config=None))
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()
    stack.callback(thread.join)
    stack.callback(setattr, server, "should_exit", True)
    return Client(listener.getsockname()[1])


@pytest.fixture(scope="module")
def predictor(onnx_file):
    return Predictor(onnx_file, device="cpu", threads=1)


@pytest.fixture(scope="module")
def client(predictor):
    with ExitStack() as stack:
        yield running(stack, predictor, limits=Limits(1, max_megapixels=1, max_queue=40))


@pytest.fixture
def start(onnx_file):
    """A server of the test's own, whose model waits while `gate` is closed."""

    def run(model=onnx_file, **options):
        predictor, gate = Predictor(model, device="cpu"), threading.Event()
        predict, sizes = predictor.predict_pixels, []

        def gated(images):
            sizes.append(len(images))
            gate.wait(60)
            return predict(images)

        predictor.predict_pixels = gated
        gate.set()
        client = running(stack, predictor, **options)
        stack.callback(gate.set)
        client.gate, client.sizes, client.predictor = gate, sizes, predictor
        return client

    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="module")
def paths(few_shapes):
    return sorted((few_shapes / "paint").rglob("*.png"))


@pytest.fixture(scope="module")
def file(paths):
    return paths[0].read_bytes()


def rounded(document):
    """The last digit may depend on the size of the batch."""
    if isinstance(document, float):
        return pytest.approx(document, abs=3e-6)
    if isinstance(document, dict):
        return {key: rounded(value) for key, value in document.items()}
    return list(map(rounded, document)) if isinstance(document, list) else document


def test_it_answers_as_predict_does(client, cli, onnx_file, paths):
    Path("é.png").write_bytes(paths[0].read_bytes()[:99])
    files = [*paths[:3], Path("é.png"), *paths[3:]]
    options = [
        "--top-k",
        "2",
        "--probabilities",
        "--min-confidence",
        "0.9",
        "--device",
        "cpu",
        "--json",
    ]
    expected = cli("predict", onnx_file, *files, *options).json
    query = "?top_k=2&probabilities=true&min_confidence=0.9"
    uploads = [(str(path), path.read_bytes()) for path in files]
    assert client.upload(uploads, query) == (200, rounded(expected))
    alone = client.ask(f"/predict{query}", uploads[0][1])[1]
    assert alone["predictions"] == [rounded(expected["predictions"][0] | {"path": ""})]


def test_an_image_may_be_wrapped_as_clients_wrap_it(client, file):
    expected = client.ask("/predict?top_k=2", file)
    text = base64.b64encode(file).decode()
    url = f"data:image/png;base64,{text}"
    for body in [
        text,
        url,
        base64.encodebytes(file),
        base64.urlsafe_b64encode(file).rstrip(b"="),
        json.dumps(url),
        json.dumps([text]),
        json.dumps({"images": [url], "id": 7, "min_confidence": None}),
        f"image={text}",
    ]:
        assert client.ask("/predict?top_k=2", body) == expected, body[:30]
    fields = {"top_k": 2, "submit": "Upload", "min_confidence": ""}
    for body in (json.dumps({"image": text} | fields), urlencode({"photo": url} | fields)):
        assert client.ask("/predict", body) == expected
    for image in (("", file), file, text, url):
        body, kind = encode_multipart_formdata({"image": image} | fields)
        assert client.ask("/predict", body, content_type=kind) == expected
    assert client.ask("/predict", b"P2 2 2 255 10 20 30 40")[0] == 200  # text, but an image


def children():
    return [each for each in psutil.Process().children() if "isolation" in str(each.cmdline())]


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.slow
def test_large_jobs_run_in_a_process_that_is_held_to_a_budget(start, file, monkeypatch):
    monkeypatch.setattr(Limits, "work_bytes", 80_000_000)
    others, client = children(), start()
    photo = Image.open(io.BytesIO(file)).resize((2600, 2600))
    assert client.ask("/predict", encoded(photo, "JPEG"))[0] == 200 and children() == others

    def check_answer(large):
        [expected] = client.predictor.predict(large)
        [row] = client.ask("/predict", large)[1]["predictions"]
        assert row["confidence"] == rounded(expected.confidence)

    check_answer(large := encoded(photo, "JPEG", progressive=True))
    cut = encoded(Image.new("L", photo.size), "PNG")[:5000]
    assert "truncated" in client.ask("/predict", cut)[1]["error"]
    [helper] = set(children()) - set(others)
    helper.kill()
    wait_until(lambda: helper.status() == psutil.STATUS_ZOMBIE)
    check_answer(large)
    for path, body in [
        ("/predict", encoded(Image.new("1", (1, 8_000_000)), "PNG")),
        (INFER, b'{"inputs": [' + b"[]," * 4_000_000 + b"[]]}"),
    ]:
        status, reply = client.ask(path, body)
        assert status == 413 and "80 MB of memory" in reply["error"]
    assert client.upload([("a", file + bytes(13_000_000))])[1]["predictions"][0]["path"] == "a"
    image = {"name": "image", "datatype": "UINT8", "shape": [160, 32, 32, 3]}
    image["data"] = np.zeros(image["shape"], int).tolist()
    assert client.ask(INFER, json.dumps({"inputs": [image]}))[1]["outputs"][0]["shape"] == [160, 4]
    image["data"][0][0][0][0] = 256
    assert "0 to 255" in client.ask(INFER, json.dumps({"inputs": [image]}))[1]["error"]


def test_only_a_lone_request_takes_all_cores(start, onnx_file, file, monkeypatch):
    monkeypatch.setattr("modekit.infer.server.service.cores", lambda: 8 * wide.threads)
    wide, lone = Predictor(onnx_file, device="cpu"), []
    predict = wide.predict_pixels
    client = start(when_idle=wide)
    wide.predict_pixels = lambda images: (lone.append(1), client.gate.wait(60), predict(images))[-1]
    client.gate.clear()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(client.ask, "/predict", file)
        wait_until(lambda: lone)
        second = pool.submit(client.ask, "/predict", file)
        wait_until(lambda: client.sizes)
        client.gate.set()
        assert first.result() == rounded(second.result()) and lone == client.sizes == [1]


def test_a_path_is_never_opened(client, paths):
    name = str(paths[0])
    assert client.ask("/predict", name.encode())[0] == 422
    assert client.upload([(name, b"")])[0] == 422
    assert client.ask(f"/predict?path={name}", b"")[0] == 400


def png(side):
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return file.getvalue()


def test_each_refusal_has_its_status_and_cause(client, file):
    whole, kind = encode_multipart_formdata([("file", ("a", file)), ("file", ("b", file))])
    for (status, reply), expected, cause in [
        (client.ask("/predict", b""), 422, "empty"),
        (client.ask("/predict", file[:200]), 422, "damaged"),
        (client.ask("/predict", png(1001)), 413, "limit of 1 megapixels"),
        (client.ask("/predict", iter([bytes(600_000)] * 2)), 413, "1 MB"),
        (client.upload([("a", file)] * 41), 413, "40 images"),
        (client.upload(["a field!"]), 400, "not valid base64"),
        (client.ask("/predict", b'{"image": "https://example.invalid/a"}'), 400, "fetches none"),
        (client.ask("/predict", b'{"image": 3}'), 400, "base64 text"),
        (client.ask("/predict", b'{"picture": "AAAA"}'), 400, "named 'image'"),
        (client.ask("/predict", b'{"image": '), 400, "not valid JSON"),
        (client.ask("/predict", b"[" * 5000), 400, "not valid JSON"),
        (client.ask("/predict", json.dumps(["AAAA"] * 41)), 413, "40 images"),
        (client.ask("/predict", b'{"image": "AAAA", "top_k": 0}'), 400, "top_k"),
        (client.ask(INFER, b"{}", inference_header_content_length="-1"), 400, "Content-Length"),
        (client.ask(INFER, b'{"inputs": ' + b"[" * 5000), 400, "recursion"),
        (client.upload([]), 400, "no file"),
        (client.ask("/predict", whole[:-100], content_type=kind), 400, "cut off"),
        (client.ask("/predict", whole, content_type="multipart/form-data"), 400, "boundary"),
        (client.ask("/predict", file, content_encoding="gzip"), 415, "Encoding"),
        (client.ask("/predict?top_k=0", file), 400, "top_k"),
        (client.ask("/predict?min_confidence=nan", file), 400, "min_confidence"),
        (client.ask("/predict"), 405, "POST"),
        (client.ask("/v2/models/other/infer", b"{}"), 404, "'model'"),
        (client.ask("/v2/models/model/versions/2"), 404, "version 1"),
    ]:
        assert (status, cause in reply["error"]) == (expected, True), reply
    assert client.ask("/predict", png(1000))[0] == client.upload([("a", file)] * 40)[0] == 200
    with client.connect() as connection:
        begin(connection, 10**9)  # and nothing of it is sent
        assert reply_of(connection)[0] == 413


def test_each_of_many_clients_gets_its_own_answer(client, predictor, paths):
    files = [path.read_bytes() for path in paths]
    expected = [rounded(each.probabilities.tolist()) for each in predictor.predict(files)]

    def ask(number):
        status, reply = client.ask("/predict?probabilities=1", [*files, b"bad"][number % 21])
        return list(reply["predictions"][0]["probabilities"].values()) if status == 200 else status

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(105))) == [*expected, 422] * 5
    assert client.metrics()["modekit_queued_images",] == 0


def test_waiting_requests_run_together_and_a_full_queue_refuses_at_once(start, file):
    client = start(limits=Limits(max_queue=6))
    client.gate.clear()
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(client.ask, "/predict", file)
        wait_until(lambda: client.sizes)
        others = [pool.submit(client.ask, "/predict", file) for _ in range(5)]
        wait_until(lambda: client.metrics()["modekit_queued_images",] == 6)
        assert client.ask("/predict", file)[0] == 503 and client.ask("/health")[0] == 200
        client.gate.set()
        assert {job.result()[0] for job in [first, *others]} == {200}
    assert client.sizes[0] == 1 and max(client.sizes) > 1 and sum(client.sizes) == 6
    assert client.metrics()["modekit_requests_total", "/predict", "503"] == 1


def test_stalled_clients_hold_up_no_other(start, file):
    client = start(limits=Limits(max_queue=1))
    with ExitStack() as stack:
        stalled = [stack.enter_context(client.connect()) for _ in range(20)]
        for connection in stalled:
            begin(connection, len(file), file[:10])
        assert client.ask("/predict", file)[0] == 200
        stalled[0].send(file[10:])
        assert reply_of(stalled[0])[0] == 200


def test_uploads_are_bounded_in_memory_and_in_time(start, monkeypatch):
    monkeypatch.setattr("modekit.infer.server.limits._LEAST_UPLOAD_BYTES", 16_000)
    client = start(limits=Limits(max_megabytes=0.001, timeout=1))
    with ExitStack() as stack:
        stalled = [stack.enter_context(client.connect()) for _ in range(17)]
        for connection in stalled:
            begin(connection, 1000, bytes(999))
        assert sorted(reply_of(connection)[0] for connection in stalled) == [408] * 16 + [503]
    assert client.ask("/predict", png(8))[0] == 200


def test_a_failing_batch_costs_no_later_request(start, file):
    client = start()
    client.predictor._run = lambda images: [np.full((len(images), 4), np.nan)]
    status, reply = client.upload([("a", file), ("b", file)])
    assert status == 500 and "NaN" in reply["error"]
    del client.predictor._run
    assert client.ask("/predict", file)[0] == 200


def test_the_token_guards_all_but_the_health_checks(start, file):
    client = start(token="sesame")
    for path, body in [("/predict", file), (INFER, b"{}"), ("/card", None), ("/metrics", None)]:
        assert client.ask(path, body)[0] == 401
        assert client.ask(path, body, authorization="Bearer sésame")[0] == 401
    assert client.ask("/predict", file, authorization="Bearer sesame")[0] == 200
    assert client.ask("/card", authorization="bearer sesame")[1]["size"] == [32, 32]
    assert {client.ask(path)[0] for path in ("/health", "/v2/health/ready")} == {200}


def test_the_metrics_have_the_share_of_uncertain_images(start, onnx_file, predictor, paths):
    confidences = sorted(each.confidence for each in predictor.predict(paths))
    card = predictor.card.with_rules(min_confidence=(confidences[4] + confidences[5]) / 2)
    model = onnx.load(onnx_file)
    onnx.helper.set_model_props(model, {"modekit": card.model_dump_json()})
    onnx.save(model, "model.onnx")
    client = start("model.onnx")
    reply = client.upload([("a", path.read_bytes()) for path in paths] + [("b", b"")])[1]
    metrics = client.metrics()
    assert sum(row["uncertain"] for row in reply["predictions"]) == 5
    assert metrics["modekit_uncertain_images_total",] == 5
    assert metrics["modekit_uncertain_share",] == 0.25
    assert metrics["modekit_unreadable_images_total",] == 1
    assert metrics["modekit_batch_size_sum",] == 20 and ("modekit_unknown_share",) not in metrics


def test_every_counter_starts_at_zero(start):
    client = start()
    metrics = client.metrics()
    assert metrics["modekit_requests_total", "/predict", "503"] == 0
    assert metrics["modekit_request_seconds_count", "/predict"] == 0
    assert not any(metrics["modekit_images_total", name] for name in client.predictor.card.classes)


@pytest.fixture
def tritons(client):
    with triton.InferenceServerClient(f"127.0.0.1:{client.port}") as connected:
        yield connected


def tensor(values, datatype, binary=True):
    return triton.InferInput("image", values.shape, datatype).set_data_from_numpy(values, binary)


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client(binary, tritons, predictor, paths):
    assert tritons.is_server_live() and tritons.is_server_ready()
    assert tritons.is_model_ready("model", "1") and not tritons.is_model_ready("other")
    assert tritons.get_server_metadata()["name"] == "modekit"
    assert tritons.get_model_metadata("model")["inputs"][0]["shape"] == [-1, 32, 32, 3]
    pixels = np.stack([load_image(path, predictor.card.frame) for path in paths[::7]])
    files = [path.read_bytes() for path in paths[::7]]
    files = np.array(files if binary else list(map(base64.b64encode, files)), object)
    expected = predictor.probabilities(pixels)
    for image in (tensor(pixels, "UINT8", binary), tensor(files, "BYTES", binary)):
        wanted = [triton.InferRequestedOutput("probabilities", binary)]
        result = tritons.infer("model", [image], outputs=wanted, request_id="7")
        np.testing.assert_allclose(result.as_numpy("probabilities"), expected, atol=1e-6)
        assert result.get_response()["id"] == "7" and result.as_numpy("label") is None
    labels = [each.label.encode() for each in predictor.predict(pixels)]
    assert tritons.infer("model", [image]).as_numpy("label")[:, 0].tolist() == labels
    ranked = [triton.InferRequestedOutput("probabilities", class_count=2)]
    top = tritons.infer("model", [image], outputs=ranked).as_numpy("probabilities")
    assert top.shape == (3, 2) and [text.split(b":")[2] for text in top[:, 0]] == labels
    with pytest.raises(InferenceServerException, match=r"shape must be \[n, 32, 32, 3\]"):
        tritons.infer("model", [tensor(pixels[:, :8], "UINT8", binary)])


def test_it_describes_itself_as_tritons_image_client_requires(tritons):
    config = ParseDict(tritons.get_model_config("model", "1"), ModelConfig())
    [image], [output] = config.input, tritons.get_model_metadata("model")["outputs"]
    assert (image.format, image.dims) == (ModelInput.FORMAT_NHWC, [32, 32, 3])
    assert (config.max_batch_size, output["datatype"], output["shape"]) == (40, "FP32", [-1, 4])


def test_a_bare_tensor_and_null_fields(client, predictor, file):
    pixels = load_image(file, predictor.card.frame)[None]
    expected = predictor.probabilities(pixels)
    for body in (pixels.tobytes(), file):
        with client.connect() as connection:
            connection.request("POST", INFER, body, {"Inference-Header-Content-Length": 0})
            reply = connection.getresponse()
            length = int(reply.getheader("Inference-Header-Content-Length"))
            result = triton.InferenceServerClient.parse_response_body(reply.read(), False, length)
        np.testing.assert_allclose(result.as_numpy("probabilities"), expected, atol=1e-6)
    image = {"name": "image", "datatype": "UINT8", "shape": pixels.shape, "data": pixels.tolist()}
    nulls = dict.fromkeys(["id", "parameters", "outputs"])
    reply = client.ask(INFER, json.dumps({"inputs": [image]} | nulls))[1]
    assert reply["outputs"][0]["data"] == rounded(expected[0].tolist())


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, 200),
        ({"data": [[[[0] * 3] * 32] * 32]}, 200),
        ({"data": [256] * 3072}, 400),
        ({"data": [0.5] * 3072}, 400),
        ({"data": [0, [0]]}, 400),
        ({"data": [0]}, 400),
        ({"shape": []}, 400),
        ({"shape": [0, 32, 32, 3], "data": []}, 400),
        ({"shape": [10**12, 32, 32, 3]}, 413),
        ({"name": "input"}, 400),
        ({"datatype": "FP32"}, 400),
        ({"parameters": {"binary_data_size": 3072}}, 400),
        ({"datatype": "BYTES", "shape": [1], "data": ["no base64!"]}, 400),
        ({"datatype": "BYTES", "shape": [1], "data": [3]}, 400),
        ({"datatype": "BYTES", "shape": [1], "data": json.loads("[" * 99 + "]" * 99)}, 400),
        ({"data": None}, 400),
        ({"parameters": None}, 200),
        ({"datatype": "BYTES", "shape": [1], "data": ["AAAA"]}, 400),
    ],
)
def test_inference_requests_are_checked(change, status, client):
    image = {"name": "image", "datatype": "UINT8", "shape": [1, 32, 32, 3], "data": [0] * 3072}
    assert client.ask(INFER, json.dumps({"inputs": [image | change]}))[0] == status


def test_bad_options_are_refused_before_listening(cli, client, onnx_file, monkeypatch):
    for options, cause in [
        (["--port", client.port], f"Cannot listen on 127.0.0.1, port {client.port}"),
        (["--max-queue", 0], "--max-queue must be above 0"),
        (["--name", "a/b"], "such as a_b"),
    ]:
        refused = cli("serve", onnx_file, *options)
        assert refused.status == 2 and cause in refused.err
    monkeypatch.setenv("MODEKIT_TOKEN", "")
    assert "MODEKIT_TOKEN is empty" in cli("serve", onnx_file).err


@pytest.mark.parametrize("way", ["event", "Ctrl-C"])
def test_from_python_it_leaves_the_signals_alone(way, onnx_file, file):
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    def use(url):
        try:
            return Client(int(url.rsplit(":", 1)[1])).ask("/predict", file)[0], handlers()
        finally:
            stop.set() if way == "event" else signal.raise_signal(signal.SIGINT)

    before, stop, jobs = handlers(), threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        serve(onnx_file, port=0, stop=stop, on_ready=lambda u: jobs.append(pool.submit(use, u)))
    assert jobs[0].result() == (200, before)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_finishes_the_requests_under_way(process, onnx_file, file, monkeypatch):
    monkeypatch.setenv("MODEKIT_TOKEN", "sesame\n")
    with process("serve", onnx_file, "--port", 0, torch=False) as server, ExitStack() as stack:
        stack.callback(server.kill)
        address, port = server.stdout.readline().rsplit(":", 1)
        client = Client(int(port))
        assert address == "Serving on http://127.0.0.1" and client.ask("/card")[0] == 401
        offer = {"connection": "Upgrade", "upgrade": "h2c", "authorization": "Bearer sesame"}
        assert client.ask("/predict", file, **offer)[0] == 200
        connection = stack.enter_context(client.connect())
        headers = {"Authorization": "Bearer sesame", "Content-Length": len(file)}
        connection.request("POST", "/predict", file[:10], headers)
        assert client.ask("/health")[0] == 200
        server.send_signal(signal.SIGTERM)

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", client.port)) != 0

        wait_until(closed)
        connection.send(file[10:])
        assert reply_of(connection)[1]["images"] == 1
        assert (server.wait(60), server.stderr.read()) == (0, "")
