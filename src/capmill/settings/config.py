"""config.yaml, merged over builtin.yaml."""

import re
from collections.abc import Callable, Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import Field, PrivateAttr, model_validator

from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.runtime.project_code import is_project_code
from capmill.settings.base import Settings, StringList, merge_layers
from capmill.settings.collection import (
    ORIGINAL,
    REVIEWED_PREDICTIONS,
    CollectionSettings,
    get_reviewed_path,
)
from capmill.settings.dataset import Dataset
from capmill.settings.experiment import ExperimentEntry, ExperimentOptions
from capmill.settings.features import FeatureSet
from capmill.settings.machine import Machine
from capmill.settings.registry import get_backbone_entry, load_settings_class
from capmill.storage.files import Json

NAME = r"[^\W_](?:[^\W_]|[.+-])*"
CONFIG = Path("config.yaml")
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 100_000, 30
_DEFINING_KEYS = {"model", "extend", "predictions", "trained"}


class Config(Settings):
    datasets: dict[str, Dataset] = {}
    collections: dict[str, CollectionSettings] = {}
    feature_sets: dict[str, FeatureSet] = {}
    weights: dict[str, str] = {}  # backbone to file
    experiments: dict[str, Json] = {}  # as stated, because `extend` merges only the stated keys
    tables: dict[str, StringList] = {}
    report: StringList = Field(min_length=1)
    machine: Machine = Machine()
    _shipped: frozenset[str] = PrivateAttr(frozenset())

    def is_shipped(self, experiment: str) -> bool:
        """Whether this name refers to a built-in experiment, with or without overrides."""
        return experiment in self._shipped

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        for name in (*self.datasets, *self.collections, *self.experiments, *self.tables):
            if not re.fullmatch(NAME, name):
                raise ValueError(
                    f"The name '{name}' may hold only letters, digits, '-', '+' and '.'."
                )
        if conflicts := self.experiments.keys() & self.tables.keys():
            raise ValueError(f"'{conflicts.pop()}' names both an experiment and a table.")
        if conflicts := self.datasets.keys() & self.collections.keys():
            raise ValueError(f"'{conflicts.pop()}' names both a dataset and a collection.")
        if "captions" in (*self.experiments, *self.tables):
            raise ValueError(
                "'captions' cannot name an experiment or a table, because results/NAME_captions.csv "
                "is a collection's. Choose another name."
            )
        for name, entry in self.experiments.items():
            ExperimentEntry.parse(entry, f"experiments.{name}")
        for name, dataset in self.datasets.items():
            for model, recipe in dataset.recipes.items():
                where = f"datasets.{name}.recipes.{model}"
                network = ExperimentOptions.parse(recipe, where).network
                if not is_project_code(model):
                    load_settings_class(model).parse(network, f"{where}.network")
        for backbone in self.weights:
            get_backbone_entry(backbone)
        return self


def _check_size_limits(root: Any, parts: Callable[[Any], Iterable[Any]], name: str) -> None:
    """A few aliases can stand for billions of values, or for themselves."""
    pending, count = [(root, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise CapmillError(
                f"{name} is past the limit of {MAX_VALUES:,} values and {MAX_DEPTH} levels, with "
                "its aliases written out. Check that no alias refers to itself."
            )
        pending += [(part, depth + 1) for part in parts(value)]


def _list_node_children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _list_value_children(value: Any) -> Iterable[Any]:
    return (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    )


class _Loader(yaml.SafeLoader):
    """Refuses a key that is stated twice, where YAML would silently keep the last."""

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size_limits(node, _list_node_children, self.name)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f"'{key.value}' appears again on line {line}; join the two.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Json:
    if path.stat().st_size > MAX_BYTES:
        raise CapmillError(f"{path} is past the limit of {MAX_BYTES:,} bytes for a config.")
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _Loader) or {}
    except yaml.reader.ReaderError as error:
        raise CapmillError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a date that does not exist
        hint = "Indent with spaces, not tabs, and write Windows paths with '/'."
        raise CapmillError(f"{path} is not valid YAML: {error}\n{hint}") from None
    except RecursionError:
        raise CapmillError(f"{path} is past the limit of {MAX_DEPTH} levels.") from None
    if not isinstance(values, dict):
        raise CapmillError(f"{path} must hold keys such as `datasets:`.")
    return values


def _get_section_entries(stated: Json, section: str) -> dict[str, Json]:
    """Skips values that are not mappings, which validation reports."""
    entries = stated.get(section)
    pairs = entries.items() if isinstance(entries, dict) else ()
    return {name: entry for name, entry in pairs if isinstance(entry, dict)}


def _remove_redefined_defaults(builtin: Json, stated: Json) -> None:
    """Removes from `builtin` each entry that `stated` redefines."""
    demo, shipped = _get_section_entries(stated, "datasets").get("demo", {}), builtin["experiments"]
    demo_defaults = builtin["datasets"]["demo"]
    if any(
        demo.get(key, demo_defaults[key]) != demo_defaults[key] for key in ("videos", "captions")
    ):
        del demo_defaults["recipes"]  # they suit the drawn clips alone
    for name, entry in _get_section_entries(stated, "experiments").items():
        if name in shipped and entry.keys() & _DEFINING_KEYS:
            original = shipped.pop(name)
            # Shipped experiments that build on the original go on doing so, under another name.
            for other in list(shipped.values()):
                if other.get("extend") == name:
                    other["extend"], shipped[f"shipped-{name}"] = f"shipped-{name}", original


def _expand_collection_datasets(stated: Json) -> None:
    """Fills in the files of each dataset that names a collection, and the experiment `original`."""
    collections = _get_section_entries(stated, "collections")
    for name, entry in _get_section_entries(stated, "datasets").items():
        if "collection" not in entry:
            if "labels" in entry:
                raise CapmillError(
                    f"The dataset '{name}' states `labels`, so it needs `collection`."
                )
            continue
        if (collection := str(entry["collection"])) not in collections:
            raise make_unknown_name_error("collection", collection, collections)
        if conflicts := entry.keys() & {"videos", "captions", "columns"}:
            raise CapmillError(
                f"The dataset '{name}' names a collection, so it takes no `{conflicts.pop()}`."
            )
        files = {
            "videos": collections[collection].get("videos"),
            "captions": str(get_reviewed_path(name, "references")),
        }
        baseline = "pretrained" if entry.get("labels") == "model" else ORIGINAL
        if baseline != ORIGINAL and str(collections[collection].get("model")).startswith(
            f"{name}_"
        ):
            raise CapmillError(
                f"The dataset '{name}' takes its labels from the collection '{collection}', so that "
                "collection's `model` cannot be trained on it. Caption with a second collection."
            )
        stated["datasets"] = stated["datasets"] | {
            name: {"report": [baseline, "vlm"]} | entry | files
        }
        original = {"predictions": REVIEWED_PREDICTIONS}
        stated["experiments"] = {ORIGINAL: original} | (stated.get("experiments") or {})


def load_config(overrides: Mapping[str, Any], path: Path | None = CONFIG) -> Config:
    """If `path` is None, only builtin.yaml and `overrides` are merged."""
    builtin = yaml.safe_load(files(__package__).joinpath("builtin.yaml").read_bytes())
    _check_size_limits(overrides, _list_value_children, "The config")
    stated = merge_layers(read_yaml(path) if path and path.exists() else {}, overrides)
    _expand_collection_datasets(stated)
    _remove_redefined_defaults(builtin, stated)
    config = Config.parse(merge_layers(builtin, stated), "")
    config._shipped = frozenset(builtin["experiments"])
    return config


def load_project_config(configfile: Path | None) -> Config:
    """Merges `configfile` over config.yaml."""
    return load_config(read_yaml(configfile) if configfile else {})
