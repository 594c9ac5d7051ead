import itertools

import pytest

from capmill.plan.experiments.resolver import Resolver, get_builtin_resolver
from capmill.runtime.errors import CapmillError
from capmill.settings.config import load_config
from capmill.settings.registry import load_model_class

MINE = "datasets:\n  mine:\n    videos: clips\n    captions: légendes.csv\n"


def create_resolver(directory, text=""):
    (directory / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Resolver(load_config({}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: {}", "Did you mean 'datasets'"),
        (
            MINE + "    alow_missing: true",
            "datasets.mine: Unknown key 'alow_missing'. Did you mean 'allow_missing'",
        ),
        (MINE + "    Features: light", "Did you mean 'features'"),
        (MINE + "    recipes: {rsfd: {network: {widht: 3}}}", "Did you mean 'width'"),
        ("experiments: {a: {training: {learning_rat: 1}}}", "Did you mean 'learning_rate'"),
        ("experiments: {a: {model: vmsg, network: {supressor: no}}}", "Did you mean 'suppressor'"),
        ("experiments: {a: {extend: rsdf}}", "Did you mean 'rsfd'"),
        ("experiments: {a: {extend: b}, b: {extend: a}}", "extends itself"),
        ("experiments: {my_run: {}}", "only letters"),
        ("experiments: {a: {search: {beam: 0}}}", "search.beam"),
        ("experiments: {a: {sweep: {key: network.windw, values: [3]}}}", "Did you mean 'window'"),
        ("report: [vmgs]", "Did you mean 'vmsg'"),
        ("weights: {c3dd: x}", "Did you mean 'c3d'"),
        (MINE + MINE, "appears again on line 5"),
        ("datasets:\n\tmine: {}", "not tabs"),
        (MINE.encode("cp1252"), "UTF-8"),
        (
            "experiments: {a: {training: {epochs: ten}}}",
            "a.training.epochs: It should be a valid integer or 'auto', not 'ten'",
        ),
        ("experiments: {a: {sweep: beam}}", "a.sweep: It should be a section"),
        ("experiments: {a: {training: {epochs: 0}}}", "for a pretrained model"),
        (
            "experiments: {a: {predictions: p.json, search: {beam: 2}}}",
            "`search` would change nothing",
        ),
        ("a: &a [*a]", "refers to itself"),
        (
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(9)),
            "limit of 100,000 values",
        ),
        ("a: " + "[" * 5000, "limit of 30 levels"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else None,
)
def test_mistakes_name_their_cure(here, text, message):
    with pytest.raises(CapmillError, match=message):
        create_resolver(here, text)


@pytest.mark.parametrize(
    "text",
    [
        MINE.encode("utf-8-sig"),
        MINE.encode("utf-16"),
        MINE.replace("\n", "\r\n"),
        f"---\n\n{MINE}\nexperiments:\nmachine:\nweights:\n",
        MINE + "    columns:\n",
    ],
)
def test_configs_as_people_save_them(here, text):
    assert create_resolver(here, text).catalogue.get_dataset("mine").captions == ("légendes.csv",)


def test_defaults_yield_to_the_recipe_and_that_to_the_experiment(here):
    names = create_resolver(
        here,
        "experiments: {a: {extend: arb, training: {learning_rate: 1e-3}, text: {min_count: 2}}}",
    )
    a = names.resolve_experiment("msvd", "a")
    assert (a.training.learning_rate, a.text.min_count, a.network.fad) == (0.001, 2, False)
    assert (a.text.max_words, a.network.dss_weight, a.training.weight_decay) == (18, 0.4, 5e-4)


def test_the_papers_recipes(here):
    names = create_resolver(here, "datasets: {msrvtt: {videos: elsewhere}}")
    rsfd, vmsg = (
        names.resolve_experiment("msrvtt", "rsfd"),
        names.resolve_experiment("msrvtt", "vmsg"),
    )
    assert [s.backbone for s in rsfd.streams.values()] == ["resnet101", "slow_r50"]
    assert [s.backbone for s in vmsg.streams.values()] == [
        "resnet152",
        "slow_r50",
        "slow_r50",
        "audio",
    ]
    assert (
        rsfd.training.epochs,
        rsfd.training.batch_size,
        vmsg.training.batch_size,
        rsfd.points,
    ) == (50, 64, 100, 30)
    assert (
        rsfd.network.category_labels
        and not names.resolve_experiment("msvd", "rsfd").network.category_labels
    )
    assert names.resolve_experiment("msvd", "rsfd-lambda-x0.5").network.dss_weight == 0.2
    assert names.resolve_experiment("msrvtt", "lstm-c3d").streams["category"].backbone == "slow_r50"


@pytest.mark.parametrize("dataset", ["msrvtt", "msvd"])
def test_only_the_centres_of_sweeps_equal_another_experiment(here, dataset):
    names = create_resolver(here)
    resolved = {name: names.resolve_experiment(dataset, name) for name in names.catalogue.entries}
    equal = {
        name
        for pair in itertools.combinations(resolved, 2)
        if resolved[pair[0]] == resolved[pair[1]]
        for name in pair
    }
    assert equal == {"rsfd", "rsfd-window-5", "rsfd-lambda-x1", "rsfd-gamma-x1", "rsfd-delta-x1"}


def test_the_demos_recipe_belongs_to_its_clips(here):
    assert (
        create_resolver(here, "datasets: {demo: {split_seed: 1}}")
        .resolve_model("demo", "rsfd")
        .network.width
        == 128
    )
    user_defined = create_resolver(here, "datasets: {demo: {videos: clips, captions: mine.csv}}")
    assert user_defined.resolve_model("demo", "rsfd").network.width == 512


def test_an_entry_that_states_its_model_or_parent_is_a_new_experiment(here):
    names = create_resolver(
        here, "experiments: {lstm: {model: vmsg}, quick: {extend: arb}, arb: {seeds: [3]}}"
    )
    assert names.resolve_model("msvd", "lstm") == names.resolve_model("msvd", "vmsg")
    assert names.resolve_model("msvd", "quick") == names.resolve_model("msvd", "arb")
    assert not names.resolve_model("msvd", "arb").network.fad and names.resolve_model(
        "msvd", "arb"
    ).seeds == (3,)
    # What ships still builds on what ships.
    assert names.resolve_model("msvd", "lstm-aligner") == get_builtin_resolver().resolve_model(
        "msvd", "lstm-aligner"
    )
    assert names.config.is_shipped("arb") and not names.config.is_shipped("lstm")


def test_a_subclass_keeps_the_datasets_recipe(here):
    (here / "my_loss.py").write_text(
        "from capmill.models.rsfd import Rsfd\nclass Tidy(Rsfd): pass\n"
    )
    names = create_resolver(here, "experiments: {mine: {model: 'my_loss:Tidy'}}")
    assert names.resolve_model("msrvtt", "mine").to_dict() == names.resolve_model(
        "msrvtt", "rsfd"
    ).to_dict() | {"model": "my_loss:Tidy"}


def test_sweep_values_that_look_alike_stay_apart(here):
    prompts = ["Describe it.", "describe it", "Describe it!", "Say more", "?", "word " * 30]
    names = create_resolver(
        here,
        f"experiments: {{ask: {{extend: pretrained, sweep: {{key: network.prompt, values: {prompts}}}}}}}",
    )
    variants = names.catalogue.list_rows("ask")
    assert [names.resolve_model("demo", name).network.prompt for name in variants] == [
        p.strip() for p in prompts
    ]
    assert "ask-say-more" in variants and max(map(len, variants)) < 60


def test_a_sweep_may_cross_keys(here):
    sweep = "[{key: search.beam, values: [1, 3]}, {key: network.dss_weight, times: [1, 2]}]"
    names = create_resolver(here, f"experiments: {{grid: {{extend: rsfd, sweep: {sweep}}}}}")
    found = {name: names.resolve_model("msvd", name) for name in names.catalogue.list_rows("grid")}
    assert {name: (e.search.beam, e.network.dss_weight) for name, e in found.items()} == {
        "grid-1-x1": (1, 0.4),
        "grid-1-x2": (1, 0.8),
        "grid-3-x1": (3, 0.4),
        "grid-3-x2": (3, 0.8),
    }


@pytest.mark.parametrize(
    "key", ["pool: a", "trained: demo_a", "training: {start_from: results/demo/a/seed0/model}"]
)
def test_an_experiment_cannot_need_its_own_model(here, key):
    with pytest.raises(CapmillError, match="needs its own model"):
        create_resolver(here, f"experiments: {{a: {{{key}}}}}").resolve_experiment("demo", "a")


def test_settings_that_need_each_other_may_come_from_different_layers(here):
    names = create_resolver(
        here, "experiments: {a: {extend: quick, search: {rerank: 5}}, b: {search: {rerank: 5}}}"
    )
    assert names.resolve_model("demo", "a").search.rerank == 5
    with pytest.raises(CapmillError, match="reorders a consensus"):
        names.resolve_model("demo", "b")


def test_a_sweep_may_multiply_what_only_a_recipe_states(here):
    names = create_resolver(here, "experiments: {a: {sweep: {key: training.epochs, times: [0.5]}}}")
    assert names.resolve_model("msvd", "a-x0.5").training.epochs == 25


def test_streams_that_only_a_consensus_reads_go_with_it(here):
    plain = "{extend: best, search: {samples: 0, neighbours: 0, rerank: 0}}"
    names = create_resolver(
        here, f"experiments: {{a: {plain}, b: {{training: {{start_from: demo_best}}}}}}"
    )
    assert [list(names.resolve_model("demo", name).streams) for name in ("a", "b", "best")] == [
        ["frames"],
        ["frames"],
        ["frames", "image"],
    ]


def test_a_projects_model_may_import_another_of_its_files_late(here):
    (here / "late_helper.py").write_text("ANSWER = 42")
    (here / "late.py").write_text(
        "class Model:\n    def answer():\n        from late_helper import ANSWER\n        return ANSWER"
    )
    assert load_model_class("late:Model").answer() == 42
