import csv
import json
import os
import shutil
import time
from pathlib import Path

import onnx
import pytest

from modekit.core import InputError
from modekit.core.files import sole_writer
from modekit.export import export
from modekit.infer import predict


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_files_folders_and_patterns_keep_their_order(onnx_file, put):
    put("b/2.png", "b/1.PNG", "b/deep/0.png", "a[1].png", "c/x.png", "c/y.jpg", "c/.hidden.png")
    found = predict(onnx_file, ["data/b", "data/a[1].png", "data/c/*.png", "data/**/0.*"])
    assert [row["path"].removeprefix("data/") for row in found.predictions] == [
        *("b/1.PNG", "b/2.png", "b/deep/0.png", "a[1].png", "c/x.png", "b/deep/0.png")
    ]


def test_standard_input_without_torch(process, onnx_file, few_shapes):
    paths = [str(path) for path in (few_shapes / "chalk/disc").iterdir()]
    running = process("predict", onnx_file, "-", "--format", "jsonl", torch=False)
    out, err = running.communicate("\r\n".join([*paths, "", ""]))
    assert [json.loads(line)["path"] for line in out.splitlines()] == paths
    assert running.returncode == 0 and "no NVIDIA" not in err


def test_columns(cli, onnx_file, few_shapes):
    options = ["--top-k", 2, "--probabilities", "--min-confidence", 0.8]
    assert cli("predict", onnx_file, few_shapes, *options, "--out", "new/p.csv").status == 0
    table = rows("new/p.csv")
    assert len(table) == 80 and {row["uncertain"] for row in table} == {"true", "false"}
    for row in table:
        ranked = sorted((float(v), key[2:]) for key, v in row.items() if key.startswith("p_"))
        assert sum(p for p, _ in ranked) == pytest.approx(1, abs=1e-4)
        assert ranked[-1] == (float(row["confidence"]), row["label"])
        assert ranked[-2][0] == float(row["confidence_2"])
        assert (row["uncertain"] == "true") == (ranked[-1][0] < 0.8)


def test_an_unreadable_image_is_listed_and_the_rest_predicted(cli, onnx_file, put):
    (put("1.png", "3.png") / "2.png").touch()
    outcome = cli("predict", onnx_file, "data", "--json")
    assert outcome.status == 2 and "data/2.png: the file is empty" in outcome.err
    assert [row["path"] for row in outcome.json["predictions"]] == ["data/1.png", "data/3.png"]
    assert outcome.json["failures"] == [{"path": "data/2.png", "message": "the file is empty"}]


@pytest.mark.slow
def test_names_stay_text_in_a_spreadsheet(quick, put, tmp_path, traced_once):
    put(*(f"{name}/{n}.png" for name in ("=1+1", "@cmd") for n in range(3)))
    put("=A1.png", root=tmp_path)
    predict(export(quick("data", method="erm").run).path, "=A1.png", out="p.csv", top_k=2)
    [row] = rows("p.csv")
    assert (row["path"], {row["label"], row["label_2"]}) == ("'=A1.png", {"'=1+1", "'@cmd"})


@pytest.mark.slow
@pytest.mark.parametrize("out", ["p.csv", "p.jsonl"])
def test_resuming_from_any_byte_gives_the_same_file(out, onnx_file, put, tmp_path):
    names = ["=a.png", 'b,"c".png', "d\ne.png", "é.png", os.fsdecode(b"\xff.png"), "=a.png"]
    put(*names, root=tmp_path)
    options = {"out": out, "min_confidence": 0.5, "batch_size": 1, "device": "cpu"}
    predict(onnx_file, names, **options)
    whole = Path(out).read_bytes()
    for cut in [*range(0, len(whole), 11), whole.find(b"d\n") + 2, len(whole)]:
        Path(out).write_bytes(whole[:cut])
        result = predict(onnx_file, names, resume=True, **options)
        assert Path(out).read_bytes() == whole and result.images + result.resumed == 6
    assert result.images == 0


def test_resuming_refuses_another_model_or_other_columns(
    onnx_file, mode_run, few_shapes, traced_once
):
    predict(onnx_file, few_shapes / "fog", out="p.csv")
    before = Path("p.csv").read_bytes()
    with pytest.raises(InputError, match="another model"):
        predict(export(mode_run.run).path, few_shapes, out="p.csv", resume=True)
    with pytest.raises(InputError, match="other columns"):
        predict(onnx_file, few_shapes, out="p.csv", resume=True, top_k=2)
    with pytest.raises(InputError, match="does not exist"):
        predict(onnx_file, "typo", out="p.csv")
    assert Path("p.csv").read_bytes() == before
    Path("other.csv").write_text("my notes\n")
    with pytest.raises(InputError, match="Cannot resume"):
        predict(onnx_file, few_shapes, out="other.csv", resume=True)


@pytest.mark.slow
def test_a_killed_job_keeps_its_rows(process, onnx_file, shapes):
    paths = sorted(map(str, Path(shutil.copytree(shapes, "data")).rglob("*.png")))
    with process("predict", onnx_file, "-", "--out", "p.csv", "--batch-size", 2) as running:
        print(*paths[:200], sep="\n", file=running.stdin, flush=True)
        while running.poll() is None and not (Path("p.csv").exists() and len(rows("p.csv")) > 50):
            time.sleep(0.05)
        running.kill()
    assert predict(onnx_file, "data", out="p.csv", resume=True).resumed >= 50
    assert [row["path"] for row in rows("p.csv")] == paths


@pytest.mark.parametrize("out", ["p.csv", "p.jsonl"])
def test_resuming_knows_the_model_when_the_first_images_are_gone(out, onnx_file, repository, put):
    predict(onnx_file, put("1.png"), out=out)
    (put("2.png") / "1.png").unlink()
    with pytest.raises(InputError, match="another model"):
        predict(repository / "tests/fixtures/format-1/model.onnx", "data", out=out, resume=True)
    with pytest.raises(InputError, match="other columns"):
        predict(onnx_file, "data", out=out, resume=True, top_k=2)
    result = predict(onnx_file, "data", out=out, resume=True)
    assert (result.resumed, result.images) == (1, 1)


def test_resuming_tells_apart_two_models_that_agree_on_the_first_rows(onnx_file, put):
    graph = onnx.load(onnx_file)
    card = json.loads(graph.metadata_props[0].value)
    card["temperature"] *= 1.0001
    onnx.helper.set_model_props(graph, {"modekit": json.dumps(card)})
    onnx.save(graph, "other.onnx")
    predict(onnx_file, put("1.png"), out="p.csv")
    with pytest.raises(InputError, match="another model"):
        predict("other.onnx", put("2.png"), out="p.csv", resume=True)
    Path(".p.csv.model").write_text("")
    assert predict(onnx_file, "data", out="p.csv", resume=True).images == 1


def test_a_file_has_one_writer(onnx_file, put):
    with sole_writer(Path("p.csv")), pytest.raises(InputError, match="Another process"):
        predict(onnx_file, put("1.png"), out="p.csv", resume=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_names_the_file(cli, onnx_file, put):
    Path("p.csv").symlink_to("/dev/full")
    outcome = cli("predict", onnx_file, put("1.png"), "--out", "p.csv")
    assert outcome.status == 1 and "No space left on device: 'p.csv'" in outcome.err
