"""Pretrained weights from a mock of the Hugging Face hub."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
from huggingface_hub import constants
from safetensors.torch import save

from modekit.train import load_run
from modekit.train.config.settings import ModelSettings
from modekit.train.models import hub as client
from modekit.train.models.backbones import first_weights_file, pretrained_weights
from modekit.train.models.pretrained import DownloadError
from modekit.train.models.releases import RELEASES

MAIN = "0" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It serves `files` for any repository, unless `status` is an error, or None for silence."""
    state, ended = SimpleNamespace(status=200, code=None, files={}, asked=[]), threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            *_, revision, name = self.path.split("/")
            state.asked += [(revision, name)] * ("/resolve/" in self.path)
            if state.status is None:
                return ended.wait(60)
            status, code, content = state.status, state.code, state.files.get(name, b"")
            if status == 200 and not content:
                status, code = 404, "EntryNotFound"
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", name.replace(".", ""))
            self.send_header("X-Repo-Commit", MAIN if revision == "main" else revision)
            self.send_header("X-Error-Code", code or "")
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(client, "_PAUSES", (0, 0))
        monkeypatch.setattr(client, "_outages", {})
        yield state
        ended.set()
        server.shutdown()


def file_of(name):
    return first_weights_file(name, ModelSettings())


@pytest.mark.parametrize(
    ("status", "code", "cause", "requests"),
    [
        (503, None, r"is down or busy \(HTTP 503\)", 3),
        (None, None, "did not answer within", 1),
        (403, None, r"refuses timm/.* \(HTTP 403\)", 3),
        (403, "GatedRepo", "accept its terms", 3),
        (404, "RepoNotFound", "has no repository", 3),
        (200, None, "has none of the files", 6),
    ],
)
def test_each_failure_has_its_cause_and_an_outage_is_found_once(
    status, code, cause, requests, hub, monkeypatch
):
    hub.status, hub.code = status, code
    monkeypatch.setattr(client, "_SECONDS_TO_ANSWER", 15 if status else 1)
    for name in ("clip", "dinov2", "resnet18"):
        with pytest.raises(DownloadError, match=f"weights for {name}: .*{cause}"):
            file_of(name)
    assert len(hub.asked) == requests


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        file_of("clip")


def test_only_a_missing_file_leads_to_another_for_good(hub, monkeypatch):
    monkeypatch.setattr(client, "_SECONDS_DOWN", 0)
    hub.files = {"model.safetensors": b"first", "pytorch_model.bin": b"second"}
    client.fetch("timm/resnet34.a1_in1k", ["pytorch_model.bin"], None)
    hub.status = 503
    assert file_of("resnet34").read_bytes() == b"second"
    hub.status = 200
    assert file_of("resnet34").read_bytes() == b"first"
    del hub.files["model.safetensors"]
    assert file_of("resnet26").read_bytes() == b"second"
    hub.asked.clear()
    assert file_of("resnet26").read_bytes() == b"second" and not hub.asked
    assert pretrained_weights("resnet26", ModelSettings())[0].revision == MAIN


@pytest.mark.slow
def test_the_defaults_are_pinned_and_the_card_says_so(hub, quick, cli, shapes):
    hub.files = {"model.safetensors": save(timm.create_model("resnet18").state_dict())}
    short = {"method": "erm", "target": "fog", "steps": 1, "size": 32}
    short["settings"] = {"precision": "fp32"}
    run = quick(backbone="resnet18", **short).run
    [weights] = load_run(run).card.pretrained
    assert set(hub.asked) == {(weights.revision, "model.safetensors")}
    assert weights.revision == RELEASES[weights.source].revision and "ImageNet" in weights.terms
    child = quick(init=run, backbone=None, **short).run
    done = cli("adapt", child, "--target", shapes / "fog", "--steps", 1, "--out", "adapted")
    assert done.status == 0, done.err
    assert load_run(child).card.pretrained == load_run("adapted").card.pretrained == (weights,)
    assert not load_run(quick(**short).run).card.pretrained


def test_clip_has_openais_terms_and_a_file_has_no_path():
    clip, dinov2 = pretrained_weights("clip+dinov2", ModelSettings())
    assert clip.licence == "mit" and "deployed use" in clip.terms and dinov2.terms is None
    own = ModelSettings(weights=str(Path("mine.pt").absolute()))
    assert [each.source for each in pretrained_weights("clip", own)] == ["mine.pt"]
