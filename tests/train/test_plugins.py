import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from modekit.core import InputError, ModekitError
from modekit.export import export
from modekit.train import Method, list_methods, load_run, train

SOURCE = """
from pathlib import Path
from torch import nn
from torch.nn import functional as F
from modekit.train import Method, Options, StyleMechanism

Path("imported").touch()

class Smoothed(Method):
    class Options(Options):
        smoothing: float = 0.1

    def loss(self, batch):
        logits, smoothing = self.classifier(batch.images), self.options.smoothing
        return {"loss": F.cross_entropy(logits, batch.labels, label_smoothing=smoothing)}

class Squashed(Smoothed):
    def __init__(self, setup):
        super().__init__(setup)
        self.classifier.insert(self.classifier.insertion_points["stage1"], nn.Sigmoid())

class Unnamed(Smoothed):
    def loss(self, batch):
        return super().loss(batch) | {f"step {batch.step}": batch.images.mean()}

class Tied(Smoothed):
    def __init__(self, setup):
        super().__init__(setup)
        self.head = self.classifier.head

class Negative(StyleMechanism):
    def split(self, images):
        return images.mean((2, 3)), images

    def render(self, style, content):
        return 1 - content
"""


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    Path("Own.py").write_text(f"# {tmp_path}\n{SOURCE}")  # another module for each test
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.slow
def test_its_run_opens_and_exports_without_the_file(quick):
    result = quick(method="Own.py:Smoothed", settings={"smoothing": "0.3"})
    Path("Own.py").write_text("raise SystemExit")
    model = load_run(result.run)
    assert (model.card.method, model.settings.options) == ("Own.py:Smoothed", {"smoothing": 0.3})
    assert export(result.run).accuracy == result.validation_accuracy


@pytest.mark.slow
def test_a_changed_network_is_never_exported_as_the_plain_one(quick, cli):
    result = quick(method="Own.py:Squashed")
    assert "changes the network" in cli("export").err
    exported = cli("export", "--method", "Own.py:Squashed", "--json").json
    assert exported["accuracy"] == result.validation_accuracy


def test_a_module_under_two_names_trains_as_under_one(quick, few_shapes, interrupt_at):
    plain = load_run(quick(method="Own.py:Smoothed").run).method.classifier
    interrupt_at(1)
    with pytest.raises(ModekitError, match="--resume"):
        quick(method="Own.py:Tied", out="run")
    train(few_shapes, out="run", resume=True, method="Own.py:Tied")
    for method in (None, "Own.py:Tied"):
        tied = load_run("run", method=method).method.classifier
        torch.testing.assert_close(tied.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("code", [{"method": "Own.py:Smoothed"}, {"mechanism": "Own.py:Negative"}])
def test_resuming_needs_the_same_file_named_again(code, quick, few_shapes, interrupt_at):
    interrupt_at(1)
    with pytest.raises(ModekitError, match="--resume --.*Own.py:"):
        quick(settings=code, out="run")
    text = Path("Own.py").read_text()
    Path("Own.py").write_text(text.replace("0.1", "0.2"))
    Path("imported").unlink()
    with pytest.raises(InputError, match="imports no code"):
        train(few_shapes, out="run", resume=True)
    assert not Path("imported").exists()
    with pytest.raises(InputError, match="the file of Own.py:.* has changed"):
        train(few_shapes, out="run", resume=True, settings=code)

    Path("moved").mkdir()  # and saved again on Windows
    Path("moved/Own.py").write_text(text, "utf-8-sig", newline="\r\n")
    moved = {key: f"moved/{name}" for key, name in code.items()}
    assert train(few_shapes, out="run", resume=True, settings=moved).resumed_from_step == 1


def test_a_class_from_the_calling_program(quick):
    class Doubled(Method):
        def loss(self, batch):
            return {"loss": 2 * F.cross_entropy(self.classifier(batch.images), batch.labels)}

    doubled, plain = (quick(method=method, steps=1) for method in (Doubled, "erm"))
    assert doubled.final_loss == pytest.approx(2 * plain.final_loss)
    assert load_run(doubled.run).card.method == "python:Doubled"


def test_an_installed_package_adds_methods_and_mechanisms(quick, monkeypatch):
    Path("site/extra-1.dist-info").mkdir(parents=True)
    Path("site/extra_methods.py").write_text(SOURCE)
    Path("site/extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    Path("site/extra-1.dist-info/entry_points.txt").write_text(
        "[modekit.methods]\nsmoothed = extra_methods:Smoothed\nbroken = extra_methods:Gone\n"
        "[modekit.mechanisms]\nnegative = extra_methods:Negative\n"
    )
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert [(m.name, m.options) for m in list_methods()][-1] == ("smoothed", {"smoothing": 0.1})
    runs = [quick(method="smoothed").run, quick(settings={"mechanism": "negative"}).run]
    del sys.modules["extra_methods"]
    assert [load_run(run).missing_mechanism for run in runs] == [None, "Negative"]
    assert "extra_methods" not in sys.modules


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Own.py", None, "Name the method's class too"),
        ("Gone.py:A", None, "Cannot read Gone.py"),
        ("Own.py:Smooth", None, "It has: Smoothed, Squashed, Unnamed"),
        ("Own.py:Negative", None, "not a subclass of modekit.train.Method"),
        ("Own.py:Method", None, "must define loss"),
        ("Own.py:Unnamed", None, "must return loss, step 0, .* Step 2 did not"),
        ("Own.py:A", "\n\n1 / 0", "Own.py, line 3: ZeroDivisionError"),
        ("Own.py:A", "class A(:", "SyntaxError.*line 1"),
    ],
)
def test_mistakes_name_their_cause(name, text, message, quick):
    if text:
        Path("Own.py").write_text(text)
    with pytest.raises(InputError, match=message):
        quick(method=name)
