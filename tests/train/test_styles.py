import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from modekit.core import InputError
from modekit.core.signature import signatures
from modekit.train.config.settings import ModelSettings
from modekit.train.data.augment import to_float
from modekit.train.models.classifier import build_classifier
from modekit.train.models.folding import folded_for_eval
from modekit.train.styles.adain import AdaINStyle, moments
from modekit.train.styles.autoencoders import ResNetEncoder, VGGEncoder, light_decoder, vgg_decoder
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.fourier import FourierStyle
from modekit.train.styles.mechanism import StyleMechanism

SIZE = (32, 32)
LABELS, DOMAINS = torch.arange(6) % 3, torch.arange(6) // 2


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pictures(size=SIZE):
    return torch.rand(6, 3, *size) * torch.rand(6, 3, 1, 1)


def network(name="test_resnet"):
    classifier = build_classifier(name, SIZE, 3, ModelSettings(pretrained=False))
    for module in classifier.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight.data, module.bias.data, module.running_mean):
                values.normal_(0.5, 0.3)
            module.running_var.uniform_(0.5, 2)
    return classifier


def explorer(size=SIZE, **options):
    return Explorer(FourierStyle(size), SearchOptions(**options), size, 3)


@pytest.mark.parametrize("size", [(16, 16), (15, 21), (9, 12)])
@pytest.mark.parametrize("centre", [None, torch.full((3, 1, 1), 0.45)])
def test_the_first_corner_is_the_image(size, centre):
    images = pictures(size)
    images[0], images[1] = 0, 0.45  # spectra that are zero
    palette = Explorer(FourierStyle(size, centre), SearchOptions(), size, 3).palette(
        images, DOMAINS
    )
    torch.testing.assert_close(palette.mixer()(palette.one_hot(0 * LABELS)), images)
    torch.testing.assert_close(palette.corner(0), images)


def test_gamma_zero_changes_nothing():
    images = pictures()
    torch.testing.assert_close(explorer(gamma=0).palette(images, DOMAINS).corner(2), images)


@pytest.mark.parametrize("size", [(16, 16), (15, 21)])
def test_distances_of_styles_pixels_and_signatures(size):
    pixels = (pictures(size) * 255).byte().permute(0, 2, 3, 1)
    mechanism, images = FourierStyle(size), to_float(pixels)
    style, content = mechanism.split(images)
    cost = (style - style.roll(1, 0)).norm(dim=1)
    restyled = mechanism.render(style.roll(1, 0), content)
    torch.testing.assert_close((restyled - images).flatten(1).norm(dim=1), cost)
    rings = signatures(pixels.numpy())
    assert (np.linalg.norm(rings - np.roll(rings, 1, 0), axis=1) <= cost.numpy()).all()


def test_a_flat_spectrum_keeps_its_length_as_a_signature():
    dot = np.zeros((1, 12, 18, 3), np.uint8)
    dot[0, 3, 4] = 255
    assert np.linalg.norm(signatures(dot)) == pytest.approx(np.sqrt(3), rel=1e-5)


def test_the_linear_shortcut_equals_rendering():
    mechanism = FourierStyle(SIZE)
    style, content = mechanism.split(pictures())
    slots, alpha = style[torch.randint(6, (6, 4))], torch.rand(6, 4).softmax(1)
    expected = StyleMechanism.mixer(mechanism, slots, content)(alpha)
    torch.testing.assert_close(mechanism.mixer(slots, content)(alpha), expected)


def plain_search(classifier, images, slots, gamma, steps, step_size):
    """Eqs. 15, 16 and 22, one image at a time."""
    classifier = copy.deepcopy(classifier).eval()
    spectra, results = torch.fft.fft2(images), []
    for own, label in zip(slots, LABELS, strict=True):

        def render(weights, own=own):
            alpha = weights / weights.sum()
            mixed = sum(a * spectra[slot].abs() for a, slot in zip(alpha, own, strict=True))
            amplitude = gamma * mixed + (1 - gamma) * spectra[own[0]].abs()
            return torch.fft.ifft2(amplitude * torch.exp(1j * spectra[own[0]].angle())).real

        weights = torch.full((len(own),), 1 / len(own), dtype=torch.float64)
        for _ in range(steps):
            F.cross_entropy(classifier(render(weights.requires_grad_())[None])[0], label).backward()
            weights = (weights + step_size * weights.grad.sign()).clamp(0, 1).detach()
        results.append((render(weights), weights / weights.sum()))
    return [torch.stack(column) for column in zip(*results, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(("gamma", "steps"), [(1, 10), (0.6, 4), (1, 0)])
def test_the_exact_search_agrees_with_the_equations(gamma, steps):
    # In single precision, rounding can flip the sign of a gradient near zero.
    classifier, images = network().double(), pictures().double()
    tuned = explorer(search="exact", providers=3, gamma=gamma, search_steps=steps).double()
    palette = tuned.palette(images, DOMAINS)
    found = tuned.search(classifier, palette, LABELS)
    expected, alpha = plain_search(classifier, images, palette.slots, gamma, steps, 0.05)
    torch.testing.assert_close(found.alpha, alpha)
    torch.testing.assert_close(found.images, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("search", ["exact", "fast"])
def test_the_search_raises_the_loss_and_touches_nothing(search):
    classifier, images = network(), pictures()
    F.cross_entropy(classifier(images), LABELS).backward()
    before = copy.deepcopy(classifier.state_dict())
    gradients = [parameter.grad.clone() for parameter in classifier.parameters()]
    tuned = explorer(search=search)
    palette = tuned.palette(images, DOMAINS)
    found = tuned.search(classifier, palette, LABELS)

    assert all(module.training for module in classifier.modules())
    assert list(classifier.state_dict()) == list(before)
    torch.testing.assert_close(classifier.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in classifier.parameters()], gradients, rtol=0, atol=0)

    def loss(images):
        return F.cross_entropy(classifier.eval()(images), LABELS, reduction="none")

    assert loss(found.images).mean() > loss(palette.mixer()(torch.full((6, 5), 0.2))).mean()
    torch.testing.assert_close(palette.mixer()(found.alpha), found.images)
    if search == "fast":
        corners = torch.stack([loss(palette.corner(slot)) for slot in range(1, 5)])
        torch.testing.assert_close(loss(found.images), corners.max(0).values)


def test_the_longest_step_stays_on_the_simplex():
    tuned = explorer(search="exact", step_size=1, providers=1)
    found = tuned.search(network(), tuned.palette(pictures(), DOMAINS), LABELS)
    torch.testing.assert_close(found.alpha.sum(1), torch.ones(6))


def test_where_providers_come_from():
    images = pictures()
    slots = explorer().palette(images, DOMAINS, 2).slots
    assert slots[:, 0].tolist() == [0, 1] and all(len(set(row)) == 5 for row in slots.tolist())
    slots = explorer(providers_from="domains").palette(images, DOMAINS).slots
    assert DOMAINS[slots[:, 1:]].tolist() == [[0, 1, 2]] * 6
    slots = explorer(providers_from="domains", domain_labels=False).palette(images, DOMAINS).slots
    assert DOMAINS[slots[:, 1:]].tolist() != [[0, 1, 2]] * 6
    fixed, lenders = explorer(providers_from="fixed", providers=2), pictures()[:2]
    fixed.prepare(lambda count: lenders)
    style = fixed.mechanism.split(lenders)[0][1]
    torch.testing.assert_close(fixed.palette(images, DOMAINS).slot(2), style.expand(6, -1))
    assert explorer(search="random").palette(images, DOMAINS).slots.shape == (6, 2)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_folding_changes_no_answer(name):
    classifier, images = network(name).eval(), pictures()
    expected = classifier(images)
    with folded_for_eval(classifier):
        assert not any(isinstance(module, nn.BatchNorm2d) for module in classifier.modules())
        torch.testing.assert_close(classifier(images), expected, rtol=1e-3, atol=1e-4)


def test_adain_hands_the_decoder_eq_20():
    size, seen = (18, 22), []
    mechanism = AdaINStyle(ResNetEncoder(False), light_decoder(), size, 0).train()
    mechanism.decoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    images = pictures(size)
    palette = Explorer(mechanism, SearchOptions(gamma=0.7), size, 3).palette(images, DOMAINS)
    assert palette.corner(1).shape == images.shape
    features = mechanism.encoder(images)[-1]
    (mean, deviation), providers = moments(features), palette.slots[:, 1]
    restyled = mean[providers] + deviation[providers] * F.instance_norm(features)
    torch.testing.assert_close(seen[0], 0.7 * restyled + 0.3 * features, rtol=1e-3, atol=1e-4)
    assert not any(module.training for module in mechanism.encoder.modules())


def test_fitting_teaches_the_decoder_alone():
    images = torch.rand(8, 3, 1, 1).expand(8, 3, 16, 16)
    mechanism = AdaINStyle(ResNetEncoder(False), light_decoder(), (16, 16), 60)
    encoder = copy.deepcopy(mechanism.encoder.state_dict())
    before = F.l1_loss(mechanism.render(*mechanism.split(images)), images)
    mechanism.prepare(lambda count: images[torch.randperm(count)])
    assert F.l1_loss(mechanism.render(*mechanism.split(images)), images) < before / 3
    torch.testing.assert_close(mechanism.encoder.state_dict(), encoder, rtol=0, atol=0)
    assert not any(parameter.requires_grad for parameter in mechanism.parameters())


def adain_file(path, convolutions):
    state = {}
    for index, (inputs, outputs, side) in convolutions.items():
        state[f"{index}.weight"] = torch.randn(outputs, inputs, side, side) / inputs
        state[f"{index}.bias"] = torch.randn(outputs)
    torch.save(state, path)
    return state


@pytest.mark.slow
def test_files_shaped_like_adains_weights_load(quick, tmp_path):
    widths = [3, 64, 64, 128, 128, 256, 256, 256, 256, 512, 512]
    places = [2, 5, 9, 12, 16, 19, 22, 25, 29, 32]
    shapes = {place: (*widths[i : i + 2], 3) for i, place in enumerate(places)}
    encoder = adain_file("vgg.pth", {0: (3, 3, 1)} | shapes)
    widths, places = (
        [512, 256, 256, 256, 256, 128, 128, 64, 64, 3],
        [1, 5, 8, 11, 14, 18, 21, 25, 28],
    )
    decoder = adain_file("decoder.pth", {p: (*widths[i : i + 2], 3) for i, p in enumerate(places)})
    loaded = VGGEncoder("vgg.pth").layers
    assert len(loaded) == 31 and loaded[29].weight.equal(encoder["29.weight"])
    torch.testing.assert_close(dict(vgg_decoder("decoder.pth").state_dict()), decoder)

    files = {"encoder": "vgg.pth", "decoder": "decoder.pth"}
    assert quick(method="mode-a", steps=1, batch_size=2, size=20, settings=files).explored_loss > 0
    with pytest.raises(InputError, match="decoder=vgg.pth is not AdaIN's decoder"):
        quick(method="mode-a", out="refused", settings=files | {"decoder": "vgg.pth"})
    assert not (tmp_path / "refused").exists()
