from collections import Counter
from pathlib import Path

import pytest

from modekit.core import InputError
from modekit.train.data.dataset import Dataset
from modekit.train.methods.registry import METHODS, resolve
from modekit.train.sweep import sweep
from modekit.train.sweep.folder import SweepFolder
from modekit.train.sweep.tasks import plan_tasks, shard_of
from modekit.train.sweep.variants import read_variants

FILE = """
backbone = "convnet"
beta = 0.5

[sweep]
seeds = 2
targets = ["fog"]

[variants.erm]

[variants.erm-swad]
method = "erm"
swad = true

[variants.random]
method = "mode-f"
search = "random"
lr = 0.1
"""


@pytest.fixture
def tasks(few_shapes):
    def plan(preset=None, config=None, flags=None, **asked):
        given = asked, preset, config, flags or {}
        protocol, variants, defaults = read_variants(*given, {}, None, False)
        dataset, folder = Dataset(few_shapes, variants[0].settings.data), SweepFolder(Path("out"))
        planned = plan_tasks(dataset, protocol, variants, folder, defaults)[1]
        return sorted(planned, key=lambda task: (task.job.seed, task.job.draw))

    return plan


def test_a_file_names_variants(tasks):
    Path("sweep.toml").write_text(FILE)
    planned = tasks(config="sweep.toml", flags={"optimizer.lr": 0.02})
    assert [task.job.seed for task in planned] == [0, 0, 0, 1, 1, 1]
    plain, averaged, random = (resolve(task.given()) for task in planned[:3])
    assert (plain.swad.enabled, averaged.swad.enabled, averaged.optimizer.lr) == (False, True, 0.02)
    assert (random.options["search"], random.options["beta"], random.optimizer.lr) == (
        "random",
        0.5,
        0.1,
    )
    assert plain.target == "fog" and "fog" not in plain.sources and len(plain.sources) == 3
    assert len(tasks(config="sweep.toml", methods="random,mode-a", seeds=1)) == 2


def test_a_file_may_have_options_of_the_variants_that_are_left_out(tasks):
    Path("sweep.toml").write_text(FILE)
    assert len(tasks(config="sweep.toml", methods="erm", seeds=1)) == 1
    with pytest.raises(InputError, match="gamma: no setting"):
        tasks(config="sweep.toml", methods="erm", flags={"gamma": 0.5})
    Path("sweep.toml").write_text("strength = 0.1\n[variants.erm]\n[variants.auto]")
    assert len(tasks(config="sweep.toml", methods="erm", seeds=1, targets="fog")) == 1


def test_the_target_is_in_no_run_that_leaves_a_source_out(tasks):
    planned = tasks(methods="erm", seeds=1, leave_one_out=True)
    assert len(planned) == 4 * (1 + 3)
    for task in planned:
        scored, sources = resolve(task.given()).target, resolve(task.given()).sources
        assert scored == (task.job.held_out or task.job.target)
        assert not {task.job.target, scored} & set(sources)
        assert len(sources) == 3 - bool(task.job.held_out)


@pytest.mark.parametrize("shared", [False, True])
def test_draws(shared, tasks):
    planned = tasks("domainbed", methods="erm,ccfp", seeds=2, draws=20, shared_draws=shared)
    assert all(bool(task.drawn) == bool(task.job.draw) for task in planned)
    drawn = [resolve(task.given()) for task in planned if task.job.draw]
    rates = Counter(settings.optimizer.lr for settings in drawn)
    assert set(rates.values()) == {2 * (4 if shared else 1)}  # both methods get each draw
    assert 1e-5 <= min(rates) < 2e-5 and 1.5e-4 < max(rates) <= 10**-3.5
    assert {settings.batch_per_domain for settings in drawn} <= set(range(8, 46))
    assert all(0.1 <= s.options["lambda_dis"] <= 10 for s in drawn if s.method == "ccfp")


def test_what_the_user_sets_is_not_drawn(tasks):
    flags = {"optimizer.lr": 0.5, "batch_size": 6}
    for task in tasks("domainbed-mnist", flags=flags, methods="irm", seeds=1, draws=2)[4:]:
        assert task.drawn.keys() == {"penalty_weight", "penalty_from"}
        assert resolve(task.given()).batch_per_domain is None


def test_every_methods_space_gives_valid_settings(tasks):
    for task in tasks(methods=list(METHODS), targets="fog", seeds=1, draws=8):
        assert resolve(task.given()).flat().items() >= task.drawn.items()


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_the_sweep_once_and_share_the_slow_runs(first, tasks):
    planned = tasks(methods="erm,mode-f,ccfp")
    shards = [shard_of(planned, f"{first + index}/3") for index in range(3)]
    assert Counter(task.job for shard in shards for task in shard) == Counter(
        t.job for t in planned
    )
    assert all(sum(task.job.variant == "ccfp" for task in shard) == 4 for shard in shards)


def test_a_dry_run_counts_and_writes_nothing(cli, few_shapes):
    options = "--methods erm,mode-f --backbone convnet --size 16 --out out --dry-run --json"
    result = cli("sweep", few_shapes, *options.split()).json
    assert (result["runs"], result["finished"]) == (2 * 4 * 3, 0) and result[
        "estimated_seconds"
    ] > 0
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": None}, "Name some --methods"),
        ({"methods": "emr"}, "Unknown method 'emr'"),
        ({"targets": "mist"}, "Unknown domain 'mist'"),
        ({"seeds": 0}, "seeds=0"),
        ({"seeds": 1000, "draws": 1000}, "up to 200,000 runs"),
        ({"settings": {"beta": 0.5}}, "beta: no setting, nor an option"),
        ({"settings": {"target": "fog"}}, "takes --targets"),
        ({"settings": {"sources": "fog"}}, "needs two domains"),
        ({"methods": "irm", "settings": {"sources": "fog,paint"}}, "irm compares source domains"),
        ({"methods": "dsu", "settings": {"backbone": "mlp-8"}}, "dsu: .*feature maps"),
        ({"shard": "3/2"}, "give I/N"),
        ({"workers": 0}, "--workers"),
        ({"gpus": 1}, "--gpus is for --ray"),
    ],
)
def test_mistakes_are_refused_before_any_run(arguments, message, few_shapes):
    with pytest.raises(InputError, match=message):
        sweep(few_shapes, out="out", **{"methods": "erm"} | arguments)
    assert not Path("out").exists()
