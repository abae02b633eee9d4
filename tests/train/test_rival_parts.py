"""What the comparisons with the reference code do not reach."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from modekit.core import InputError
from modekit.train import Batch
from modekit.train.methods.meta.masf import class_alignment, triplet_loss
from modekit.train.methods.representation.jigen import distant_permutations
from modekit.train.methods.shared.by_domain import DomainPart


def test_mtl_is_a_head_on_the_features_and_their_domains_mean(build):
    method, _, batch = build("mtl", batch_weight=1)
    torch.nn.init.normal_(method.embedding_head.weight, std=30)
    classifier, features = method.classifier, method.classifier.features(batch.images)
    means = torch.stack([features[batch.domains == domain].mean(0) for domain in range(3)])
    wide = torch.cat([classifier.head.weight, method.embedding_head.weight], dim=1)
    bias = classifier.head.bias - method.embedding_head(means.mean(0))

    def logits(contexts):
        return F.linear(torch.cat([features, contexts], dim=1), wide, bias)

    loss = method.loss(batch)["loss"]
    assert_close(loss, F.cross_entropy(logits(means[batch.domains]), batch.labels))
    assert abs(loss - F.cross_entropy(classifier(batch.images), batch.labels)) > 0.01
    assert_close(classifier(batch.images), logits(means.mean(0).expand(12, -1)), atol=1e-4, rtol=0)


def test_arm_predicts_with_a_stored_context_whatever_the_batch(build):
    method, _, batch = build("arm", size=16)
    classifier = method.classifier
    before = classifier(batch.images)
    method.loss(batch)
    after = classifier.eval()(batch.images)
    assert (after - before).abs().max() > 1e-6
    assert_close(classifier(batch.images[:1]), after[:1], atol=1e-6, rtol=0)


def test_mmld_finds_the_styles_and_keeps_their_numbers(build):
    method, _, batch = build("mmld", size=16, clusters=2)
    bright = torch.arange(12) % 4 == 0
    batch = replace(batch, images=0.1 * batch.images + 0.9 * bright[:, None, None, None])
    for numbers in (bright.long(), 1 - bright.long()):
        method.latent_domains.copy_(numbers)
        method.latent_domains[:2] = 1 - numbers[:2]
        method.before_epoch(0, iter([batch]))
        assert torch.equal(method.latent_domains, numbers)
        assert_close(method.cluster_weights, 1 / numbers.bincount())


def test_a_puzzle_holds_the_tiles_in_the_order_that_its_label_names(build):
    method, _, batch = build("jigen", size=17, ordered=0, grey_tiles=0)
    puzzles, solutions = method.puzzles(batch.images)

    def tile(image, number):
        top, left = (5 * place for place in divmod(int(number), 3))
        return image[:, top : top + 5, left : left + 5]

    assert len(solutions.unique()) > 5
    for image, puzzle, order in zip(
        batch.images, puzzles, method.permutations[solutions], strict=True
    ):
        assert all(torch.equal(tile(puzzle, n), tile(image, k)) for n, k in enumerate(order))
        assert torch.equal(puzzle[:, 15:], image[:, 15:])


def test_the_permutations_lie_far_apart():
    orders = distant_permutations(30)
    assert orders[0].tolist() == [*range(9)] and (orders.sort().values == orders[0]).all()
    differences = (orders[:, None] != orders).sum(2) + 9 * torch.eye(31)
    assert differences.min() >= 6


def test_a_domains_part_weighs_its_own_images_alone(build):
    method, _, _ = build("mldg")
    domains = torch.tensor([2, 0, 0, 2, 0, 1, 0])
    parts = method.parts(Batch(torch.zeros(7, 3, 8, 8), torch.arange(7), domains))
    assert [part.labels.tolist() for part in parts] == [[1, 2], [5, 0], [0, 3]]
    assert [part.weights.tolist() for part in parts] == [[0.5, 0.5], [1, 0], [0.5, 0.5]]


@pytest.mark.parametrize("settings", [{"batch_size": 5}, {"data.balance": "none"}])
def test_a_batch_that_may_lack_a_domain_is_refused(settings, build):
    with pytest.raises(InputError, match="every source in each batch.*6 or more"):
        build("and-mask", **settings)


def test_dmg_predicts_the_mean_of_its_domains_logits(build):
    method, update, batch = build("dmg", size=16)
    method.step(batch, update)
    classifier = method.classifier
    features = classifier.features(batch.images)
    each = [classifier.head(features * mask) for mask in method.mask_logits.sigmoid()]
    assert_close(classifier.eval()(batch.images), torch.stack(each).mean(0))
    assert not torch.allclose(classifier(batch.images), classifier.head(features))


def test_mamls_gradient_passes_through_its_trial_step(build):
    method, _, batch = build("maml", backbone="mlp-8", size=8, inner_lr=0.5)
    method, batch = method.double(), replace(batch, images=batch.images.double())
    parts = method.parts(batch)
    method.parts = lambda _: [replace(part, weights=part.weights.double()) for part in parts]
    bias, direction = method.classifier.head.bias, torch.tensor([1, -1, 0.5, 0]).double()
    losses = method.loss(batch)
    slope = torch.autograd.grad(losses["loss"], bias)[0] @ direction
    bias.data += 1e-6 * direction
    assert_close((method.loss(batch)["loss"] - losses["loss"]) / 1e-6, slope, atol=1e-5, rtol=0)
    query = method.parts(batch)[method.shuffled_domains(0)[-1]]
    assert abs(query.risk(method.classifier(query.images)) - losses["loss"]) > 1e-3


def test_masfs_two_losses(build):
    parts = [DomainPart(None, torch.tensor(own), torch.ones(2)) for own in ([0, 0], [0, 1])]
    logits = [2 * torch.tensor([[0.5, 0.5]] * 2).log(), 2 * torch.tensor([[0.8, 0.2]] * 2).log()]
    assert_close(class_alignment(parts, logits), 0.3 * torch.tensor(4).log() / 2 / 2)
    # Only the pair from 0 to 2 has a negative beyond it. From 2, the farthest one serves.
    points, labels = torch.tensor([[0.0], [2], [3]]), torch.tensor([0, 0, 1])
    assert triplet_loss(points, labels, 6) == ((6 + 4 - 9) + (6 + 4 - 1)) / 2
    method, _, batch = build("masf", size=16, global_weight=2, local_weight=3)
    terms = method.loss(batch)
    assert_close(terms["loss"], terms["risk"] + 2 * terms["alignment"] + 3 * terms["triplet_loss"])
