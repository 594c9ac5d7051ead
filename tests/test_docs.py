import io
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from projects import CONFIG

from capmill.cli.main import build_parser, main
from capmill.plan.experiments.resolver import Resolver
from capmill.plan.shipped import project_files
from capmill.settings.base import Settings
from capmill.settings.config import load_config
from capmill.settings.registry import MODELS, load_settings_class

ROOT = project_files()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_configs_are_valid(page, here):
    text = page.read_text()
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    for block in (
        re.findall(r"```yaml\n(.*?)```", text, re.S) if page.name != "extending.md" else ()
    ):
        assert Resolver(load_config(yaml.safe_load(block))).catalogue.entries


def list_settings_classes(parent=Settings):
    for child in parent.__subclasses__():
        if child.__module__.startswith("capmill."):
            yield from (child, *list_settings_classes(child))


# By settings class: the page, the heading, and a word in the header of the table that defines the
# keys which the class adds to its parent's.
SETTINGS_TABLES = {
    "Config": ("configuration", "Configuration", "Section"),
    "ExperimentOptions": ("configuration", "Experiments", "Key"),
    "ExperimentEntry": ("configuration", "Experiments", "Key"),
    "Dataset": ("configuration", "A dataset's own choices", "Key"),
    "SweptKey": ("configuration", "Sweeps", "Key"),
    "TextSettings": ("configuration", "`text`", "Key"),
    "TrainingSettings": ("configuration", "`training`", "Key"),
    "RsfdSettings": ("configuration", "`network`", "RSFD"),
    "VmsgSettings": ("configuration", "`network`", "VMSG"),
    "SearchSettings": ("configuration", "`search`", "Key"),
    "Machine": ("configuration", "`machine`", "Key"),
    "Annotations": ("configuration", "A dataset's files", "Key"),
    "Columns": ("datasets", "Your own table", ""),
    "FeatureSet": ("features", "Feature sets", "set"),
    "Stream": ("features", "Feature sets", "stream"),
    "ServerOptions": ("servers", "Settings", "Option"),
    "ServerSettings": ("servers", "Settings", "network"),
    "ModelOptions": ("collections", "Collections", ""),
    "CollectionSettings": ("collections", "Collections", ""),
    "EncodingSettings": ("export", "Settings", ""),
    "ExportSettings": ("export", "Settings", ""),
    "PromptSettings": ("pretrained", "Fine-tuning", ""),
    "LoraSettings": ("pretrained", "Fine-tuning", ""),
    "TransformersSettings": ("transformers", "Settings", ""),
}
# The resolved forms of an experiment and of a predictions file, which no config states.
RESOLVED_CLASSES = {
    "Architecture",
    "Experiment",
    "ReusedModel",
    "Predictions",
    "PredictionAnnotations",
}


def find_defined_keys(text, heading, header_word):
    """The code spans in the first column of the matching tables directly under `heading`."""
    text = re.sub(r"```.*?```", "", text, flags=re.S)
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text, re.M | re.S)
    keys = set()
    for table in re.findall(r"(?:^\|.*\n)+", section[1] if section else "", re.M):
        header, _, *cells = (row.split("|")[1] for row in table.splitlines())
        if header_word in header:
            keys.update(re.findall(r"`(?:network\.)?(\w+)`", " ".join(cells)))
    return keys


def find_undocumented_keys(pages):
    """`pages` holds each page's text by its name. Returns names such as `Machine.threads`."""
    for model in MODELS:
        load_settings_class(model)
    missing = set()
    for settings in list_settings_classes():
        name, defined = settings.__name__, set(settings.__base__.model_fields)
        if name in SETTINGS_TABLES:
            page, heading, header_word = SETTINGS_TABLES[name]
            defined |= find_defined_keys(pages[page], heading, header_word)
        if name not in RESOLVED_CLASSES:
            missing |= {f"{name}.{key}" for key in settings.model_fields.keys() - defined}
    return missing


@pytest.fixture
def pages():
    return {page.stem: page.read_text() for page in PAGES}


def test_every_setting_is_defined_in_its_own_table(pages):
    assert find_undocumented_keys(pages) == set()
    assert {settings.__name__ for settings in list_settings_classes()} >= SETTINGS_TABLES.keys()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("| `threads` |", "| Threads | `threads`", {"Machine.threads"}),  # not in the first column
        ("| `segments` | 8", "| `other` | 8", {"RsfdSettings.segments"}),  # VMSG's table has one
        ("| `gamma` |", "\n### Other\n\n| Key |\n|---|\n| `gamma` |", {"TextSettings.gamma"}),
    ],
)
def test_a_setting_outside_its_table_is_undocumented(pages, old, new, expected):
    pages["configuration"] = pages["configuration"].replace(old, new)
    assert find_undocumented_keys(pages) >= expected


def test_every_command_and_flag_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    commands = build_parser()._subparsers._group_actions[0].choices
    flags = {
        flag
        for sub in commands.values()
        for action in sub._actions
        for flag in action.option_strings
    }
    assert not flags - {"-h", "--help"} - set(re.findall(r"--[\w-]+", text))
    assert all(f"capmill {name}" in text for name in commands)


@pytest.fixture
def docs_project(project, monkeypatch):
    """The tiny project, with the datasets and the files that the pages name."""
    directory, tiny = project.directory, CONFIG["datasets"]["tiny"]
    project.set("feature_sets.quick.streams.motion", "xclip")
    for name in ("demo", "mine", "msrvtt", "msvd", "reviewed"):
        project.set(f"datasets.{name}", tiny)
    project.set("collections.archive.videos", "clips")
    for name in ("demo_rsfd", "mine_best"):
        shutil.copy(directory / "results/tiny_rsfd.json", directory / f"results/{name}.json")
    for name in ("clip.mp4", "film.mkv", "more-clips/a.mp4", "new-clips/a.mp4"):
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copy(directory / "clips/000.mp4", directory / name)
    for name in ("predictions.json", "theirs.json"):
        (directory / name).write_text('{"a": "a dog runs", "b": "a cat"}')
    (directory / "ours.csv").write_text("video,caption\na,a dog\nb,a cat sits")
    (directory / "references.json").write_text(
        '{"a": ["a dog runs", "a dog"], "b": ["a cat sits", "a cat"]}'
    )
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"clip.mp4\n")))
    return project


def list_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)
    lines = (line.rpartition("| ")[2] for block in blocks for line in block.splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_commands(page)], ids=lambda page: page.name
)
def test_quick_commands_run_and_long_ones_plan(page, docs_project):
    for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S):
        stated = yaml.safe_load(block)
        for section in stated.keys() & {"experiments", "tables"}:
            for name, entry in stated[section].items():
                docs_project.set(f"{section}.{name}", entry)
    targets = []
    for program, *arguments in list_commands(page):
        if program == "snakemake" or arguments[:1] == ["resume"]:
            targets += [word for word in arguments if word.startswith("results/")]
            assert all(Path(word).is_dir() for word in arguments if "profiles/" in word)
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "capmill":
            has_placeholder = any(
                word.startswith(("path/to/", "hf/ORG", "openai/")) for word in arguments
            )
            # These need a network, a built collection or a large model; their own tests run them.
            if (
                has_placeholder
                or arguments[0] in ("download", "review", "search")
                or "--transcribe" in arguments
            ):
                assert build_parser().parse_args(arguments)
            else:
                assert main(arguments) == 0, arguments
    if targets:
        assert docs_project.would_run(*targets)


def test_the_equations_functions_exist():
    named = re.findall(r"`([\w/]+\.py)`: `(?:\w+\.)?(\w+)`", (ROOT / "docs/papers.md").read_text())
    assert len(named) > 10
    for path, name in named:
        source = ROOT / "src/capmill" / (path if "/" in path else f"models/{path}")
        assert re.search(rf"(def|class) {name}\b", source.read_text()), name


def test_the_environments_pin_every_dependency_alike():
    def get_names(requirements):
        return {re.split("[<>=;]", requirement)[0] for requirement in requirements}

    pins = (ROOT / "envs/pins.txt").read_text().splitlines()[1:]
    assert get_names(pins) == get_names(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    for name, omitted in (("gpu", {"snakemake"}), ("cpu", {"snakemake", "torch", "torchvision"})):
        listed = yaml.safe_load((ROOT / f"envs/{name}.yaml").read_text())["dependencies"][-1]["pip"]
        assert set(listed) <= set(pins) and get_names(pins) - get_names(listed) == omitted
