"""What a finished run keeps of its method."""

import pytest
import torch

from modekit.core import InputError
from modekit.theory.from_run import bound
from modekit.train import FourierStyle, Method, explore, load_run
from modekit.train.methods import registry
from modekit.train.methods.erm import ERM
from modekit.train.methods.mode.mode_f import ModeF


def size(run):
    return sum(path.stat().st_size for path in run.iterdir())


@pytest.mark.slow
def test_a_teacher_a_twin_or_a_generator_is_not_kept(quick):
    plain = size(quick(method="erm").run)
    for name in ("fact", "ccfp", "cirl", "ddaig"):
        assert size(quick(method=name, steps=1).run) <= 1.1 * plain, name


def test_a_run_opens_without_building_its_method(quick, monkeypatch):
    run = quick(method="mode-f", settings={"beta": 0.6, "providers_from": "fixed"}).run
    monkeypatch.setattr(ModeF, "__init__", None)
    before = torch.get_rng_state()
    model = load_run(run)
    assert torch.get_rng_state().equal(before)
    assert isinstance(model.method, Method) and model.method.options.beta == 0.6
    assert model.method.explorer is model.explorer() and model.explorer().fixed.std() > 0.05
    with pytest.raises(InputError, match="--init"):
        model.method.loss(None)


def test_a_built_in_method_may_change_the_network(quick, monkeypatch):
    class Squashing(ERM):
        def __init__(self, setup):
            super().__init__(setup)
            self.classifier.dropout = torch.nn.PReLU(init=-9)

    monkeypatch.setitem(registry.METHODS, "erm", Squashing)
    run = quick(
        method="erm", backbone="test_vit", size=32, settings={"model.pretrained": False}
    ).run
    assert load_run(run).method.classifier.dropout.weight.item() != -9


class Renamed(ModeF):
    pass


class Blurred(ModeF):
    class Style(FourierStyle):
        def render(self, style, content):
            return torch.nn.functional.avg_pool2d(super().render(style, content), 3, 1, 1)

    def build_mechanism(self, setup):
        return self.Style(setup.size)


@pytest.mark.slow
def test_a_users_subclass_of_mode_keeps_its_search(quick, shapes):
    ours, theirs = (quick(method=m, settings={"beta": 0.6}).run for m in ("mode-f", Renamed))
    built_in, own = (bound(run, target=shapes / "fog", samples=10) for run in (ours, theirs))
    assert (own.beta, own.explored, own.bound) == (0.6, built_in.explored, built_in.bound)


@pytest.mark.slow
def test_a_search_that_needs_code_is_never_left_out_in_silence(quick, shapes, cli):
    run = quick(method=Blurred).run
    command = ["bound", run, "--target", shapes / "fog", "--samples", 10, "--json"]
    without, named = cli(*command), cli(*command, "--method", "python:Blurred")
    assert without.json["beta"] == 0 and "--method" in without.err
    assert (named.json["beta"], named.json["style"]) == (
        0.3,
        "Style",
    ) and "--method" not in named.err
    assert explore(load_run(run, method=Blurred), images=1).path.exists()
