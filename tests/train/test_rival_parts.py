"""What the comparisons with the reference code do not reach."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from modekit.core import InputError
from modekit.train import Batch
from modekit.train.methods.augmentation.l2a_ot import energy_distance, transport_cost
from modekit.train.methods.erm import ERM
from modekit.train.methods.meta.masf import class_alignment, triplet_loss
from modekit.train.methods.registry import resolve
from modekit.train.methods.representation.dson import Branches, DomainNorm
from modekit.train.methods.representation.jigen import distant_permutations
from modekit.train.methods.representation.matchdg import nearest_matches
from modekit.train.methods.shared.by_domain import DomainPart
from modekit.train.methods.shared.domains import Groups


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


def test_a_step_can_draw_any_training_image(quick, monkeypatch):
    def loss(method, batch):
        drawn = batch.draw(batch.rows.flip(0))
        assert torch.equal(drawn.images, batch.images.flip(0))
        assert torch.equal(drawn.labels, batch.labels.flip(0))
        return {"loss": method.classifier(drawn.images).sum()}

    monkeypatch.setattr(ERM, "loss", loss)
    plain = {f"augment.{name}": False for name in ("crop", "flip", "jitter")}
    assert quick(method="erm", settings=plain | {"data.validation": 0.4}).steps == 3


def test_a_run_of_one_epoch_tells_its_progress_by_the_step(quick, monkeypatch):
    seen, loss = [], ERM.loss
    monkeypatch.setattr(ERM, "loss", lambda *given: seen.append(given[1].progress) or loss(*given))
    steps = quick(method="erm", steps=None, epochs=1).steps
    assert steps > 1 and seen == [step / steps for step in range(steps)]


def test_mmd_waits_with_its_penalty_only_from_random_weights(build):
    assert resolve({"method": "mmd"}).options["penalty_from"] == 0
    method, _, batch = build("mmd", size=16)
    early, late = (method.loss(replace(batch, step=step)) for step in (99, 100))
    assert early["loss"] == early["risk"] and early["penalty"] > 0
    assert late["loss"] == late["risk"] + late["penalty"]


def test_matchdg_matches_the_nearest_image_of_the_class_in_each_domain():
    angles = torch.tensor([0, 1, 0.1, 0.9, 0, 2])
    embeddings = torch.stack([angles.cos(), angles.sin()], dim=1)
    labels, domains = torch.tensor([0, 0, 0, 0, 1, 0]), torch.tensor([0, 0, 1, 1, 1, 2])
    matches = nearest_matches(embeddings, labels, domains, 3)
    assert matches.tolist() == [[0, 2, 5], [1, 3, 5], [0, 2, 5], [1, 3, 5], [4, 4, 4], [1, 3, 5]]


def test_matchdg_matches_anew_only_after_its_matcher_has_learned(build):
    method, update, batch = build("matchdg", size=16, images=48)

    def matches_in(epoch):
        method.before_epoch(epoch, iter([batch]))
        method.step(replace(batch, progress=epoch / 3), update)
        assert (method.matches % 4 == batch.labels[:, None]).all()
        assert (method.matches % 3 == torch.arange(3)).all()
        return method.matches.clone()

    random, learned = matches_in(0), matches_in(1)
    torch.nn.init.normal_(method.matcher.backbone[0][0].weight)
    assert not torch.equal(random, learned) and torch.equal(learned, matches_in(2))


def test_mmd_aaes_critic_tells_the_prior_from_codes_that_do_not_follow_it(build):
    method, update, batch = build("mmd-aae", "mlp-8", 8, 96, lr=0.01, prior_weight=3, mmd_weight=1)
    terms = method.loss(batch)
    assert terms["loss"] > terms["risk"] + terms["decoder_error"] + terms["mmd"] + 1
    assert terms["decoder_error"] > 0 and terms["mmd"] > 0

    def critic_alone(loss, name="main"):
        if name == "critic":
            update(loss, name)

    losses = [method.step(batch, critic_alone)["critic_loss"] for _ in range(150)]
    assert losses[-1] < 0.25 < 0.5 < losses[0]  # a critic that cannot tell has 0.5


def test_l2a_ots_distance_is_that_of_optimal_transport():
    points = torch.eye(4)
    assert transport_cost(points, points.flip(0)) < 1e-6
    assert_close(transport_cost(points[:2], points[1:3]), torch.tensor(0.5), atol=0.03, rtol=0)
    first, second = points[[0, 1, 1, 0]], points[[2, 3, 3, 2]]
    assert_close(energy_distance(first, second), torch.tensor(2.0))
    assert abs(energy_distance(first, first)) < 1e-6


def test_l2a_ots_generator_learns_against_fixed_networks(build):
    method, update, batch = build("l2a-ot", size=16, width=4)

    def moved(step):
        before = {name: weight.clone() for name, weight in method.named_parameters()}
        method.step(replace(batch, step=step, progress=step / 10), update)
        changed = (n for n, weight in method.named_parameters() if not weight.equal(before[n]))
        return {name.split(".")[0] for name in changed}

    assert moved(2) == {"classifier", "critic", "judge"}
    assert moved(3) == {"classifier", "generator"}


def test_metareg_learns_to_penalise_a_feature_that_misleads_in_another_domain(build):
    method, _, _ = build("metareg", "mlp-2", 8)
    torch.nn.init.eye_(method.heads[0].weight)
    part = DomainPart(None, torch.tensor([0]), torch.ones(1))
    seen, unseen = (part, torch.tensor([[1.0, 0]])), (part, torch.tensor([[1.0, 1]]))
    method.episode(method.heads[0], seen, unseen).backward()
    assert method.penalty_weights.grad[1, 1] < 0 < method.penalty_weights.grad[0, 0]


def test_metaregs_second_phase_has_the_learned_penalty(build):
    method, update, batch = build("metareg", size=16)
    method.step(batch, update)
    learned = method.penalty_weights.clone()
    penalty = (learned * method.classifier.head.weight.abs()).sum()
    terms = method.step(replace(batch, progress=0.3), update)
    assert learned.abs().max() > 0 and learned.equal(method.penalty_weights)
    assert terms["loss"] == terms["risk"] + penalty


def test_cicf_samples_each_cluster_in_proportion_and_steps_before_its_loss(build):
    method, _, batch = build("cicf", size=16, images=48, clusters=2, samples=12, inner_lr=1)
    bright = batch.rows < 16
    batch = replace(batch, images=0.1 * batch.images + 0.9 * bright[:, None, None, None])
    method.before_epoch(0, iter([batch]))
    for _ in range(10):
        rows = method.stratified_rows()
        assert (2 * (rows % 4) + bright[rows]).bincount().tolist() == [2, 1] * 4
    plain = F.cross_entropy(method.classifier(batch.images), batch.labels)
    assert abs(method.loss(batch)["loss"] - plain) > 1e-4


@pytest.mark.parametrize(
    ("share", "usual"),
    [(1e-7, lambda x: F.batch_norm(x, None, None, training=True)), (1 - 1e-7, F.instance_norm)],
)
def test_dsons_norm_runs_from_each_domains_batch_norm_to_instance_norm(share, usual):
    domains, maps = torch.arange(6) % 2, torch.rand(6, 4, 5, 5) + torch.rand(6, 4, 1, 1)
    normalised = DomainNorm(Branches(2, Groups(F.one_hot(domains).float())), 4, share, False)(maps)
    for own in (domains == 0, domains == 1):
        assert_close(normalised[own], usual(maps[own]), atol=1e-4, rtol=0)


def test_dson_starts_as_its_backbone_and_predicts_the_mean_of_its_branches(build):
    frozen = {"model.freeze_batch_norm": True, "instance_share": 1e-9}
    method, _, batch = build("dson", "test_resnet", **frozen)
    classifier, plain = method.classifier, build("erm", "test_resnet")[0].classifier.eval()
    assert_close(classifier(batch.images), plain(batch.images), atol=1e-3, rtol=0)

    torch.nn.init.normal_(classifier.inserted[0].shifts)
    branches, each = classifier.inserted[0].branches, []
    for domain in torch.eye(3):
        branches.groups = Groups(domain.expand(12, 3))
        each.append(classifier(batch.images))
    branches.groups = None
    assert not torch.allclose(*each[:2], atol=1e-3)
    assert_close(classifier(batch.images), torch.stack(each).mean(0))
