"""CCFP, and the other methods that change feature statistics."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

from modekit.core import InputError
from modekit.train.methods.augmentation.ccfp import LearnedPerturbation, gram
from modekit.train.methods.augmentation.cnsn import CrossNorm, SelfNorm
from modekit.train.methods.augmentation.dsu import UncertainStatistics
from modekit.train.methods.augmentation.mixstyle import MixStatistics
from modekit.train.methods.augmentation.padain import PermuteStatistics
from modekit.train.models.folding import folded_for_eval


@pytest.fixture
def maps():
    torch.manual_seed(0)
    return torch.randn(6, 3, 5, 5) * (1 + torch.rand(6, 3, 1, 1)) + 3 * torch.randn(6, 3, 1, 1)


def statistics(maps):
    return torch.cat([maps.mean((2, 3)), maps.std((2, 3))], dim=1)


def content(maps):
    return F.instance_norm(maps)


def test_ccfps_module_is_its_equation(maps):
    module = LearnedPerturbation(3)
    torch.testing.assert_close(module(maps), maps)
    gamma, beta = (torch.nn.init.normal_(p) for p in (module.gamma, module.beta))
    deviation = (maps.var((2, 3), keepdim=True) + 1e-6).sqrt()
    expected = maps + gamma * (maps - maps.mean((2, 3), keepdim=True)) / deviation + beta
    torch.testing.assert_close(module.eval()(maps), expected)


def test_a_gram_matrix_by_hand():
    maps = torch.tensor([[[[1.0, 2]], [[3, 4]]]])
    assert gram(maps).tolist() == [[[5 / 4, 11 / 4], [11 / 4, 25 / 4]]]


@pytest.mark.parametrize("backbone", ["test_resnet", "mnist-convnet"])
def test_ccfps_second_update_moves_the_modules_alone_and_raises_the_distance(backbone, build):
    method, update, batch = build("ccfp", backbone, images=4)
    states, distances = [], []

    def watched(loss, *name):
        update(loss, *name)
        states.append(deepcopy(method.state_dict()))
        distances.append(method.gram_distance(batch.images).item())

    start = deepcopy(method.state_dict())
    method.step(batch, watched)
    first, second = (
        {key for key in start if not torch.equal(old[key], new[key])}
        for old, new in [(start, states[0]), states]
    )
    modules = {key for key in start if key.startswith("classifier.inserted.")}
    assert second == modules and distances[1] > distances[0]
    assert first >= {*modules, "plain.head.weight", "classifier.head.weight"}
    assert not any("running" in key for key in first)


def test_ccfps_insertion_points_are_the_supplements(build):
    def points(backbone, **options):
        method = build("ccfp", backbone, **options)[0]
        return [(point.path, point.channels) for point in method.points]

    table_3 = [("conv1", 64), ("maxpool", 64), ("layer1", 256), ("layer2", 512), ("layer3", 1024)]
    assert points("resnet50") == table_3
    assert points("mnist-convnet") == [("0", 64), ("1", 128), ("2", 128)]
    assert points("resnet18", modules=2) == table_3[:2]
    with pytest.raises(InputError, match="modules=4: mnist-convnet has 3 insertion points"):
        points("mnist-convnet", modules=4)


def test_folding_batch_norms_keeps_the_modules(build):
    method, _, batch = build("ccfp", "test_resnet")
    network = method.classifier.eval()
    without = network(batch.images)
    torch.nn.init.normal_(network.inserted[0].gamma)
    expected = network(batch.images)
    with folded_for_eval(network):
        torch.testing.assert_close(network(batch.images), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(expected, without, atol=1e-3)


@pytest.mark.parametrize("name", ["ccfp", "mixstyle", "dsu", "padain"])
def test_each_twin_is_drawn_to_the_others_detached_logits(name, build):
    dual = {} if name == "ccfp" else {"dual": True, "chance": 1}
    method, _, batch = build(name, lambda_sem=7, **dual)
    heads = [method.classifier.head.weight, method.plain.head.weight]
    assert not torch.equal(*heads)
    torch.manual_seed(1)
    ours = torch.autograd.grad(method.loss(batch)["loss"], heads)
    torch.manual_seed(1)
    g, f = method.classifier(batch.images), method.plain(batch.images)
    for head, gradient, (own, other) in zip(heads, ours, [(g, f), (f, g)], strict=True):
        loss = F.cross_entropy(own, batch.labels) + 7 * (own - other.detach()).square().mean()
        torch.testing.assert_close(gradient, torch.autograd.grad(loss, head)[0])


@pytest.mark.parametrize(("name", "count"), [("mixstyle", 3), ("dsu", 6), ("padain", 20)])
def test_they_perturb_in_training_alone(name, count, build):
    method, _, batch = build(name, "resnet18", 64, 4, chance=1, **{"model.freeze_batch_norm": True})
    erm = build("erm", "resnet18")[0].classifier.eval()
    assert len(method.classifier.inserted) == count and method.plain is None
    assert not torch.allclose(method.classifier(batch.images), erm(batch.images), atol=1e-4)
    assert torch.equal(method.eval().classifier(batch.images), erm(batch.images))


def test_the_chance_is_kept(maps):
    module = PermuteStatistics(0.2)
    assert sum(module(maps) is not maps for _ in range(1000)) == pytest.approx(200, abs=40)


def test_mixstyle_lies_between_two_images_styles(maps):
    mixed, styles = MixStatistics(1, alpha=1e6)(maps.requires_grad_()), statistics(maps)
    torch.testing.assert_close(content(mixed), content(maps), atol=1e-4, rtol=0)
    partners = torch.cdist(2 * statistics(mixed) - styles, styles).min(1)  # the weights are all 1/2
    assert partners.values.max() < 0.05 and sorted(partners.indices.tolist()) == list(range(6))
    [slope] = torch.autograd.grad(mixed.sum(), maps)  # detached statistics leave a plain scale
    scale = mixed.std((2, 3), keepdim=True) / maps.std((2, 3), keepdim=True)
    torch.testing.assert_close(slope, scale.expand_as(slope))


def test_dsu_draws_with_the_spread_of_the_batch(maps):
    module, styles = UncertainStatistics(1), statistics(maps)
    noise = torch.stack([statistics(module(maps)) - styles for _ in range(400)]).flatten(0, 1)
    torch.testing.assert_close(noise.std(0), styles.std(0), rtol=0.07, atol=0)
    alike = maps[:1].repeat(4, 1, 1, 1)
    torch.testing.assert_close(module(alike), alike, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", [PermuteStatistics, CrossNorm])
def test_whole_styles_change_places(kind, maps):
    module = kind(1) if kind is PermuteStatistics else kind()
    module.active = True
    swapped = module(maps.requires_grad_())
    donors = torch.cdist(statistics(swapped), statistics(maps)).min(1)
    assert donors.values.max() < 1e-2 and sorted(donors.indices.tolist()) == list(range(6))
    torch.testing.assert_close(content(swapped), content(maps), atol=1e-4, rtol=0)
    image = next(i for i, donor in enumerate(donors.indices) if donor != i)
    [slope] = torch.autograd.grad(swapped[image].sum(), maps)
    assert bool(slope[donors.indices[image]].any()) == (kind is CrossNorm)  # pAdaIN's is detached


def test_selfnorm_gates_at_test_time_too():
    module = SelfNorm(1).eval()
    module.weight.data = torch.tensor([1.0, -2]).view(2, 1, 1, 1)
    maps = torch.tensor([[[[1.0, 2, 3]]]])  # mean 2 and deviation 1, so the gate is sigmoid(0)
    torch.testing.assert_close(module(maps), maps / 2)
    torch.testing.assert_close(module(maps + 1), (maps + 1) * 0.731058)


def test_cnsn_activates_one_crossnorm_at_a_time(build):
    method, _, batch = build("cnsn", size=16, images=4, chance=0.5)
    active = []
    for pair in method.classifier.inserted:
        pair[0].register_forward_pre_hook(lambda module, _: active.append(module.active))
    for _ in range(60):
        method.loss(batch)
    steps = torch.tensor(active).view(60, 4)
    assert steps.sum(1).max() == 1 and 20 < steps.sum() < 40 and steps.any(0).all()
