"""`modekit embed`, for a run and for a file."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import modekit
from modekit.export import export


def test_the_file_has_a_row_for_each_readable_image(good_run, few_shapes, cli):
    site = shutil.copytree(few_shapes / "fog", Path("site"))
    model = modekit.load(good_run.run)
    predictions, features = model.predict(site), model.embed(site)
    (site / "disc/0000a.png").touch()
    for _ in range(2):  # the second replaces the first
        done = cli("embed", good_run.run, site, "--out", "e.npz", "--json")
        assert done.status == 2 and done.json["images"] == 20 and "0000a.png" in done.err
    with np.load("e.npz") as found:
        assert found["paths"].tolist() == [each.path for each in predictions]
        np.testing.assert_allclose(found["embeddings"], features, atol=1e-5)
        labels = found["classes"][found["probabilities"].argmax(axis=1)]
        assert labels.tolist() == [each.label for each in predictions]


def test_nothing_else_is_replaced(good_run, onnx_file, few_shapes, cli):
    np.savez("mine.npz", paths=["a"])
    assert "is not replaced" in cli("embed", good_run.run, few_shapes, "--out", "mine.npz").err
    assert "end in .npz" in cli("embed", good_run.run, few_shapes, "--out", "e.csv").err
    assert "--embeddings" in cli("embed", onnx_file, few_shapes).err
    assert np.load("mine.npz")["paths"] == ["a"] and not Path("embeddings.npz").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.01), ("int8", 0.2)]
)
def test_a_file_gives_its_runs_embeddings(
    precision, tolerance, good_run, few_shapes, traced_once, process
):
    asked = {"precision": precision, "tolerance": 0.2, "unknown": True}
    result = export(good_run.run, out="m.onnx", embeddings=True, **asked)
    site = few_shapes / "paint"
    ours, its = modekit.load(good_run.run).embed(site), modekit.load("m.onnx").embed(site)
    assert its.shape == (20, result.embedding_size)
    np.testing.assert_allclose(its, ours, atol=tolerance * np.abs(ours).max())
    assert modekit.load("m.onnx").predict(site)[0].unknown is not None
    if precision == "fp32":
        process("embed", "m.onnx", site, torch=False).communicate()
        np.testing.assert_allclose(np.load("embeddings.npz")["embeddings"], its, atol=1e-5)
