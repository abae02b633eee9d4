import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from torch.nn import functional as F

from modekit.core import InputError
from modekit.core.provenance import PretrainedWeights
from modekit.train import load_run
from modekit.train.config.settings import ModelSettings
from modekit.train.methods.registry import resolve
from modekit.train.models import backbones
from modekit.train.models.backbones import first_weights_file
from modekit.train.models.classifier import build_classifier
from modekit.train.models.pretrained import DownloadError
from modekit.train.models.releases import OPENAI_TERMS
from modekit.train.probe import names

OPENAI = "vit_base_patch32_clip_224.openai"


@torch.no_grad()
def check_against(reference, side):
    classifier = build_classifier("clip", (side, side), 2, ModelSettings()).eval()
    weights = names.read_text_tower(first_weights_file("clip", ModelSettings()))
    ours = names.embed_names(["dog", "very tall giraffe"], weights, quick_gelu=True)
    images = torch.rand(2, 3, side, side)
    theirs = reference.encode_image((images - classifier.mean) / classifier.std)
    features = classifier.features(images).numpy()
    np.testing.assert_allclose(features @ ours.projection, theirs, atol=1e-4)
    tokens = open_clip.tokenize([prompt.format("dog") for prompt in names._PROMPTS])
    dog = F.normalize(reference.encode_text(tokens, normalize=True).mean(0), dim=0)
    np.testing.assert_allclose(ours.embeddings[0], dog, atol=1e-5)


def test_a_random_clip_equals_open_clips(tiny_clip):
    check_against(tiny_clip[0], 16)


@pytest.mark.slow
def test_openais_clip_equals_open_clips(real_names):
    try:
        file = first_weights_file("clip", ModelSettings())
    except DownloadError:
        pytest.skip("the hub is out of reach")
    check_against(open_clip.create_model("ViT-B-32-quickgelu", str(file)).eval(), 224)


@pytest.mark.parametrize(
    ("given", "frame"),
    [
        ({"backbone": "clip"}, ((224, 224), "squash", "bicubic")),
        ({"backbone": "dinov2", "size": 448, "fit": "pad"}, ((448, 448), "pad", "bicubic")),
        ({"method": "probe", "backbone": "resnet18.tv_in1k"}, ((224, 224), "squash", "bilinear")),
        ({"method": "probe", "backbone": "test_vit"}, ((160, 160), "squash", "bicubic")),
        ({"backbone": OPENAI}, (None, "squash", "bilinear")),
    ],
)
def test_a_backbone_gets_the_input_that_it_expects(given, frame, real_names):
    settings = resolve(given)
    assert (settings.size, settings.fit, settings.interpolation) == frame


@pytest.mark.slow
def test_auto_tells_of_clips_terms(colours, cli, monkeypatch):
    clip = PretrainedWeights(source="clip", terms=OPENAI_TERMS)
    monkeypatch.setattr(backbones, "provenance", lambda *_: clip)
    monkeypatch.setattr("modekit.train.auto.run.choose", lambda found: (found[0], "it is first"))
    small = ["--backbone", "convnet", "--size", 16, "--steps", 1, "--set", "strength=0.001"]
    done = cli("train", colours, "--auto", "--sources", "dark,grey", *small)
    assert "* clip" in done.out and "Warning: This model is built on CLIP" in done.err


@pytest.mark.slow
def test_an_old_run_keeps_the_activation_that_it_was_trained_with(quick, monkeypatch):
    from timm.models import vision_transformer

    create, small = vision_transformer._create_vision_transformer, {"depth": 1, "embed_dim": 24}
    monkeypatch.setattr(
        vision_transformer, "_create_vision_transformer", lambda *a, **k: create(*a, **k | small)
    )

    def activation(run):
        return type(load_run(run).method.classifier.backbone.blocks[0].mlp.act).__name__

    recipe = {"method": "erm", "backbone": OPENAI, "size": 32, "steps": 1}
    run = quick(settings={"model.pretrained": False}, **recipe).run
    assert activation(run) == "QuickGELU"
    manifest = json.loads((run / "run.json").read_text())
    del manifest["settings"]["model"]["quick_gelu"]
    (run / "run.json").write_text(json.dumps(manifest))
    assert activation(run) == activation(quick(init=run, **recipe).run) == "GELU"


@pytest.mark.slow
def test_a_run_opens_without_the_folder_of_its_backbone(probe, tiny_dinov2):
    shutil.copytree(tiny_dinov2.removeprefix("local-dir:"), "a+b")
    result = probe(backbone="local-dir:a+b")
    shutil.rmtree("a+b")
    assert probe(init=result.run, backbone=None).validation_accuracy >= result.validation_accuracy
    with pytest.raises(InputError, match="no config.json"):
        probe(backbone="local-dir:a+b")


def test_cut_weights_are_named(probe, tiny_dinov2):
    shutil.copytree(tiny_dinov2.removeprefix("local-dir:"), "cut")
    os.truncate("cut/model.safetensors", 5000)
    with pytest.raises(InputError, match="Cannot use the weights in cut/model.safetensors"):
        probe(backbone="local-dir:cut", out="run")
    assert not Path("run").exists()


DOWNLOADS = """
import sys
from modekit.cli import main
for _ in range(2):
    try:
        main(["train", sys.argv[1], "--method=probe", "--backbone=hf-hub:a/b", "--size=16"])
    except SystemExit as stop:
        print("status", stop.code)
"""


@pytest.mark.slow
def test_a_cut_download_is_an_error_and_the_next_one_works(tiny_dinov2, few_shapes):
    folder, cuts = Path(tiny_dinov2.removeprefix("local-dir:")), [True]

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            if self.command == "GET" and file.suffix == ".safetensors" and cuts and cuts.pop():
                content = content[:5000]
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", file.stem)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": "hub"}
        hub |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "*"}
        command = [sys.executable, "-c", DOWNLOADS, few_shapes]
        done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    assert [line for line in done.stdout.splitlines() if "status" in line] == [
        "status 2",
        "status 0",
    ], done.stderr
    assert done.stderr.index("Licence") < done.stderr.index("Downloading 0.3 MB from a/b")
    assert "Cannot get pretrained weights for hf-hub:a/b" in done.stderr
