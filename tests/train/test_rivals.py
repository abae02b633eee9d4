"""What defines each rival, against values worked out another way."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from modekit.train import Batch
from modekit.train.methods.alignment.coral import misalignment
from modekit.train.methods.augmentation.cirl import factorisation_loss
from modekit.train.methods.augmentation.mixup import partners
from modekit.train.methods.shared.domains import Groups


def sharpened(built):
    """A fresh network answers all images alike, which would hide most mistakes."""
    for module in built[0].modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
    return built


def risks(method, batch):
    losses = F.cross_entropy(method.classifier(batch.images), batch.labels, reduction="none")
    return torch.stack([losses[batch.domains == d].mean() for d in batch.domains.unique()])


def moved(method, action):
    """The top-level parts of the method whose parameters the action changes."""
    before = deepcopy(dict(method.named_parameters()))
    action()
    return {k.split(".")[0] for k, v in method.named_parameters() if not torch.equal(v, before[k])}


def test_groupdro_is_exponentiated_ascent(build):
    method, _, batch = sharpened(build("groupdro", weight_step=0.5))
    each, q = risks(method, batch).detach(), torch.ones(3)
    for _ in range(2):
        q = q * (0.5 * each).exp()
        assert_close(method.loss(batch)["loss"], each @ q / q.sum())
    assert_close(method.learned_domain_weights(), q / q.sum())


def test_vrex_is_the_variance_of_the_risks_from_its_step_on(build):
    method, _, batch = sharpened(build("vrex", penalty_from=5, penalty_weight=30))
    each = risks(method, batch)
    for step, weight in [(4, 1), (5, 30)]:
        loss = method.loss(replace(batch, step=step))["loss"]
        assert_close(loss, each.mean() + weight * each.var(correction=0))


@pytest.mark.parametrize("halves", [True, False])
def test_irm_is_the_gradient_in_a_dummy_scale(halves, build):
    method, _, batch = sharpened(build("irm", images=14, halves=halves))
    logits, scale = method.classifier(batch.images), torch.ones((), requires_grad=True)

    def slope(rows):
        risk = F.cross_entropy(scale * logits[rows], batch.labels[rows])
        return torch.autograd.grad(risk, scale, retain_graph=True)[0]

    domains = [torch.where(batch.domains == d)[0] for d in range(3)]
    each = [slope(r[::2]) * slope(r[1::2]) if halves else slope(r) ** 2 for r in domains]
    assert_close(method.loss(batch)["penalty"], sum(each) / 3)


def test_the_optimiser_starts_anew_when_the_penalty_jumps(build):
    method, update, batch = build("irm", penalty_from=2)
    counts = []
    for step in range(4):
        method.step(replace(batch, step=step), update)
        counts.append(update.tensors()["main/0/step"].item())
    assert counts == [1, 2, 1, 2]


def test_coral_by_hand():
    features = torch.tensor([[0.0, 0], [2, 0], [1, 1], [1, 5]])
    # Means (1, 0) and (1, 3): 9 / 2. Covariances diag(2, 0) and diag(0, 8): (4 + 64) / 4.
    assert misalignment(features, Groups.of(torch.tensor([0, 0, 1, 1]), 2)) == 4.5 + 17


def test_coral_averages_the_pairs_that_have_a_covariance():
    torch.manual_seed(0)
    features, domains = torch.randn(13, 5), torch.tensor([0] * 3 + [1] * 4 + [3] * 5 + [4])
    parts = [features[domains == d].numpy() for d in (0, 1, 3)]
    gaps = [
        np.mean((a.mean(0) - b.mean(0)) ** 2) + np.mean((np.cov(a.T) - np.cov(b.T)) ** 2)
        for a, b in combinations(parts, 2)
    ]
    assert misalignment(features, Groups.of(domains, 5)) == pytest.approx(np.mean(gaps), rel=1e-5)


@pytest.mark.parametrize("name", ["vrex", "coral"])
def test_equal_domains_have_no_penalty(name, build):
    method, _, batch = sharpened(build(name))
    thrice = (part[:4].repeat_interleave(3, 0) for part in (batch.images, batch.labels))
    assert method.loss(batch)["penalty"] > 1e-3
    assert method.loss(Batch(*thrice, batch.domains))["penalty"].abs() < 1e-5


@pytest.mark.parametrize("name", ["groupdro", "irm", "vrex", "coral"])
def test_an_absent_domain_changes_nothing(name, build):
    two, _, batch = sharpened(build(name, domains=2))
    five = build(name, domains=5)[0]
    five.classifier = two.classifier
    assert_close(five.loss(replace(batch, domains=3 * batch.domains + 1)), two.loss(batch))


def test_dann_takes_turns_and_each_side_gains(build):
    settings = {"optimizer.name": "sgd", "lr": 1e-4, "optimizer.momentum": 0}
    method, update, batch = sharpened(build("dann", critic_steps=2, penalty_weight=100, **settings))
    for step, part in enumerate(["critic", "classifier", "critic", "critic", "classifier"]):
        batch = replace(batch, step=step)
        before = method.loss(batch)
        assert moved(method, lambda batch=batch: method.step(batch, update)) == {part}
        assert (method.loss(batch)["critic_loss"] < before["critic_loss"]) == (part == "critic")
        assert_close(before["loss"], before["risk"] - 100 * before["critic_loss"])


def test_danns_gradient_penalty_for_a_linear_critic(build):
    method, _, batch = sharpened(build("dann", gradient_penalty=2))
    method.critic = nn.Linear(256, 3)
    logits = method.critic(method.classifier.features(batch.images))
    slopes = (logits.softmax(1) - F.one_hot(batch.domains)) @ method.critic.weight
    expected = F.cross_entropy(logits, batch.domains) + 2 * slopes.square().sum(1).mean()
    assert_close(method.loss(batch)["critic_loss"], expected)


def test_rsc_mutes_the_steepest_feature_of_the_image_that_leans_on_it(build):
    method = build("rsc", muted_features=0.3, muted_images=0.3)[0]
    method.classifier.head = head = nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[3.0, 1, 0], [0, 1, 2]])
    features = torch.tensor([[0.1, 1, 0], [0, 1, 1], [0.2, 1, 0]])
    # Muting costs the right class 0.3, 2 and 0.6 of its logit, from a tie.
    mask = method.mask(features, torch.tensor([0, 1, 0]))
    assert mask.int().tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize("domains", [[0, 1, 2] * 3, [3, 0, 0, 0, 3, 1], [2] * 4])
def test_mixup_pairs_domains_in_a_ring(domains):
    domains = torch.tensor(domains)
    other = partners(domains, 4)
    pairs = set(zip(domains.tolist(), domains[other].tolist(), strict=True))
    present = set(domains.tolist())
    assert len(pairs) == len(present) and {b for _, b in pairs} == present
    assert all(a != b for a, b in pairs) or len(present) == 1
    assert (other != torch.arange(len(other))).all()


def test_mixup_mixes_labels_as_it_mixes_images(build):
    method, _, batch = sharpened(build("mixup", images=4, domains=2, alpha=2))
    seen = []
    method.classifier.register_forward_hook(lambda _, given, out: seen.extend([given[0], out]))
    batch.images[:, 0, 0, :4] = torch.eye(4)  # four pixels that tell the shares of the four labels
    loss = method.loss(batch)["loss"]
    shares = seen[0][:, 0, 0, :4]
    assert ((shares > 0).sum(1) == 2).all()
    assert_close(loss, F.cross_entropy(seen[1], shares))


def test_crossgrad_moves_each_networks_images_up_the_others_risk(build):
    options = {"label_step": 20, "domain_step": 5, "label_share": 0.25, "domain_share": 0.75}
    method, _, batch = sharpened(build("crossgrad", **options))
    method.domain_network.head.weight.data *= 300  # steep enough to be clipped
    normalised = (2 * batch.images - 1).requires_grad_()

    def label_risk(x):
        return F.cross_entropy(method.classifier((x + 1) / 2), batch.labels)

    def domain_risk(x):
        return F.cross_entropy(method.domain_network((x + 1) / 2), batch.domains)

    by_label, by_domain = (
        torch.autograd.grad(risk(normalised), normalised)[0] for risk in (label_risk, domain_risk)
    )
    assert by_domain.abs().max() > 0.1
    losses = method.loss(batch)
    shifted = label_risk(normalised + 20 * by_domain.clamp(-0.1, 0.1))
    assert_close(losses["risk"], 0.75 * label_risk(normalised) + 0.25 * shifted, rtol=1e-3, atol=0)
    shifted = domain_risk(normalised + 5 * by_label.clamp(-0.1, 0.1))
    expected = 0.25 * domain_risk(normalised) + 0.75 * shifted
    assert_close(losses["domain_risk"], expected, rtol=1e-3, atol=0)


def test_ddaigs_generator_keeps_the_label_and_hides_the_domain(build):
    method, update, batch = sharpened(build("ddaig", width=4, warmup_epochs=1, share=0.25, lr=1e-4))

    def scores():
        images = method.changed(batch.images)
        assert 0.1 < (images - batch.images).abs().max() <= 0.3 * 0.5 + 1e-6
        label = F.cross_entropy(method.classifier(images), batch.labels)
        return label, F.cross_entropy(method.domain_network(images), batch.domains)

    label, domain = scores()
    clean = F.cross_entropy(method.classifier(batch.images), batch.labels)
    assert_close(method.loss(batch)["risk"], clean)
    assert_close(method.loss(replace(batch, epoch=1))["risk"], 0.75 * clean + 0.25 * label)
    assert moved(method, lambda: update(method.generator_loss(batch), "generator")) == {"generator"}
    assert torch.sub(*scores()) < label - domain


def test_an_amplitude_mix_keeps_the_phase(build):
    method, _, batch = build("fact", size=16, images=4, mix=0.5)
    clean = 0.4 + 0.2 * batch.images  # far from where pixels are clipped
    images, labels = method.views(replace(batch, images=clean))
    assert torch.equal(images[:4], clean) and labels.tolist() == [0, 1, 2, 3] * 2
    own, mixed = np.fft.fft2(images.double().view(2, 4, 3, 16, 16))
    np.testing.assert_allclose(mixed / abs(mixed), own / abs(own), atol=1e-2)
    gap, taken = (np.reshape(a - abs(own), (4, -1)) for a in (np.roll(abs(own), 1, 0), abs(mixed)))
    weights = (gap * taken).sum(1) / (gap * gap).sum(1)
    np.testing.assert_allclose(taken, weights[:, None] * gap, atol=1e-4)
    assert 0 < weights.min() < weights.max() < 0.5


def test_fact_crosses_the_views(build):
    method, _, batch = sharpened(build("fact", temperature=2))
    torch.manual_seed(1)
    losses = method.loss(replace(batch, epoch=3))
    torch.manual_seed(1)
    views = method.views(batch)[0].chunk(2)
    student, teacher = ([n(v) for v in views] for n in (method.classifier, method.teacher))
    expected = sum(F.cross_entropy(logits, batch.labels) for logits in student) / 2
    for ours, theirs in zip(student, reversed(teacher), strict=True):
        p, q = (theirs / 2).softmax(1), (ours / 2).softmax(1)
        expected = expected + 2 * math.exp(-0.8) * (p * (p / q).log()).sum(1).mean()
    assert_close(losses["loss"], expected)


@pytest.mark.parametrize(("step", "momentum"), [(0, 1 / 2), (2, 3 / 4), (99, 0.9)])
def test_facts_teacher_follows(step, momentum, build):
    method, update, batch = build("fact", teacher_momentum=0.9, lr=0.1)
    before = method.teacher.head.weight.clone()
    method.step(replace(batch, step=step), update)
    expected = momentum * before + (1 - momentum) * method.classifier.head.weight
    assert_close(method.teacher.head.weight, expected)


def test_cirls_factorisation_by_hand():
    apart = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    together = apart[:, [0, 0]]
    # With the unbiased deviation, a column's correlation with itself is 3/4.
    assert factorisation_loss(apart, apart) == pytest.approx(1 / 16, rel=1e-4)
    assert factorisation_loss(together, together) == pytest.approx(1 / 16 + 0.005 * 9 / 16, 1e-4)
    assert factorisation_loss(apart, -apart) == pytest.approx(49 / 16, rel=1e-4)


def test_cirls_heads_share_the_features_once_the_mask_is_on(build):
    method, update, batch = sharpened(build("cirl", mask_from=2, factorisation=0))
    seen = {}
    for name in ("classifier.backbone", "classifier.head", "inferior_head"):
        method.get_submodule(name).register_forward_hook(
            lambda _, given, out, name=name: seen.update({name: (given[0], out)})
        )
    for epoch, total in [(1, 2), (2, 1)]:
        method.loss(replace(batch, epoch=epoch))
        both = seen["classifier.head"][0] + seen["inferior_head"][0]
        assert_close(both, total * seen["classifier.backbone"][1])

    parts = []

    def watched(loss, *name):
        parts.append((loss, moved(method, lambda: update(loss, *name))))

    method.step(batch, watched)
    assert [part for _, part in parts] == [{"classifier", "inferior_head"}, {"masker"}]
    superior, inferior = (
        F.cross_entropy(seen[head][1], batch.labels.repeat(2))
        for head in ("classifier.head", "inferior_head")
    )
    assert_close(parts[1][0], (superior - inferior) / 2)
