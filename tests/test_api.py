import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

import modekit
from modekit.core import InputError, evaluate

SMALL = {"backbone": "convnet", "size": 16, "steps": 3, "batch_size": 8, "device": "cpu"}
CLASSES = ["cross", "disc", "square", "triangle"]


def rows_of(folder):
    return [(path, path.parent.name, path.parts[-3]) for path in sorted(folder.glob("*/*/*.png"))]


@pytest.mark.slow
def test_importing_loads_no_library_and_an_onnx_file_needs_no_torch(onnx_file, shapes):
    script = f"""
import sys, modekit
assert not {{"numpy", "pydantic"}} & sys.modules.keys()
model = modekit.load({str(onnx_file)!r})
site = {str(shapes / "fog")!r}
print(len(model.predict(site)), model.evaluate(site).images, model.diagnose(site).images)
assert "torch" not in sys.modules
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["160"] * 3


def test_a_run_and_its_file_answer_alike(good_run, onnx_file, shapes):
    run, file = modekit.load(good_run.run), modekit.load(onnx_file)
    frames = [model.predict(shapes / "fog").to_frame() for model in (run, file)]
    assert list(frames[0].columns) == ["path", "label", "confidence", *CLASSES]
    pandas.testing.assert_frame_equal(*frames, atol=1e-4)
    right = frames[0].label == [Path(path).parent.name for path in frames[0].path]
    assert right.mean() == evaluate(good_run.run, shapes / "fog").accuracy
    recalls = evaluate(file, shapes / "fog").to_frame().loc["recall"]
    assert right.mean() == pytest.approx(recalls.mean())
    diagnosis = run.diagnose("fog", referee=file)
    assert diagnosis.to_frame().set_index("path").label.to_dict() == dict(frames[0].values[:, :2])
    results = run, good_run, diagnosis, run.predict(shapes / "fog"), run.evaluate(shapes / "fog")
    assert max(len(repr(each).replace(str(good_run.run), "")) for each in results) < 120


def test_images_come_in_any_form(good_run, shapes):
    model, path = modekit.load(good_run.run), shapes / "fog/disc/0000.png"
    forms = [path, str(path), path.read_bytes(), Image.open(path), np.array(Image.open(path))]
    expected = model.predict(path)[0].probabilities
    for images in (*forms, forms, np.stack([forms[-1]] * 2), pandas.DataFrame({"path": [path]})):
        found = model.predict(images).to_frame()[CLASSES].to_numpy()
        np.testing.assert_allclose(found, [expected] * len(found), atol=1e-5)
    logits = model.loaded.method.classifier.head.weight.detach().numpy() @ model.embed(forms).T
    bias = model.loaded.method.classifier.head.bias.detach().numpy()
    assert (logits[:, 0] + bias).argmax() == expected.argmax() and logits.shape == (4, 5)
    with pytest.raises(InputError, match="is no path"):
        model.predict([1])


@pytest.mark.slow
def test_a_dataframe_and_rows_train_as_their_folder_does(few_shapes):
    rows = rows_of(few_shapes)
    frame = pandas.DataFrame(rows, columns=["scan", "finding", "ward"])
    columns = {"data.columns": "path=scan,label=finding,domain=ward"}
    models = [modekit.fit(data, target="fog", **SMALL) for data in (few_shapes, rows)]
    models.append(modekit.fit(frame, target="fog", settings=columns, **SMALL))
    assert len({(model.path / "weights.safetensors").read_bytes() for model in models}) == 1
    fog = [{"path": path, "label": name} for path, name, site in rows if site == "fog"]
    assert models[2].evaluate(fog).accuracy == models[0].result.target_accuracy
    frame.loc[3, "finding"] = None
    assert sum(modekit.fit(frame, settings=columns, **SMALL).result.to_frame().loc["images"]) == 16


@pytest.mark.slow
def test_the_engineers_way_from_a_dataframe(shapes, fill_in, traced_once, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was installed"))
    table, calls = pandas.DataFrame(rows_of(shapes), columns=["path", "label", "domain"]), []
    model = modekit.fit(table, target="fog", beta=0.2, progress=lambda *c: calls.append(c), **SMALL)
    assert [done for stage, done, total in calls if (stage, total) == ("Training", 3)] == [1, 2, 3]
    adapted = model.adapt("fog", labels=fill_in(model.label("fog").path), steps=0)
    assert adapted.result.after.site_labels == 50
    file = modekit.load(adapted.export("model.onnx").path)
    assert file.card.adapted_to == ("fog",)
    with pytest.raises(InputError, match="cannot be adapted"):
        file.adapt(shapes / "fog")


@pytest.mark.slow
def test_no_name_means_the_run_that_was_last_finished_here(quick, cli):
    first, elsewhere = quick().run, quick(out=Path("far away").absolute()).run
    assert modekit.load().path.resolve() == elsewhere and first.parent.name == "runs"
    assert "far away" in cli("explore").err
    shutil.rmtree(elsewhere)
    with pytest.raises(InputError, match="far away, is gone"):
        modekit.load()
    assert quick().run == modekit.load().path
