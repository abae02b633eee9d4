from pathlib import Path

import numpy as np
import torch

from modekit.core.data.dataset import DomainDataset
from modekit.core.data.index import index_dataset
from modekit.core.loading import decode
from modekit.infer import Predictor
from modekit.train import TrainedModel, load_run
from modekit.train.adaptation.teacher import open_teacher

CPU = torch.device("cpu")


def asked_directly(model, dataset):
    paths = [dataset.path(row) for row in range(len(dataset))]
    return model.probabilities(decode(paths, model.card.frame).images)


def test_a_probe_answers_from_the_features_of_its_own_run(probe, few_shapes):
    teacher = probe(out="large", target="fog").run
    dataset, model = index_dataset(few_shapes), load_run(teacher)
    answers = open_teacher(teacher, Path("cache"), CPU).answers(dataset, dataset.classes)
    np.testing.assert_allclose(answers, asked_directly(model, dataset), atol=1e-4)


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


def test_an_onnx_file_teaches(onnx_file, few_shapes):
    dataset = index_dataset(few_shapes)
    answers = open_teacher(onnx_file, None, CPU).answers(dataset, dataset.classes)
    direct = asked_directly(Predictor(onnx_file, device="cpu"), dataset)
    np.testing.assert_allclose(answers, direct, atol=1e-5)
