import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from modekit.core import InputError, ModekitError, evaluate
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.theory.from_run import bound
from modekit.train import adapt, load_run, train
from modekit.train.data.dataset import Dataset
from modekit.train.methods.registry import resolve
from modekit.train.probe import features
from modekit.train.probe.folds import judging_rows, leave_sources_out, sample_rows
from modekit.train.probe.names import class_texts
from modekit.train.sweep import sweep


def sources_of(data, **given):
    settings = resolve({"method": "probe", **given})
    return Dataset(data, settings.data).sources(settings, stores=False)


def test_the_command_fits_a_head_on_clip(cli, colours):
    Path("texts.toml").write_text('Red = "ripe tomato"')
    words = ["--method", "probe", "--target", "light", "--set", "descriptions=texts.toml"]
    done = cli("train", colours, *words, "--epochs", 3, "--json")
    assert done.json["held_out_accuracy"] == done.json["target_accuracy"] == 1
    assert "Licence: mit" in done.err and "no use for epochs" in done.err
    card = load_run().card
    assert (card.backbone, card.interpolation, card.format) == ("clip", "bicubic", 2)


@pytest.mark.slow
def test_each_image_is_encoded_once(probe, few_shapes, encoded):
    probe(target="fog")
    assert sum(encoded) == 80
    shutil.copytree(few_shapes, "renamed")
    for folder in Path("renamed").glob("*/disc"):
        folder.rename(folder.with_name("0"))
    probe("renamed", target="paint", seed=1)
    assert sum(encoded) == 80
    assert not any(file.stat().st_size for file in Path("cache").rglob("*.pixels"))
    probe(backbone="clip+dinov2")
    assert sum(encoded) == 160


@pytest.mark.slow
def test_the_target_steers_nothing(probe, few_shapes):
    tuned = {"strength": None}
    runs = probe(target="fog", settings=tuned), probe(sources="chalk,paint,stripes", settings=tuned)
    assert len({(each.run / "weights.safetensors").read_bytes() for each in runs}) == 1


@pytest.mark.slow
def test_joined_backbones_average_their_heads(probe):
    images = torch.rand(5, 3, 16, 16)
    clip, dinov2, both = (
        load_run(probe(backbone=name).run).method.classifier(images)
        for name in ("clip", "dinov2", "clip+dinov2")
    )
    torch.testing.assert_close(both, (clip + dinov2) / 2, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_it_is_a_run_like_any_other(probe, quick, shapes, traced_once):
    result = probe(shapes, backbone="clip+dinov2", target="fog")
    assert evaluate(load_run(result.run), shapes / "fog").accuracy == result.target_accuracy
    file = export(result.run)
    assert evaluate(Predictor(file.path), shapes / "fog").accuracy == result.target_accuracy
    assert file.bytes < 1e6, "the text tower alone has 12 MB"
    for precision in ("fp16", "int8"):
        assert export(result.run, precision=precision, tolerance=0.1).agreement > 0.8
    found = bound(result.run, samples=20, network_samples=16)
    assert (found.beta, found.check.accuracy) == (0, result.target_accuracy)
    child = quick(shapes, init=result.run, method="erm", backbone=None, target="fog", steps=1)
    assert child.validation_accuracy >= result.validation_accuracy


@pytest.mark.slow
def test_it_starts_from_a_trained_network(probe, good_run, shapes):
    settings = {"data.validation": 0.3, "strength": None}
    result = probe(shapes, init=good_run.run, backbone=None, target="fog", settings=settings)
    assert result.validation_accuracy >= good_run.validation_accuracy
    assert load_run(result.run).card.frame == load_run(good_run.run).card.frame


@pytest.mark.slow
def test_a_sweep_shares_the_features(few_shapes, sweeps_in_process, encoded):
    given = {"methods": "probe", "seeds": 1, "settings": {"backbone": "dinov2", "strength": 0.01}}
    assert sweep(few_shapes, out="sweep", dry_run=True, **given).estimated_seconds > 0
    encoded.clear()
    assert sweep(few_shapes, out="sweep", **given).finished == 4
    assert sum(encoded) == 80


@pytest.mark.slow
def test_it_resumes_from_the_cache(probe, few_shapes, encoded, monkeypatch):
    encode = features.encode

    def stopping(member, images):
        if encoded:
            raise KeyboardInterrupt
        return encode(member, images)

    with monkeypatch.context() as patch, pytest.raises(ModekitError, match="--out run --resume"):
        patch.setattr(features, "encode", stopping)
        probe(out="run")
    assert train(few_shapes, out="run", resume=True).final_loss == probe().final_loss
    assert sum(encoded) == 80


def test_a_limit_encodes_no_more(probe, shapes, encoded):
    result = probe(shapes, sources="paint", settings={"most_images": 40})
    assert sum(encoded) == 40 and load_run(result.run).card.sources["paint"].images == 36


def test_an_image_that_changes_meanwhile_is_refused(colours):
    sources_of(colours)  # so that the next needs no decoding
    sources = sources_of(colours)
    shutil.copy(sources.dataset.path(0), sources.dataset.path(1))
    with pytest.raises(InputError, match="1.png has changed"):
        sources.pixels[np.arange(3)]


def test_a_larger_sample_holds_a_smaller_one(shapes):
    sources = sources_of(shapes)
    small, large = (sample_rows(sources, np.arange(640), most) for most in (8, 20))
    assert set(small) < set(large)
    assert (sources.dataset.where(np.isin(np.arange(640), large)).counts() == 5).all()


def test_no_fold_judges_a_copy_or_a_class_that_it_cannot_learn(put):
    root = put(*(f"{d}/{c}/{n}.png" for d in "ab" for c in "xy" for n in range(3)), "a/z/0.png")
    shutil.copy(root / "a/x/0.png", root / "b/x/0.png")
    sources = sources_of(root)
    folds = leave_sources_out(sources, np.arange(13))
    assert [fold.judged.tolist() for fold in folds] == [[1, 2, 3, 4, 5], [8, 9, 10, 11, 12]]
    assert not any(set(fold.fitted) & set(fold.judged) for fold in folds)


def test_one_source_is_judged_by_its_validation_images(shapes):
    sources = sources_of(shapes, sources="fog")
    rows = judging_rows(sources, np.arange(160), 20)
    [fold] = leave_sources_out(sources, rows)
    assert rows[fold.judged].tolist() == sources.validation.tolist() and len(fold.fitted) == 20


@pytest.mark.parametrize(
    ("text", "fault"),
    [('nak = "a"', "'nak' is no class"), ("nok = 3", "nok needs a text"), ("nok: a", "TOML")],
)
def test_bad_descriptions_are_named(text, fault):
    Path("texts.toml").write_text(text)
    with pytest.raises(InputError, match=fault):
        class_texts(["nok", "ok"], "texts.toml")


def test_a_class_without_a_description_keeps_its_name():
    Path("texts.toml").write_text('NOK = "cracked tile"', "utf-8-sig")
    assert class_texts(["nok", "good_tile"], "texts.toml") == ["cracked tile", "good tile"]


@pytest.mark.slow
def test_a_probe_is_adapted_on_its_cached_features(probe, shapes, encoded, good_run, monkeypatch):
    monkeypatch.setattr("modekit.train.adaptation.evidence.harm", lambda *_: None)
    monkeypatch.setattr("modekit.train.adaptation.teaching.trust", lambda _: 1)
    parent = probe(shapes, target="fog")
    encoded.clear()
    result = adapt(parent.run, teacher=good_run.run, out="adapted")
    assert not encoded and (result.kept, result.steps) == ("adapted", 1)
    assert result.after.teacher_agreement >= result.before.teacher_agreement
    old, new = (load_run(run).method.classifier.state_dict() for run in (parent.run, "adapted"))
    assert {name for name in old if not old[name].equal(new[name])} == {"head.weight", "head.bias"}
    assert evaluate(load_run("adapted"), shapes / "fog").accuracy > parent.target_accuracy


@pytest.mark.slow
def test_a_probe_keeps_what_it_needs_to_referee_itself(probe, shapes, encoded):
    run = probe(shutil.copytree(shapes, "data"), target="fog").run
    shutil.rmtree("data")
    encoded.clear()
    found = diagnose(run, shapes / "fog")
    assert not encoded and found.feature_shift > 0.1 and found.estimated_from == "features"
    assert "On sources that were held out in turn" in found.notes[-1]
    (run / "features.npz").write_bytes((run / "features.npz").read_bytes()[:999])
    with pytest.raises(InputError, match="features.npz is damaged"):
        diagnose(run, shapes / "fog")
