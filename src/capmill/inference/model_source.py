"""From a model's name to its card, without loading or downloading anything."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from capmill.evaluation.results import Result
from capmill.features.spec import FeatureSpec, get_stated_weights
from capmill.models.card import CARD_FILE, ModelCard, read_card
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.settings.features import Stream
from capmill.settings.inference import ModelOptions
from capmill.settings.registry import load_settings_class, parse_model_name
from capmill.settings.vlm import CONFIDENCE_SAMPLES, SHORT_PROMPT
from capmill.storage.files import compute_digest, get_file_version
from capmill.storage.records import FrozenModel


class ModelSource(FrozenModel):
    """A model folder, or the card of a pretrained model whose weights are not yet pinned."""

    origin: Path | ModelCard
    options: ModelOptions = ModelOptions()
    has_earlier_defaults: bool = False  # those of the default model in releases 0.2 and 0.3

    def read_card(self) -> ModelCard:
        origin = self.origin
        card = read_card(origin, verify=False) if isinstance(origin, Path) else origin
        self.options.check_model(card.model)
        is_default = card is origin and card.model == "vlm" and not self.has_earlier_defaults
        if is_default and self.options.prompt in (None, SHORT_PROMPT):
            network = card.network | ({} if self.options.detailed else {"prompt": SHORT_PROMPT})
            count = CONFIDENCE_SAMPLES // 2 if self.options.detailed else CONFIDENCE_SAMPLES
            search = card.search.model_copy(update={"confidence_samples": count})
            card = card.model_copy(update={"network": network, "search": search})
        return card.with_options(self.options)

    def match_journal(self, has_journal: Callable[[str], bool]) -> Self:
        """Return this source, or its earlier defaults if only their identity has a journal."""
        earlier = self.model_copy(update={"has_earlier_defaults": True})
        if has_journal(self.compute_identity()) or not has_journal(earlier.compute_identity()):
            return self
        log.info("Continuing with the prompt and the confidence with which this output was begun.")
        return earlier

    def select_device_name(self, requested: str) -> str:
        """A served model leaves this machine's GPU to the server."""
        return "cpu" if self.options.base_url and requested == "auto" else requested

    def compute_identity(self) -> str:
        """Equal for models that give the same captions. Journals store it."""
        digest = self._compute_card_digest()
        return compute_digest([digest, "detailed"]) if self.options.detailed else digest

    def _compute_card_digest(self) -> str:
        card, streams = self.read_card(), {}
        if isinstance(self.origin, Path):
            return card.compute_digest()
        for name, spec in card.streams.items():
            assert spec.weights
            path = Path(spec.weights.path) if spec.weights.path else None
            files = (sorted(path.glob("[!.]*")) or [path]) if path else []
            versions = [get_file_version(file) if file.is_file() else None for file in files]
            streams[name] = [spec.weights.get_identity(), spec.points, versions]
        if card.model == "vlm" and self.options.dtype not in (None, "auto"):
            streams["dtype"] = [self.options.dtype]
        return compute_digest([card.model, card.network, card.search.get_identity(), streams])


def is_model_name(name: str) -> bool:
    """Whether a command's first argument is a model, and not a video."""
    is_stored = name.lower().endswith(".json") or Path(name, CARD_FILE).is_file()
    is_video = name.startswith("openai/") and os.path.exists(name)  # in a directory of that name
    return is_stored or (parse_model_name(name) is not None and not is_video)


def find_model(name: str | None) -> Path | ModelCard:
    """The origin of a model folder, a result file's first model, or a pretrained model."""
    path = Path(name or "").expanduser()
    if name and path.is_file():
        return path.parent if path.name == CARD_FILE else _find_result_model(path)
    if name and (path / CARD_FILE).is_file():
        return path
    if card := build_pretrained_card(name, {}):
        return card
    raise CapmillError(f"There is no model folder or result file at {name}.")


def build_pretrained_card(name: str | None, weight_paths: Mapping[str, str]) -> ModelCard | None:
    """For the default model if `name` is None. Return None unless `name` is a pretrained model."""
    if (stated := {"model": "vlm"} if name is None else parse_model_name(name)) is None:
        return None
    settings_class, streams = load_settings_class(stated["model"]), {}
    recipe = settings_class.recipe | stated
    for stream_name, stream in recipe["backbones"].items():
        path = stream.get("weights") or weight_paths.get(stream["backbone"])
        weights = get_stated_weights(
            Stream(**stream | {"weights": path and os.path.expanduser(path)})
        )
        streams[stream_name] = FeatureSpec.from_backbone(weights, None, recipe["points"], "float32")
    network = settings_class(**recipe.get("network", {})).to_dict()
    return ModelCard(
        model=recipe["model"], network=network, streams=streams, search=recipe["search"]
    )


def _find_result_model(path: Path) -> Path:
    if path.suffix.lower() != ".json":
        raise CapmillError(f"{path} is not an experiment's result. Name one, or a model folder.")
    result = Result.read(path)
    run = result.runs[0]
    if run.model is None:
        raise CapmillError(f"{path} scores captions that were made elsewhere, and has no model.")
    # The result's paths are relative to the project directory, which holds results/.
    stated = Path(run.model)
    is_inside = stated.parts[0] == "results"
    directory = (
        path.parent.joinpath(*stated.parts[1:]) if is_inside else path.parent.parent / stated
    )
    card = read_card(directory, verify=False)
    if run.model_digest:
        is_same = card.compute_digest() == run.model_digest
    else:  # a result of format 1 identifies its model by its training and search settings
        stored = result.settings.get("search", {}).items()
        is_same = card.training == run.training and stored <= card.search.to_dict().items()
    if not is_same:
        raise CapmillError(
            f"{directory} is no longer the model that {path} was scored with. Name that folder to "
            "use the newer model. To keep a model, copy its folder and not its result."
        )
    return directory
