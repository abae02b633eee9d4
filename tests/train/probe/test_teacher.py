import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from modekit.core import InputError, ModekitError
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.index import index_dataset
from modekit.core.loading import decode
from modekit.infer import Predictor
from modekit.train import TrainedModel, load_run, train
from modekit.train.methods.shared.distillation import distillation_loss
from modekit.train.teacher import open_teacher

CPU = torch.device("cpu")


def asked_directly(model, dataset):
    paths = [dataset.path(row) for row in range(len(dataset))]
    return model.probabilities(decode(paths, model.card.frame).images)


def test_the_loss_is_the_softened_divergence():
    answers, logits = torch.tensor([[0.9, 0.1]]), torch.zeros(1, 2)
    expected = 4 * (0.75 * np.log(1.5) + 0.25 * np.log(0.5))  # the square roots are as 3 to 1
    assert distillation_loss(logits, answers, 2).item() == pytest.approx(expected, rel=1e-5)
    assert distillation_loss(answers.log() + 3, answers, 2).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", ["mode-f", "mode-x"])
def test_the_explored_images_alone_learn_their_own_answers(build, name):
    method, _, batch = build(name, size=16, share=0.25, **{"distillation.weight": 3})
    answers, logits = torch.rand(12, 4).softmax(dim=1), []
    method.classifier.register_forward_hook(lambda *seen: logits.append(seen[-1]))
    terms = method.loss(replace(batch, cached={"teacher": answers}))
    taught, beta = distillation_loss(logits[-1][:3], answers[:3], 2), method.options.beta
    expected = (1 - beta) * terms["clean_loss"] + beta * (terms["explored_loss"] + 3 * taught)
    torch.testing.assert_close(terms["loss"], expected)


def test_a_probe_teaches_from_the_features_of_its_own_run(probe, cli, few_shapes, encoded):
    teacher = probe(out="large", target="fog").run
    small = ["--backbone", "convnet", "--size", 24, "--steps", 2, "--batch-size", 8]
    done = cli("train", few_shapes, "--teacher", teacher, "--target", "paint", "--out", "s", *small)
    assert sum(encoded) == 80 and "teacher learned from paint" in done.err
    assert json.loads(Path("s/metrics.jsonl").read_text())["teacher_loss"] > 0

    dataset, model = index_dataset(few_shapes), load_run(teacher)
    answers = open_teacher(teacher, Path("cache"), CPU).answers(dataset, dataset.classes)
    np.testing.assert_allclose(answers, asked_directly(model, dataset), atol=1e-4)
    shutil.rmtree(teacher)
    [record] = load_run("s").card.teachers
    assert (record.name, record.backbone) == ("large", "dinov2") and "fog" not in record.sources


def test_answers_are_reused_for_unlabelled_images(mode_run, few_shapes, monkeypatch):
    dataset = index_dataset(few_shapes)
    direct = asked_directly(load_run(mode_run.run), dataset)
    open_teacher(mode_run.run, Path("cache"), CPU).answers(dataset, dataset.classes)
    asked, ask = [], TrainedModel.probabilities
    monkeypatch.setattr(
        TrainedModel, "probabilities", lambda self, x: asked.append(len(x)) or ask(self, x)
    )
    entries = (entry._replace(label="", domain="site") for entry in dataset.entries)
    site = DomainDataset.of(dataset.root, "flat", entries)
    answers = open_teacher(mode_run.run, Path("cache"), CPU).answers(site, ["Triangle", "cross"])
    assert asked == [1], "the cache's test image alone"
    two = direct[:, [3, 0]]
    np.testing.assert_allclose(answers, two / two.sum(axis=1, keepdims=True), atol=1e-4)


def test_an_onnx_file_teaches(onnx_file, few_shapes, quick):
    dataset = index_dataset(few_shapes)
    answers = open_teacher(onnx_file, None, CPU).answers(dataset, dataset.classes)
    direct = asked_directly(Predictor(onnx_file, device="cpu"), dataset)
    np.testing.assert_allclose(answers, direct, atol=1e-5)
    assert load_run(quick(teacher=onnx_file).run).card.teachers[0].method == "erm"


def test_it_resumes_exactly_and_with_the_same_teacher_alone(quick, few_shapes, interrupt_at):
    first, second = (quick(out=f"seed{seed}", steps=1, seed=seed).run for seed in (0, 1))
    whole = quick(teacher=first)
    interrupt_at(2)
    with pytest.raises(ModekitError, match="--resume"):
        quick(teacher=first, out="run")
    first.rename("kept")
    second.rename(first)
    with pytest.raises(InputError, match="the file of seed0 has changed"):
        train(few_shapes, out="run", resume=True)
    shutil.rmtree(first)
    Path("kept").rename(first)
    assert train(few_shapes, out="run", resume=True).final_loss == whole.final_loss


def test_a_teacher_that_cannot_teach_is_refused_before_the_run(quick, mode_run, put):
    other = put(*(f"a/{name}/{n}.png" for name in ("disc", "star") for n in range(3)))
    Path("notes.onnx").write_text("no model")
    for changes, fault in [
        ({"teacher": mode_run.run, "data": other}, "lacks the classes star"),
        ({"teacher": mode_run.run, "method": "erm"}, "erm takes no --teacher"),
        ({"teacher": "absent"}, "absent does not exist"),
        ({"teacher": other}, "is not a run"),
        ({"teacher": "notes.onnx"}, "cannot load notes.onnx"),
    ]:
        with pytest.raises(InputError, match=fault):
            quick(out="run", **changes)
    assert not Path("run").exists()
