"""The released formats, and the pure functions that convert format 1 to the current format.

    Stored data                Formats  Migration from format 1
    model.json                 1, 2     migrate_model_card
    weights.safetensors        1, 2     migrate_rsfd_weights, migrate_vmsg_weights
    neighbours.*               1, 2     migrate_neighbour_captions
    a result                   1        migrate_split_size, if the first release wrote it
    a journal                  1, 2     migrate_journal_record
    every other record         1

Weights and neighbours have the format of their model.json. Format 1 also lacks data that no
function can restore: the vocabulary's checksum, a result's model digest, the list of training
videos, and a journal's video locations. Their readers handle the missing field.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from pydantic_core import from_json

from capmill.storage.files import Json

FORMAT_1_NEIGHBOURS_FILE = "memory.safetensors"


def is_format_1(content: bytes) -> bool:
    try:
        return from_json(content)["format"] == 1
    except (ValueError, KeyError, TypeError):
        return False


def migrate_model_card(values: Json) -> Json:
    streams = {
        name: stream | {"points": values["points"], "kind": values["inputs"][name]["kind"]}
        for name, stream in values["streams"].items()
    }
    return values | {
        "streams": streams,
        "state": {key: values[key] for key in ("inputs", "input_points", "labels")},
        "files": {"weights.safetensors": values["weights_digest"]},
    }


def migrate_rsfd_weights(weights: dict[str, Any]) -> dict[str, Any]:
    renamed = {"categories.weight": "category_embedding.weight"}
    return {renamed.get(key, key): value for key, value in weights.items() if key != "table"}


def migrate_vmsg_weights(weights: dict[str, Any], has_attention: bool) -> dict[str, Any]:
    """Format 1 stores the semantic attention's weights even if it is disabled."""
    return {k: v for k, v in weights.items() if has_attention or not k.startswith("attend_")}


def migrate_neighbour_captions(arrays: Mapping[str, Any], words: Sequence[str]) -> list[list[str]]:
    """Return each clip's captions. Format 1 concatenates all captions as indices into `words`."""
    spans = pairwise([0, *accumulate(arrays["lengths"].tolist())])
    texts = [" ".join(words[token] for token in arrays["tokens"][slice(*span)]) for span in spans]
    clip_spans = pairwise([0, *accumulate(arrays["counts"].tolist())])
    return [[texts[index] for index in range(*span)] for span in clip_spans]


def migrate_split_size(values: Any) -> Any:
    """The first release has no segments, so its clip count is its video count."""
    return {"clips": values.get("videos")} | values if isinstance(values, dict) else values


def migrate_journal_record(values: Json) -> Json:
    """Format 1 sets `retry` only on a video's last clip; the error identifies the others."""
    prefixes = ("could not be read (", "was not read within", "was being read by a worker")
    is_transient = (values["caption"].get("error") or "").startswith(prefixes)
    return values | {"retry": True} if is_transient else values
