"""What a method may use beyond `loss`: rows, gradients, trial steps, and a pass between epochs."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from modekit.core import InputError, ModekitError
from modekit.train import Method, Trained, load_run, train
from modekit.train.data.batches import Batches
from modekit.train.data.examples import Examples
from modekit.train.engine.method import updater_for
from modekit.train.methods.registry import resolve


def risk(network, batch):
    return F.cross_entropy(network(batch.images), batch.labels)


@pytest.mark.parametrize("pixels", [True, False])
def test_a_batch_looks_up_every_source_by_its_rows(pixels):
    numbers, rows = np.arange(40), np.arange(1, 40, 3)
    inputs = np.broadcast_to(numbers[:, None, None, None], (40, 8, 8, 3)).astype(np.uint8)
    inputs = inputs if pixels else numbers[:, None].astype(np.float16) / 256
    labels = np.where(rows < 20, rows % 2, -1)
    examples = Examples(rows, labels, rows % 2, inputs, {"teacher": np.outer(numbers, [1.0, 2])})
    settings = resolve({"batch_size": 6, "augment.jitter": 0, "data.balance": "both"})
    batches = Batches(examples, settings, torch.device("cpu"))
    for batch in [*map(batches.__getitem__, range(4)), *batches.in_order()]:
        assert batch.images.ndim == (4 if pixels else 2)
        assert (255.5 * batch.images.flatten(1).mean(1)).round().tolist() == batch.rows.tolist()
        assert batch.cached["teacher"][:, 1].equal(2.0 * batch.rows)
        assert batch.labelled.equal(batch.rows < 20) and batch.domains.equal(batch.rows % 2)
    assert torch.cat([batch.rows for batch in batches.in_order()]).tolist() == rows.tolist()


@pytest.mark.parametrize("search", ["fast", "exact"])
def test_the_search_raises_the_loss_that_it_is_given(search, build):
    method, _, batch = build("mode-f", search=search)
    palette = method.explorer.palette(batch.images, batch.domains)
    teacher = torch.rand(len(batch.images), 4).softmax(1)

    def found(sign):
        def loss(logits, answers):
            return sign * F.cross_entropy(logits, answers, reduction="none")

        images = method.explorer.search(method.classifier, palette, teacher, loss=loss).images
        return F.cross_entropy(method.classifier(images), teacher, reduction="none")

    assert (found(1) > found(-1)).all()


def test_gradients_taken_apart_and_added_give_the_update_of_the_sum(build):
    (whole, update, batch), (split, parts, _) = build("erm"), build("erm")

    def halves(method):
        losses = F.cross_entropy(method.classifier(batch.images), batch.labels, reduction="none")
        return losses[::2].sum(), losses[1::2].sum()

    update(sum(halves(whole)))
    before = deepcopy(split.state_dict())
    first, second = (parts.gradients(half, retain_graph=True) for half in halves(split))
    assert_close(split.state_dict(), before, rtol=0, atol=0)
    parts.apply({p: (first[p] + second[p]).contiguous() for p in first})  # in another layout
    moments = update.tensors()
    assert_close(parts.tensors(), moments, rtol=1e-3, atol=1e-6)
    assert moments["main/0/exp_avg"].abs().max() > 1e-4


def test_a_parameter_without_a_gradient_stays(build):
    method, update, batch = build("erm")
    before, bias = deepcopy(method.state_dict()), method.classifier.head.bias
    update.apply({bias: update.gradients(risk(method.classifier, batch))[bias]})
    moved = [name for name, value in method.state_dict().items() if not value.equal(before[name])]
    assert moved == ["classifier.head.bias"]


def test_a_trial_step_answers_as_a_real_one_and_changes_nothing(build):
    plain_sgd = {"optimizer.name": "sgd", "optimizer.weight_decay": 0, "lr": 0.1}
    method, update, batch = build("cnsn", "test_resnet", **plain_sgd)
    loss = risk(method.classifier, batch)
    before, trial = deepcopy(method.state_dict()), method.trial_step(loss, 0.1)
    tried = trial(batch.images)
    assert_close(trial.logits(trial.features(batch.images)), tried)
    assert_close(method.state_dict(), before, rtol=0, atol=0)
    update(loss)
    assert_close(method.classifier(batch.images), tried, rtol=1e-4, atol=1e-4)


def test_a_second_order_trial_step_has_the_true_gradient(build):
    method, _, batch = build("erm", "mlp-8", size=8)
    network, images = method.classifier.double(), batch.images.double()

    def outer(second_order=False):
        inner = F.cross_entropy(network(images), batch.labels)
        trial = method.trial_step(inner, 0.5, second_order=second_order)
        return F.cross_entropy(trial(images), batch.labels.flip(0))

    first, second = (torch.autograd.grad(outer(o), network.head.bias)[0][0] for o in (False, True))
    before = outer()
    network.head.bias.data[0] += 1e-7
    slope = (outer() - before).item() / 1e-7
    assert second == pytest.approx(slope, rel=1e-4) and first != pytest.approx(slope, rel=1e-2)


class HardFirst(Method):
    """Weighs each image by its loss at the start of the epoch."""

    def __init__(self, setup):
        super().__init__(setup)
        self.register_buffer("weights", torch.zeros(setup.rows))
        self.register_buffer("epochs", torch.zeros(4))

    @torch.no_grad()
    def before_epoch(self, epoch, batches):
        self.epochs[epoch] += 1
        for batch in batches:
            losses = F.cross_entropy(self.classifier(batch.images), batch.labels, reduction="none")
            self.weights[batch.rows] = losses + torch.rand_like(losses)

    def loss(self, batch):
        losses = F.cross_entropy(self.classifier(batch.images), batch.labels, reduction="none")
        return {"loss": (self.weights[batch.rows] * losses).mean()}


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, 3])
def test_a_pass_between_epochs_sees_each_training_image_and_resumes(
    stop, quick, few_shapes, interrupt_at
):
    recipe = {"method": HardFirst, "batch_size": 32, "steps": 5, "select_by": "last"}
    whole = load_run(quick(**recipe).run, method=HardFirst).method
    assert whole.epochs.tolist() == [1, 1, 1, 0] and whole.weights.count_nonzero() == 64
    interrupt_at(stop)
    with pytest.raises(ModekitError):
        quick(out="run", **recipe)
    train(few_shapes, out="run", resume=True, method=HardFirst)
    resumed = load_run("run", method=HardFirst).method
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "rmsprop"}, "name='rmsprop'.*'adamw', 'adam' or 'sgd'"),
        ({"learning_rate": 0.5}, "Unknown setting of an optimiser 'learning_rate'.*lr"),
        ({"schedule": "constant"}, "Unknown setting of an optimiser 'schedule'"),
        ({"lr": -1}, "lr=-1"),
    ],
)
def test_an_optimiser_that_cannot_be_had_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Trained([], changes)


@pytest.mark.parametrize("lr", [0, 0.5])
def test_an_optimisers_own_settings_hold(lr, build):
    method, _, batch = build("erm")
    bias, changes = method.classifier.head.bias, {"name": "sgd", "lr": lr, "weight_decay": 0}
    method.optimizers = lambda: {"head": Trained([bias], changes)}
    update = updater_for(method, resolve({}))
    expected = bias - lr * torch.autograd.grad(risk(method.classifier, batch), bias)[0]
    update(risk(method.classifier, batch), "head")
    assert_close(bias, expected)
    with pytest.raises(InputError, match="Unknown optimiser 'main'.*head"):
        update(risk(method.classifier, batch))
