"""The names that a config offers: experiments, the variants of sweeps, and tables."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from capmill.collections.reviewed_dataset import write_reviewed_dataset
from capmill.datasets.webdataset import list_tar_files, unpack_tar_files
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.settings.base import merge_layers
from capmill.settings.collection import get_reviewed_path
from capmill.settings.config import NAME, Config
from capmill.settings.dataset import Dataset
from capmill.settings.experiment import ExperimentEntry, SweptKey
from capmill.storage.files import Json, compute_digest

MAX_VARIANTS = 1000  # of one sweep
_OWN_KEYS = ("extend", "baseline", "title", "sweep")
_SECTIONS = ("text", "network", "training", "search", "backbones", "features", "points")
_MAX_LABEL_LENGTH = 40


@dataclass(frozen=True)
class ExperimentDefinition:
    """A runnable experiment: one of the config's, or one variant of a sweep."""

    stated: Json  # its keys, and those of the experiments that it extends
    ancestors: tuple[str, ...]  # nearest first
    baseline: str | None = None
    title: str | None = None
    sweep: str | None = None  # the sweep that it belongs to
    scale: dict[str, float] = field(default_factory=dict)  # settings to multiply


@dataclass(frozen=True)
class Sweep:
    keys: list[str]
    variants: list[str]


class Catalogue:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.entries: dict[str, ExperimentDefinition] = {}
        self.sweeps: dict[str, Sweep] = {}
        self._datasets: dict[str, Dataset] = {}
        for name in config.experiments:
            self._add_experiment(name)
        reports = (name for dataset in config.datasets.values() for name in dataset.report)
        for name in (*config.report, *reports, *config.tables):
            self.list_rows(name)
        for name, entry in self.entries.items():
            if entry.baseline == name:
                raise CapmillError(f"The experiment '{name}' cannot be its own baseline.")
            if entry.baseline:
                self.get_definition(entry.baseline)

    def _add_experiment(self, name: str) -> None:
        experiments, chain = self.config.experiments, [name]
        while parent := experiments[chain[-1]].get("extend"):
            if (parent := str(parent)) not in experiments:
                raise make_unknown_name_error("experiment to extend:", parent, experiments)
            if parent in chain:
                raise CapmillError(f"The experiment '{parent}' extends itself, by way of '{name}'.")
            chain.append(parent)
        stated = merge_layers(*(experiments[link] for link in reversed(chain)))
        stated = {key: value for key, value in stated.items() if key not in _OWN_KEYS}
        own = ExperimentEntry.parse(experiments[name], f"experiments.{name}")
        entry = ExperimentDefinition(stated, tuple(chain[1:]), own.baseline, own.title)
        if not own.sweep:
            self.entries[name] = entry
            return
        variants = _expand_sweep(name, entry, own.sweep)
        if conflicts := variants.keys() & {*experiments, *self.entries, *self.config.tables}:
            raise CapmillError(
                f"'{conflicts.pop()}' is a variant of the sweep '{name}', and a name already."
            )
        self.entries |= variants
        self.sweeps[name] = Sweep([swept.key for swept in own.sweep], list(variants))

    def get_dataset(self, name: str) -> Dataset:
        if name not in self.config.datasets:
            raise make_unknown_name_error("dataset", name, self.config.datasets)
        if name not in self._datasets:
            self._datasets[name] = self._derive_files(name, self.config.datasets[name])
        return self._datasets[name]

    def _derive_files(self, name: str, dataset: Dataset) -> Dataset:
        """Write the files of a dataset whose sources no annotation reader takes."""
        if dataset.collection:
            return write_reviewed_dataset(dataset, get_reviewed_path(name, "predictions"))
        if list_tar_files(dataset.captions):
            cache = self.config.machine.cache_directory / "webdataset"
            paths = (str(unpack_tar_files(dataset.captions, cache)),)
            return dataset.model_copy(update={"videos": paths, "captions": paths})
        return dataset

    def get_definition(self, name: str) -> ExperimentDefinition:
        if name in self.tables:
            raise CapmillError(
                f"'{name}' stands for several experiments. Name one: {', '.join(self.list_rows(name))}."
            )
        if name not in self.entries:
            raise make_unknown_name_error("experiment", name, [*self.entries, *self.tables])
        return self.entries[name]

    def get_stated_name(self, name: str) -> str:
        """The name that the config states: a variant's is that of its sweep."""
        return (self.entries[name].sweep or name) if name in self.entries else name

    @property
    def tables(self) -> list[str]:
        """Targets that build several experiments."""
        return [*self.config.tables, *self.sweeps]

    def list_rows(self, *names: str) -> list[str]:
        """The experiments that these tables, sweeps and experiments stand for, each once."""
        found: dict[str, None] = {}
        expanded: set[str] = set()

        def visit(name: str, within: tuple[str, ...]) -> None:
            if name in within:
                raise CapmillError(f"The table '{name}' lists itself.")
            if name in self.sweeps:
                found.update(dict.fromkeys(self.sweeps[name].variants))
            elif name not in self.config.tables:
                self.get_definition(name)
                found[name] = None
            elif name not in expanded:
                expanded.add(name)
                for part in self.config.tables[name]:
                    visit(part, (*within, name))

        for name in names:
            visit(name, ())
        return list(found)


def _expand_sweep(
    name: str, entry: ExperimentDefinition, sweep: tuple[SweptKey, ...]
) -> dict[str, ExperimentDefinition]:
    """One for each combination of the keys' values."""
    for swept in sweep:
        if (section := swept.key.partition(".")[0]) not in _SECTIONS:
            raise make_unknown_name_error("section to sweep:", section, _SECTIONS)
    if len({swept.key for swept in sweep}) < len(sweep):
        raise CapmillError(f"The sweep '{name}' names one key twice.")
    if math.prod(len(swept.values or swept.times) for swept in sweep) > MAX_VARIANTS:
        raise CapmillError(f"The sweep '{name}' is past the limit of {MAX_VARIANTS:,} variants.")
    combinations = {
        compute_digest(repr(values)): values
        for values in product(*(s.values or s.times for s in sweep))
    }
    labels = {
        key: "-".join(map(_format_label, sweep, values)) for key, values in combinations.items()
    }
    uses, variants = Counter(labels.values()), {}
    for key, values in combinations.items():
        label = labels[key]
        if uses[label] > 1 or not 0 < len(label) <= _MAX_LABEL_LENGTH:
            label = f"{label[:_MAX_LABEL_LENGTH]}-{key[:6]}".strip("-")
        variant = replace(entry, sweep=name, title=entry.title and f"{entry.title} {label}")
        for swept, value in zip(sweep, values, strict=True):
            variant = _apply_swept_value(variant, swept, value)
        variants[f"{name}-{label}"] = variant
    return variants


def _format_label(swept: SweptKey, value: Any) -> str:
    return f"x{value:g}" if swept.times else "-".join(re.findall(NAME, str(value).lower()))


def _apply_swept_value(
    entry: ExperimentDefinition, swept: SweptKey, value: Any
) -> ExperimentDefinition:
    if swept.times:
        return replace(entry, scale=entry.scale | {swept.key: value})
    section, _, key = swept.key.partition(".")
    return replace(
        entry, stated=merge_layers(entry.stated, {section: {key: value} if key else value})
    )
