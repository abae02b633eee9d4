import json
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from modekit.core import InputError, ModekitError, evaluate
from modekit.train import explore, load_run, train
from modekit.train.engine.validation import Validation
from modekit.train.methods.erm import ERM


def weights(result):
    return (result.run / "weights.safetensors").read_bytes()


def read(result, name):
    return json.loads((result.run / name).read_text())


def test_a_run_learns_and_holds_what_it_should(good_run, shapes):
    assert good_run.validation_accuracy > 0.85
    assert evaluate(load_run(good_run.run), shapes / "fog").accuracy == good_run.target_accuracy
    names = {"run.json", "metrics.jsonl", "curves.png", "weights.safetensors", "card.json"}
    assert names <= {path.name for path in good_run.run.iterdir()}
    assert Image.open(good_run.run / "curves.png").size == (1000, 380)
    assert not (good_run.run / "state.safetensors").exists()
    manifest = read(good_run, "run.json")
    assert (manifest["format"], manifest["settings"]["size"]) == (3, [32, 32])


@pytest.mark.slow
def test_the_targets_images_cannot_reach_the_weights(quick, few_shapes, put):
    data = Path(shutil.copytree(few_shapes, "data"))
    first = quick(data, target="fog", steps=10)
    shutil.rmtree(data / "fog")
    put("fog/DISC/1.png", "fog/aardvark/1.png", "fog/cross/1.png")
    shutil.copy(data / "paint/cross/0000.png", data / "fog/cross/copy.png")
    second = quick(data, target="fog", steps=10)
    assert weights(first) == weights(second) != weights(quick(data, target="fog", steps=10, seed=1))
    assert read(first, "card.json") == read(second, "card.json")
    assert weights(quick(data, sources="chalk,paint,stripes", steps=10)) == weights(first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("select_by", "kept"),
    [("accuracy", 1), ("balanced-accuracy", 2), ("worst-domain", 3), ("last", 4)],
)
def test_the_checkpoint_is_chosen_as_asked(select_by, kept, quick, monkeypatch):
    names = ("accuracy", "balanced_accuracy", "worst_domain", "loss")
    rows = iter([{f"validation_{n}": float(n == best) for n in names} for best in names])
    settings = {"optimizer.schedule": "constant", "evaluate_every": 1}
    shorter = quick(method="erm", steps=kept, select_by="last", settings=settings)
    monkeypatch.setattr(Validation, "evaluate", lambda *_: next(rows))
    result = quick(method="erm", steps=4, select_by=select_by, settings=settings)
    assert result.kept_step == kept and weights(result) == weights(shorter)


def test_one_folder_of_classes_and_a_wide_size(quick, few_shapes):
    result = quick(few_shapes / "paint", size="16x48", fit="pad", batch_size=64)
    card = load_run(result.run).card
    assert (card.size, card.fit, list(card.sources)) == ((16, 48), "pad", ["paint"])
    assert result.target_accuracy is None


def test_an_existing_folder_is_never_overwritten(quick):
    before = weights(result := quick(out="run"))
    with pytest.raises(InputError, match="already holds a run"):
        quick(out="run", seed=1)
    assert weights(result) == before
    with pytest.raises(InputError, match="not an empty folder"):
        quick(out=".")


@pytest.mark.slow
def test_broken_files_are_skipped_up_to_a_limit(quick, few_shapes):
    data = Path(shutil.copytree(few_shapes, "data"))
    (data / "fog/cross/0.png").touch()
    result = quick(data)
    assert weights(result) == weights(quick())
    assert read(result, "run.json")["skipped"] == {"data/fog/cross/0.png": "the file is empty"}
    for number in range(5):
        (data / f"fog/disc/{number}.png").touch()
    with pytest.raises(InputError, match="6 of 86 images cannot be read.*fog/cross/0.png"):
        quick(data)


def test_init_matches_classes_by_name(quick, good_run, few_shapes, put):
    data = put("aardvark/1.png", "aardvark/2.png")
    shutil.copytree(few_shapes / "fog/triangle", data / "Triangle")
    result = quick(data, init=good_run.run, backbone=None, size=None, lr=1e-12)
    old, new = (load_run(run.run).method.classifier for run in (good_run, result))
    torch.testing.assert_close(new.backbone.state_dict(), old.backbone.state_dict())
    torch.testing.assert_close(new.head.weight[1], old.head.weight[3])
    with pytest.raises(InputError, match="do not fit"):
        quick(data, init=good_run.run, backbone="test_resnet")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["start.pth", "start.safetensors"])
def test_a_weights_file_is_loaded_and_batch_norm_can_freeze(name, quick):
    state = timm.create_model("test_resnet", num_classes=11).state_dict()
    state["bn1.running_mean"] += 0.5
    (torch.save if name.endswith("pth") else save_file)(state, name)
    settings = {"model.weights": name, "model.freeze_batch_norm": True}
    result = quick(backbone="test_resnet", size=32, lr=1e-12, settings=settings)
    with pytest.raises(InputError, match=f"Cannot use the weights in {name}"):
        quick(backbone="resnet18", settings=settings)
    Path(name).unlink()
    trained = load_run(result.run).method.classifier.backbone.state_dict()
    torch.testing.assert_close(dict(trained), {key: state[key] for key in trained})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ("--backbone test_resnet --no-pretrained --preset best", True),
        ("--backbone test_resnet --no-pretrained", False),
        ("--backbone test_resnet --weights start.pth --preset best", False),
        ("--backbone convnet --preset best", False),
    ],
)
def test_freezing_statistics_that_were_never_learned_is_pointed_out(
    options, warns, cli, few_shapes
):
    torch.save(timm.create_model("test_resnet").state_dict(), "start.pth")
    outcome = cli("train", few_shapes, "--size", 32, "--steps", 1, *options.split())
    assert outcome.status == 0
    assert ("nothing is normalised" in " ".join(outcome.err.split())) == warns


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("backbone", ["convnet", "test_resnet"])
def test_opening_weights_runs_no_code(backbone, quick):
    torch.save({"weight": Trap()}, "trap.pth")
    with pytest.raises(InputError, match="could run code"):
        quick(backbone=backbone, settings={"model.weights": "trap.pth"})
    assert not Path("sprung").exists()


@pytest.mark.parametrize(("key", "value"), [("method", "os:mkdir"), ("backbone", "local-dir:.")])
def test_a_run_can_name_nothing_outside_the_registries(key, value, mode_run):
    manifest = read(mode_run, "run.json")
    manifest["settings"][key] = value
    Path(shutil.copytree(mode_run.run, "run"), "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=f"Unknown {key}"):
        load_run("run")


def test_nan_stops_with_advice_and_keeps_a_good_state(quick):
    with pytest.raises(ModekitError, match="NaN.*lower --lr"):
        quick(out="run", lr=1e30, steps=20, settings={"evaluate_every": 1, "optimizer.name": "sgd"})
    assert all(tensor.isfinite().all() for tensor in load_file("run/state.safetensors").values())


def test_running_out_of_memory_names_the_options(quick, monkeypatch):
    monkeypatch.setattr(ERM, "loss", lambda *_: torch.empty(2**55))
    with pytest.raises(ModekitError, match="Out of memory.*--batch-size"):
        quick(method="erm")


def test_bfloat16_trains_and_keeps_float32_weights(quick):
    exact, rough = (quick(steps=1, settings={"precision": p}) for p in ("fp32", "bf16"))
    assert rough.final_loss != exact.final_loss == pytest.approx(rough.final_loss, rel=0.01)
    assert {t.dtype for t in load_file(rough.run / "weights.safetensors").values()} == {
        torch.float32
    }


@pytest.mark.slow
@pytest.mark.parametrize(("search", "columns"), [("fast", 10), ("exact", 16), ("random", 3)])
def test_explore_draws_the_search(search, columns, good_run):
    result = explore(good_run.run, out="sheet.png", search=search)
    assert Image.open(result.path).width == pytest.approx(130 * columns, abs=1)
    assert search == "random" or result.explored_loss > result.clean_loss


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["erm", "mode-f", "mode-a", "mode-x"])
def test_training_on_cuda(method, quick, shapes):
    more = {"model.pretrained": False} | ({"decoder_steps": 200} if method == "mode-a" else {})
    result = quick(
        shapes, method=method, device="cuda", size=32, steps=400, batch_size=32, settings=more
    )
    assert result.validation_accuracy > 0.8


def test_a_result_without_its_validation_accuracy_is_damaged(mode_run, shapes):
    result = read(mode_run, "result.json")
    del result["validation_accuracy"]
    Path(shutil.copytree(mode_run.run, "run"), "result.json").write_text(json.dumps(result))
    with pytest.raises(InputError, match="damaged: validation_accuracy"):
        train(shapes, out="run", resume=True)
