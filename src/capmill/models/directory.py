"""The model folder: everything that captioning needs, without pickles.

model.json        the card: settings, streams with pinned weights, and every file's checksum
...               the model's own files
trained_on.*      the content digests and the mean features of its training videos
backbone-*        weights from a local file, which another machine could not download
code/             the project's own model or backbone
MEMBER/           a model folder for each experiment in its `pool`
"""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from capmill.features.spec import FeatureSpec
from capmill.features.weights import pin_weights
from capmill.models.card import (
    CARD_FILE,
    CODE_DIRECTORY,
    ModelCard,
    read_card,
    reject_untrusted_code,
)
from capmill.runtime.errors import CapmillError
from capmill.runtime.project_code import find_project_files, use_code_directory
from capmill.settings.inference import ModelOptions
from capmill.settings.registry import load_model_class
from capmill.storage.files import copy_file
from capmill.storage.project_inputs import find_indirect_inputs

if TYPE_CHECKING:
    import torch

    from capmill.models.base import CaptionModel


def finish_model_directory(directory: Path, card: ModelCard) -> None:
    """Copy in the card's weights and code, then write the card. The caller commits."""
    streams = {name: _copy_backbone_weights(spec, directory) for name, spec in card.streams.items()}
    for name in card.project_code:
        indirect = filter(_is_project_module, find_indirect_inputs(name))
        for path in [*find_project_files(name).values(), *indirect]:
            # An existing copy is kept, so that editing a comment does not change the digest.
            if not (target := directory / CODE_DIRECTORY / path).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                copy_file(path, target)
    card.model_copy(update={"streams": streams}).with_checksums(directory).write(
        directory / CARD_FILE
    )


def _is_project_module(path: Path) -> bool:
    return path.suffix == ".py" and not path.is_absolute() and ".." not in path.parts


def _copy_backbone_weights(spec: FeatureSpec, directory: Path) -> FeatureSpec:
    if not (spec.weights and spec.weights.path):
        return spec
    original, name = Path(spec.weights.path), f"backbone-{str(spec.weights.sha256)[:16]}"
    target = directory / (name if original.is_dir() else f"{name}.safetensors")
    if original.is_dir() and not target.exists():
        target.mkdir()
        for file in original.glob("[!.]*"):
            if file.suffix in (".safetensors", ".json", ".txt", ".model", ".jinja"):
                copy_file(file, target / file.name)
    elif not target.exists():
        from safetensors.torch import save

        from capmill.features.checkpoints import read_checkpoint

        target.write_bytes(save({k: v.clone() for k, v in read_checkpoint(original).items()}))
    return spec.with_weights_path(target.name)


def load_pretrained_model(
    card: ModelCard, device: "torch.device", precision: str
) -> tuple["CaptionModel", ModelCard]:
    """Fetch and pin the weights of `card`, and load it."""
    streams = {}
    for name, spec in card.streams.items():
        assert spec.weights
        weights = spec.weights if spec.weights.path else pin_weights(spec.weights)
        streams[name] = spec.model_copy(update={"weights": weights, "precision": precision})
    card = card.model_copy(update={"streams": streams})
    return load_model_class(card.model).load(card, None, device), card


def load_model(
    directory: Path, device: "torch.device", options: ModelOptions, code: Path | None = None
) -> tuple["CaptionModel", ModelCard]:
    """A user's class is imported from `code`, which defaults to the model folder's copy."""
    card = read_card(directory).with_options(options)
    if not options.trust_code:
        reject_untrusted_code(card, directory, "pass --trust-code, or `trust_code=True` in Python")
    with use_code_directory(code or directory / CODE_DIRECTORY):
        model = load_model_class(card.model)
        try:
            return model.load(card, directory, device), card
        except KeyError as error:
            reason = f"it lacks {error}"
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
    raise CapmillError(f"{directory / CARD_FILE} does not describe a {card.model} model: {reason}.")
