from pathlib import Path
from typing import get_args

import pytest

from modekit.core import InputError
from modekit.core.console import log
from modekit.core.images import Fit
from modekit.train.config.layers import gather, presets
from modekit.train.config.settings import Selection
from modekit.train.data.batches import batch_size
from modekit.train.fit.recipe import configure
from modekit.train.methods.registry import resolve


def test_later_wins():
    Path("a.toml").write_text(
        'preset = "pacs"\nbatch_size = 8\nsteps = 7\nbeta = 0.5\n[augment]\nflip = false'
    )
    settings = configure(gather(None, "a.toml", {"batch_size": 4}, {"optimizer.weight_decay": "0"}))
    assert (settings.batch_size, settings.steps, settings.epochs) == (4, 7, None)
    assert (settings.optimizer.name, settings.optimizer.weight_decay) == ("sgd", 0)
    assert (settings.options["beta"], settings.options["search"]) == (0.5, "exact")
    assert not settings.augment.flip and settings.augment.crop == 0.8


def test_a_file_from_notepad_reads_like_a_clean_one():
    text = 'size = "64x48"\nsources = ["café"]\n[optimizer]\nlr = 1e-4\n'
    Path("clean.toml").write_bytes(text.encode())
    Path("notepad.toml").write_bytes(text.replace("\n", " \r\n").encode("utf-8-sig"))
    assert configure(gather(None, "notepad.toml")) == configure(gather(None, "clean.toml"))
    assert configure(gather(None, "clean.toml")).size == (64, 48)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("size = 64".encode("utf-16"), "UTF-8"),
        ("method = \u201cerm\u201d".encode(), "line 1.*straight quotes"),
        (b'[model]\nweights = "C:\\nets\\resnet.pth"', "single quotes"),
        (b"[optimiser]\nlr = 1", "Did you mean 'optimizer.lr'"),
    ],
)
def test_a_bad_file_names_the_cause(content, cause):
    Path("a.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        configure(gather(None, "a.toml"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"beta": "1.5"}, "beta='1.5'.*less than or equal to 1"),
        ({"gamma": "nan"}, "gamma"),
        ({"share": 0}, "share"),
        ({"providers": "2.5"}, "providers"),
        ({"search": "slow"}, "'fast', 'exact' or 'random'"),
        ({"size": "big"}, "128x256"),
        ({"size": 100000}, "size"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"method": "erm", "beta": 0.3}, "Unknown setting 'beta'.*augment.flip"),
        ({"method": "mode-a", "encoder": "a.pth"}, "give both"),
        ({"domain_weights": "learned", "domain_labels": False}, "needs domain_labels"),
    ],
)
def test_bad_values_are_refused_by_name(given, cause):
    with pytest.raises(InputError, match=cause):
        resolve(given)


@pytest.mark.parametrize("method", ["erm", "mode-f", "mode-a"])
@pytest.mark.parametrize("preset", presets())
def test_only_the_papers_presets_change_the_search(preset, method, monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda text, *_: warnings.append(text))
    settings = configure(gather(preset, None, {"method": method}))
    papers = preset in ("pacs", "office-home", "digits-dg", "vlcs", "domainnet", "mini-domainnet")
    search = "exact" if papers else "fast"
    assert settings.options.get("search") == (None if method == "erm" else search)
    assert any("VGG" in text for text in warnings) == (papers and method == "mode-a")


def test_a_preset_says_when_the_weights_are_not_its_own(cli, few_shapes):
    options = ["--preset", "pacs", "--target", "nowhere"]
    assert "tuned for" not in cli("train", few_shapes, *options).err
    other = cli("train", few_shapes, *options, "--backbone", "resnet18")
    assert "tuned for resnet18.tv_in1k" in other.err


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "convnet"])
@pytest.mark.parametrize("method", ["erm", "mode-f", "mode-a"])
def test_best_freezes_batch_norm_and_leaves_the_rest(method, backbone, monkeypatch):
    monkeypatch.setattr(log, "warning", lambda text, *_: pytest.fail(text))
    flags = {"method": method, "backbone": backbone}
    assert configure(gather("best", None, flags)) == configure(
        flags | {"model.freeze_batch_norm": True}
    )


def test_domainbed_counts_its_batch_by_domain_unless_one_is_given():
    recipe, changed = (configure(gather("domainbed", None, f)) for f in ({}, {"batch_size": 10}))
    assert [batch_size(settings, 3, 1000) for settings in (recipe, changed)] == [96, 10]
    assert (recipe.steps, recipe.optimizer.lr, recipe.data.validation) == (5000, 5e-5, 0.2)
    assert recipe.model.freeze_batch_norm and recipe.data.balance == "domains"


def test_a_methods_own_defaults_give_way_to_the_users():
    assert resolve({"method": "irm"}).data.balance == "domains"
    assert resolve({"method": "irm", "data.balance": "none"}).data.balance == "none"


@pytest.mark.parametrize(
    ("preset", "given", "method"),
    [
        (None, {}, "mode-x"),
        ("best", {"size": 64}, "mode-x"),
        (None, {"keep": "colour", "beta": 0.2}, "mode-x"),
        (None, {"beta": 0.3, "search": "fast"}, "mode-x"),
        ("pacs", {}, "mode-f"),
        ("domainbed", {}, "erm"),
        ("irm-mnist", {}, "irm"),
        ("digits-dg", {"beta": 0.2}, "mode-f"),
        (None, {"mechanism": "own.py:Colour"}, "mode-f"),
    ],
)
def test_only_a_preset_or_a_mechanism_implies_a_method(preset, given, method):
    assert configure(gather(preset, None, given)).method == method


def test_mode_x_explores_more_from_random_weights():
    def explores(given):
        options = resolve({"method": "mode-x"} | given).options
        return options["beta"], options["chain"], options["consistency"]

    assert explores({}) == explores({"backbone": "convnet", "init": "run"}) == (0.3, 1, 0)
    assert explores({"backbone": "convnet"}) == explores({"model.pretrained": False}) == (0.5, 2, 4)
    assert explores({"backbone": "convnet", "share": 0.5, "beta": 0.1}) == (0.1, 2, 0)


@pytest.mark.parametrize(
    "flag",
    [
        {"method": "mode-x"},
        {"method": "erm"},
        {"method": "mode-f"},
        {"beta": 0.4},
        {"size": [64, 64]},
    ],
)
def test_a_flag_changes_what_it_names_and_nothing_else(flag):
    plain, flagged = (configure({"device": "cpu"} | given) for given in ({}, flag))
    assert (plain.size, plain.optimizer.lr, plain.options["share"]) == ((112, 112), 3e-4, 0.25)
    if flagged.method != plain.method:
        plain = plain.model_copy(update={"options": flagged.options})
    assert flagged.flat() == plain.flat() | flag


@pytest.mark.parametrize("flag", [{"backbone": "resnet50"}, {"model.weights": "own.safetensors"}])
def test_other_pretrained_backbones_share_one_recipe(flag):
    plain = configure({"device": "cpu", "backbone": "resnet18.tv_in1k"})
    assert (plain.size, plain.optimizer.lr, plain.options["share"]) == ((128, 128), 2e-4, 0.5)
    assert configure({"device": "cpu"} | flag).flat() == plain.flat() | flag


def test_consistency_gets_the_share_that_it_needs():
    assert configure({"device": "cpu", "consistency": 1}).options["share"] == 1


def test_the_recipe_for_pacs_is_that_of_its_authors_code():
    settings = configure({"preset": "pacs", "method": "erm"})
    assert (settings.model.dropout, settings.augment.hue) == (0.2, 0.4)


def test_what_began_under_an_earlier_preset_keeps_its_augmentation():
    given = {"preset": "pacs", "method": "erm"}
    before = configure(given | {"model.dropout": 0, "augment.hue": 0})
    begun = {"erm": before.flat()}

    assert configure(given, begun=begun, name="erm") == before
    assert configure(given | {"augment.hue": 0.1}, begun=begun, name="erm").augment.hue == 0.1
    assert configure(given, begun=begun, name="another") == configure(given)


@pytest.mark.parametrize(
    ("flag", "values"),
    [("--select-by", Selection), ("--fit", Fit)],
)
def test_a_flag_takes_every_value_of_its_setting(cli, flag, values):
    for value in get_args(values):
        assert "Invalid value" not in cli("train", "nowhere", flag, value).err
    assert "Invalid value" in cli("train", "nowhere", flag, "other").err


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("stain", "2", "be 'auto', or less than or equal to 1."),
        ("data.balance", "x", "be 'none', 'domains', 'classes' or 'both', or 'auto'."),
        ("augment.flip", "x", "be 'auto', or a valid boolean, unable to interpret input."),
        ("size", "0", "be greater than or equal to 8."),
    ],
)
def test_a_bad_value_is_named_once_with_all_that_is_allowed(key, value, cause):
    with pytest.raises(InputError) as raised:
        configure({key: value})
    assert str(raised.value) == f"Bad setting: {key}='{value}': Input should {cause}"
