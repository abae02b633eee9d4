"""Training and the bound on torch's `meta` device, which stands in for a GPU.

A tensor there has a shape and no values, so whatever is read back gets stand-ins.
"""

import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modekit.theory.from_run import bound
from modekit.train import Setup, load_run
from modekit.train.adaptation.method import Adaptation
from modekit.train.adaptation.request import AdaptOptions
from modekit.train.data import examples
from modekit.train.engine.loop import Loop
from modekit.train.engine.method import updater_for
from modekit.train.fit import learner
from modekit.train.methods.registry import METHODS, resolve

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")

META, aten = torch.device("meta"), torch.ops.aten
# Their results' shapes depend on values, which a GPU has to send to the host.
SHAPED_BY_VALUES = (aten.nonzero, aten.masked_select, aten._unique2, aten.bincount)
EXTRA = {
    "mode-f": [{"search": "exact", "search_steps": 1}, {"providers_from": "domains"}],
    "mode-a": [{"domain_weights": "learned", "providers_from": "fixed", "share": 0.5}],
    "mode-x": [
        {"search": "fast", "providers": 2, "families": "blur,adain", "share": 1, "consistency": 1},
        {"geometry": "scale,turns"},
    ],
    "cirl": [{"mask_from": 0, "kept": 0.01}],
    "epi-fcr": [{"episodes_from": 0}],
    "dann": [{"gradient_penalty": 1}],
    **{name: [{"first_phase": 0}] for name in ("matchdg", "metareg", "l2a-ot")},
}
ALWAYS = {name: {"chance": 1} for name in ("mixstyle", "dsu", "padain", "cnsn")}
ALWAYS |= {"cirl": {"kept": 0.01}}


class Accelerator(TorchDispatchMode):
    """Refuses mixed devices as CUDA does, and float64 as Apple's GPUs do.

    Within `no_waiting` it also refuses all that makes the host wait.
    """

    may_wait, has_float64 = True, False

    @contextmanager
    def no_waiting(self):
        self.may_wait = False
        try:
            yield
        finally:
            self.may_wait = True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operation.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if kind is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            self._waits(operation, args[0].is_meta or not kwargs.get("non_blocking"))
            if args[0].is_meta:
                return self._stand_in(args[0].shape, kwargs.get("dtype") or args[0].dtype)
        elif not any(tensor.is_meta for tensor in tensors):
            pass
        elif kind is aten.copy_:
            self._waits(operation, args[0].device != args[1].device)
            if not args[0].is_meta:
                return args[0].copy_(self._stand_in(args[0].shape, args[0].dtype))
        elif kind in (aten._local_scalar_dense, aten.equal, aten.allclose):
            self._waits(operation)
            dtype = args[0].dtype if kind is aten._local_scalar_dense else torch.bool
            return self._stand_in((), dtype).item()
        elif kind in (aten._sample_dirichlet, aten._fused_adam_, aten._fused_adamw_):
            assert all(tensor.is_meta for tensor in tensors), f"mixed devices in {operation}"
            return torch.empty_like(args[0]) if kind is aten._sample_dirichlet else None
        else:
            assert all(t.is_meta or not t.ndim for t in tensors), f"mixed devices in {operation}"
            masked = kind is aten.index and any(t.dtype == torch.bool for t in tensors[1:])
            self._waits(operation, masked or kind in SHAPED_BY_VALUES)
        result = operation(*args, **kwargs)
        for made in filter(torch.is_tensor, tree_leaves(result)):
            wide = made.is_meta and made.dtype == torch.float64
            assert self.has_float64 or not wide, f"float64 from {operation}"
        return result

    def _waits(self, operation, waits=True):
        assert self.may_wait or not waits, f"the host waits for {operation}"

    @staticmethod
    def _stand_in(shape, dtype):
        if dtype.is_floating_point:
            return 0.5 + torch.rand(shape, dtype=dtype)
        return torch.ones(shape, dtype=dtype)


@pytest.fixture
def accelerator(monkeypatch):
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)
    return Accelerator()


@pytest.fixture
def two_steps(accelerator, build):
    def run(name, change=None, **options):
        method, _, batch = build(name, "convnet", 16, 6, **options)
        accelerator.has_float64 = name == "rsc"  # inside torch.quantile, and not of its own making
        if change:
            method.loss = lambda batch: {"loss": change(method.classifier(batch.images), batch)}
        update = updater_for(method.to(META), resolve({"method": name}))
        moved = {
            key: value.to(META) for key, value in vars(batch).items() if torch.is_tensor(value)
        }
        with accelerator, accelerator.no_waiting():
            return [method.step(replace(batch, step=n, **moved), update) for n in range(2)]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, options) for name in METHODS for options in [{}, *EXTRA.get(name, [])]],
    ids=str,
)
def test_a_step_stays_on_its_device_and_never_waits(name, options, two_steps):
    for losses in two_steps(name, **ALWAYS.get(name, {}) | options):
        assert all(value.is_meta for value in losses.values())


@pytest.mark.parametrize(
    ("loss", "fault"),
    [
        (lambda logits, batch: (logits * torch.ones(4)).sum(), "mixed devices"),
        (lambda logits, batch: logits.double().sum(), "float64"),
        (lambda logits, batch: logits.sum() * logits.max().item(), "waits"),
        (lambda logits, batch: logits.sum() * sum(batch.labels.tolist()), "waits"),
        (lambda logits, batch: logits[batch.domains == 0].sum(), "waits"),
        (lambda logits, batch: (logits * torch.ones(4).to(META)).sum(), "waits"),
    ],
)
def test_each_kind_of_fault_is_caught(loss, fault, two_steps):
    with pytest.raises(AssertionError, match=fault):
        two_steps("erm", loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "free_memory"),
    [
        ({"method": "mode-f", "augment.hue": 0.1, "augment.grey": 0.1}, 10**9),
        ({"method": "groupdro", "swad": True, "swad.window": 2}, 0),
    ],
)
def test_a_whole_run_and_its_bound(settings, free_memory, accelerator, quick, shapes, monkeypatch):
    step, stepped = Loop._step, []

    def watched(loop):
        with accelerator.no_waiting():
            stepped.append(step(loop))
        return stepped[-1]

    monkeypatch.setattr(Loop, "_step", watched)
    monkeypatch.setattr(learner, "choose_device", lambda _: META)
    monkeypatch.setattr(examples, "free_memory", lambda _: free_memory)
    with accelerator:
        result = quick(target="fog", settings=settings | {"precision": "fp32"})
    assert [losses["loss"].device for losses in stepped] == [META] * 3

    model = load_run(result.run, device="cpu")
    model.method.to(META)
    with accelerator:
        found = bound(model, target=shapes / "fog", samples=10)
    assert 0.5 < found.risks.clean < 1.5, "the mean of the stand-ins"


def test_a_step_of_adapting_never_waits(accelerator, build):
    batch = build("erm", size=16)[2]
    settings = resolve({"method": "mode-x", "backbone": "convnet", "share": 0.5})
    method = Adaptation(Setup(settings, (16, 16), 4, 3, False), AdaptOptions(), 0.5, True).to(META)
    moved = {key: value.to(META) for key, value in vars(batch).items() if torch.is_tensor(value)}
    batch = replace(batch, **moved, cached={"teacher": torch.rand(12, 4, device=META)})
    with accelerator, accelerator.no_waiting():
        assert method.step(batch, updater_for(method, settings))["site_loss"].is_meta
