"""From the config's layers to one experiment's settings on one dataset.

Later layers win: the common defaults, the model's own, the dataset's recipe for that model, the
model that it starts from, and the keys that the experiment and those it extends state.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from capmill.models.card import has_format_1_card, read_card, reject_untrusted_code
from capmill.plan.experiments.catalogue import Catalogue, ExperimentDefinition
from capmill.plan.experiments.streams import (
    InapplicableExperimentError,
    check_streams,
    choose_streams,
    to_stream_settings,
)
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.runtime.project_code import is_project_code
from capmill.settings.base import NetworkSettings, merge_layers
from capmill.settings.collection import REVIEWED_PREDICTIONS, get_reviewed_path
from capmill.settings.config import Config, load_config
from capmill.settings.experiment import (
    AnyExperiment,
    Experiment,
    ExperimentEntry,
    ExperimentOptions,
    Predictions,
    ReusedModel,
)
from capmill.settings.registry import load_settings_class, parse_model_name
from capmill.settings.vlm import CONFIDENCE_SAMPLES, SHORT_PROMPT
from capmill.storage.files import Json

_MODEL_DIRECTORY = re.compile(r"results/([^_/]+)/([^_/]+)/seed(\d+)/model")
_RESULT = re.compile(r"(?:results/)?([^_/]+)_([^_/]+?)(?:\.json)?")
_COPIED_OPTIONS = ("model", "pool", "text", "training", "search", "trust_code")


@dataclass(frozen=True)
class WorkflowModel:
    """A model that this workflow builds."""

    dataset: str
    experiment: str
    seed: int | None  # None stands for each of its seeds


class Resolver:
    def __init__(self, config: Config) -> None:
        self.config, self.catalogue = config, Catalogue(config)
        self._resolved: dict[tuple[str, str], AnyExperiment] = {}
        self._open: list[tuple[str, str]] = []
        self.fixed_directories: set[Path] = set()  # the model directories that are read as they are
        # Whether this run was asked to rebuild a model directory. The workflow knows its targets.
        self.is_requested: Callable[[Path], bool] = lambda directory: False
        self.entries: dict[
            str, ExperimentEntry
        ] = {}  # all are validated, to report any mistyped key
        for name, entry in self.catalogue.entries.items():
            stated = self.entries[name] = ExperimentEntry.parse(entry.stated, f"experiments.{name}")
            if stated.predictions or stated.trained:
                _reject_unused_keys(name, entry)
            elif not (stated.training.start_from or is_project_code(stated.model)):
                self._check_without_a_dataset(name, entry)

    def _check_without_a_dataset(self, name: str, entry: ExperimentDefinition) -> None:
        """Settings may be sound only with some dataset's recipe, as `times` on its epochs is."""
        for dataset in self.config.datasets.values():
            with suppress(CapmillError):
                _resolve_options(name, entry, dataset.recipes, {})
                return
        _resolve_options(name, entry, {}, {})

    def resolve_experiment(self, dataset: str, name: str) -> AnyExperiment:
        if (key := (dataset, name)) not in self._resolved:
            if key in self._open:
                raise _make_cycle_error(dataset, name)
            self._open.append(key)
            try:
                self._resolved[key] = self._resolve(dataset, name)
            finally:
                self._open.pop()
        return self._resolved[key]

    def resolve_model(self, dataset: str, name: str) -> Experiment:
        """An experiment that must make a model of its own."""
        if not isinstance(found := self.resolve_experiment(dataset, name), Experiment):
            raise CapmillError(f"The experiment '{name}' makes no model of its own.")
        return found

    def locate_model(self, stated: str, seed: int | None = None) -> WorkflowModel | Path:
        """The model that `start_from` or `trained` names: one to build first, or a directory.

        `seed` selects among the directories of DATASET_EXPERIMENT. The default is the lowest.
        """
        path = Path(stated).expanduser()
        if found := _MODEL_DIRECTORY.fullmatch(os.path.relpath(path)):
            dataset, name, stated_seed = found.groups()
            is_configured = dataset in self.config.datasets and name in self.catalogue.entries
            if is_configured and not (path.exists() and self._is_final(dataset, name, path)):
                return WorkflowModel(dataset, name, int(stated_seed))
        elif not path.is_dir() and (found := _RESULT.fullmatch(stated)):
            self.catalogue.get_dataset(found[1])
            if not (directories := self._find_first_release_models(stated)):
                return WorkflowModel(found[1], found[2], None)
            seed = min(directories) if seed is None else seed
            if seed not in directories:
                raise CapmillError(
                    f"{stated} holds models of release 0.1 for the seeds {sorted(directories)}, and "
                    f"none for seed {seed}. Set `seeds`, or build results/{found[1]}_{found[2]}.json."
                )
            path = directories[seed]
        if not path.is_dir():
            raise CapmillError(
                f"There is no model folder at {stated}. Name one, or write DATASET_EXPERIMENT."
            )
        self.fixed_directories.add(path)
        return path

    def _find_first_release_models(self, stated: str) -> dict[int, Path]:
        """By seed, the model directories of DATASET_EXPERIMENT, if any is to stay in format 1."""
        if not (found := _RESULT.fullmatch(stated)) or Path(stated).expanduser().is_dir():
            return {}
        directories = {
            int(match[3]): path
            for path in Path("results", found[1], found[2]).glob("seed*/model")
            if (match := _MODEL_DIRECTORY.fullmatch(path.as_posix()))
        }
        first_release = list(filter(has_format_1_card, directories.values()))
        return (
            directories if first_release and not any(map(self.is_requested, first_release)) else {}
        )

    def _is_final(self, dataset: str, name: str, directory: Path) -> bool:
        """Whether a directory under results/ must be taken as it is, because no run could repeat it."""
        start = self._get_start_from(dataset, name)
        return (
            not Path(self.config.datasets[dataset].captions[0]).expanduser().exists()
            or (has_format_1_card(directory) and not self.is_requested(directory))
            or (start is not None and os.path.relpath(start) == os.path.relpath(directory))
        )

    def _get_start_from(self, dataset: str, name: str) -> str | None:
        """As the experiment states it, or else the dataset's recipe for its model."""
        stated = self.catalogue.get_definition(name).stated
        recipes = self.catalogue.get_dataset(dataset).recipes
        layers = (stated, recipes.get(stated.get("model", ExperimentOptions().model), {}))
        return next(
            filter(None, ((part.get("training") or {}).get("start_from") for part in layers)), None
        )

    def _resolve(self, dataset_name: str, name: str) -> AnyExperiment:
        dataset = self.catalogue.get_dataset(dataset_name)
        entry = self.catalogue.get_definition(name)
        stated = self.entries[name]
        if predictions := stated.predictions:
            if predictions == (REVIEWED_PREDICTIONS,):
                if not dataset.collection:
                    raise InapplicableExperimentError(f"'{name}' needs a dataset of a collection.")
                predictions = (str(get_reviewed_path(dataset_name, "predictions")),)
            return Predictions(
                predictions=predictions, column=stated.column, id_column=stated.id_column
            )
        if stated.trained:
            return self._resolve_reuse(stated, states_seeds="seeds" in entry.stated)
        start = self._get_start_from(dataset_name, name)
        if start and os.path.relpath(start).startswith(f"results/{dataset_name}/{name}/"):
            raise _make_cycle_error(dataset_name, name)
        inherited = self._get_inherited_settings(start, stated) if start else {}
        options, network = _resolve_options(name, entry, dataset.recipes, inherited)
        sets, set_name = self.config.feature_sets, options.features or dataset.features
        if set_name not in sets:
            raise make_unknown_name_error("feature set", set_name, sets)
        points = options.points or sets[set_name].points
        experiment = Experiment(
            network=network,
            points=points,
            precision=sets[set_name].precision,
            streams=choose_streams(self.config, name, options, network, set_name, points),
            seeds=tuple(dict.fromkeys(options.seeds)),
            **{key: getattr(options, key) for key in _COPIED_OPTIONS},
        )
        members = [self.resolve_model(dataset_name, member) for member in experiment.pool]
        if not dataset.videos and any(stream.backbone for stream in experiment.streams.values()):
            raise InapplicableExperimentError(
                f"The experiment '{name}' computes features, but '{dataset_name}' names no `videos`. "
                "Name them, or import features with `files` and list only those under `streams`."
            )
        check_streams(name, experiment, members)
        return experiment

    def _resolve_reuse(self, stated: ExperimentEntry, states_seeds: bool) -> ReusedModel:
        assert stated.trained
        origin, seeds = self.locate_model(stated.trained), stated.seeds
        if isinstance(origin, WorkflowModel) and origin.seed is None:
            model_seeds = self.resolve_model(origin.dataset, origin.experiment).seeds
            seeds = tuple(dict.fromkeys(seeds)) if states_seeds else model_seeds
        elif directories := self._find_first_release_models(stated.trained):
            seeds = tuple(dict.fromkeys(seeds)) if states_seeds else tuple(sorted(directories))
        else:
            seeds = (0,)
        return ReusedModel(trained=stated.trained, seeds=seeds, trust_code=stated.trust_code)

    def _get_inherited_settings(self, start: str, stated: ExperimentEntry) -> Json:
        """The network and the backbones of the model that an experiment starts from."""
        origin = self.locate_model(start)
        if isinstance(origin, WorkflowModel):
            upstream = self.resolve_model(origin.dataset, origin.experiment)
            model, network, streams = upstream.model, upstream.network.to_dict(), upstream.streams
        else:
            card = read_card(origin)
            if not stated.trust_code and card.project_code != [stated.model]:
                reject_untrusted_code(card, origin, "set `trust_code: true` in the experiment")
            model, network = card.model, card.network
            streams = {
                name: to_stream_settings(source)
                for name, source in card.locate_streams(origin).items()
            }
        points = next(iter(streams.values())).points
        backbones = {
            name: stream.to_dict() | ({"points": None} if stream.points == points else {})
            for name, stream in streams.items()
            if stream.backbone
        }
        return {
            "model": model,
            "network": network,
            "points": points,
            "streams": list(streams),
            "backbones": backbones,
        }


@cache
def get_builtin_resolver() -> Resolver:
    """What ships with capmill, whatever a project says."""
    return Resolver(load_config({}, None))


def _make_cycle_error(dataset: str, name: str) -> CapmillError:
    return CapmillError(
        f"The experiment '{name}' on '{dataset}' needs its own model, by way of `start_from`, "
        "`pool` or `trained`. To go on from it, give the new one another name."
    )


def _reject_unused_keys(name: str, entry: ExperimentDefinition) -> None:
    kind = "predictions" if entry.stated.get("predictions") else "trained"
    read = (
        {"predictions", "column", "id_column"}
        if kind == "predictions"
        else {"trained", "seeds", "trust_code", "base_url", "concurrency"}
    )
    if unused_keys := sorted(entry.stated.keys() - read) + list(entry.scale):
        raise CapmillError(
            f"The experiment '{name}' states `{kind}`, so `{unused_keys[0]}` would change nothing. Remove one."
        )


def _resolve_options(
    name: str, entry: ExperimentDefinition, recipes: dict[str, Json], inherited: Json
) -> tuple[ExperimentOptions, NetworkSettings]:
    where = f"experiments.{name}"
    stated = {
        key: value for key, value in entry.stated.items() if key in ExperimentOptions.model_fields
    }
    stated = merge_layers(stated, parse_model_name(str(stated.get("model"))) or {})
    model = str(stated.get("model", inherited.get("model", ExperimentOptions().model)))
    settings = load_settings_class(model)
    if inherited and load_settings_class(inherited["model"]).family != settings.family:
        raise CapmillError(
            f"At {where}: `start_from` holds a {inherited['model']} model, not {model}."
        )
    # A subclass of a model gets that model's recipe, and then any of its own.
    layers = [recipes.get(key, {}) for key in dict.fromkeys([settings.family, model])]
    # A transformers model is fine-tuned only on request.
    if settings.family == "chat" and (inherited or "vlm" in entry.ancestors):
        layers.insert(0, {"training": {"epochs": "auto"}})
    values = merge_layers(settings.recipe, *layers, inherited, stated, {"model": model})
    options = ExperimentOptions.parse(values, where)
    prompt = options.network.get("prompt", SHORT_PROMPT)
    if model == "vlm" and options.training.epochs == 0 and prompt == SHORT_PROMPT:
        defaults = {
            "network": {"prompt": prompt},
            "search": {"confidence_samples": CONFIDENCE_SAMPLES},
        }
        options = ExperimentOptions.parse(merge_layers(defaults, values), where)
    network = settings.parse(options.network, f"{where}.network")
    for path, factor in entry.scale.items():
        section_name, _, key = path.partition(".")
        section = network if section_name == "network" else getattr(options, section_name)
        if not isinstance(value := getattr(section, key, None), int | float):
            raise CapmillError(f"At {where}: `times` needs {path} to be a number.")
        scaled = dict(section) | {key: float(f"{value * factor:.10g}")}
        section = type(section).parse(scaled, f"{where}.{section_name}")
        if section_name == "network":
            network = section
        else:
            options = options.model_copy(update={section_name: section})
    if options.training.epochs == 0 and (not settings.pretrained or options.training.start_from):
        raise CapmillError(
            f"At {where}: `epochs: 0` is for a pretrained model. To use a finished one, write `trained`."
        )
    if options.training.epochs != 0 and not settings.trainable:
        raise CapmillError(
            f"At {where}: capmill cannot train {model} models. Set `training.epochs: 0`."
        )
    return options, network
