"""Predictions in the logs of evaluation tools: lmms-eval's samples and LLaVA's answers."""

import json
from pathlib import Path
from typing import Any

from capmill.datasets.layouts.base import Listing, UnknownLayoutError, read_text
from capmill.datasets.layouts.columns import match_header, replace_columns
from capmill.datasets.layouts.json_files import read_records
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import PredictionAnnotations
from capmill.storage.files import Json

_RESPONSE_KEY = "filtered_resps"  # lmms-eval's
_QUESTION_KEY = "question_id"  # LLaVA's


def read_evaluation_log(path: Path, settings: PredictionAnnotations) -> Listing | None:
    """None if `path` is not such a log."""
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") or not path.is_file():
        return None
    records = _parse_records(read_text(path))
    if records and all(_RESPONSE_KEY in record for record in records):
        return _read_lmms_samples(records, settings, str(path))
    is_llava = records and all(_QUESTION_KEY in record for record in records)
    if not is_llava or match_header(list(records[0]), settings).video or settings.columns.video:
        return None
    # A row number such as 7 would match the wrong clip, MSR-VTT's video7.
    if all(str(record[_QUESTION_KEY]).isdigit() for record in records):
        raise CapmillError(
            f"{path}: '{_QUESTION_KEY}' holds numbers, which may only count the rows. If they are "
            f"the clips' ids, pass --id-column {_QUESTION_KEY}."
        )
    return read_records(records, replace_columns(settings, video=_QUESTION_KEY), str(path))


def _parse_records(text: str) -> list[Json]:
    """The objects of a JSON list, of JSON lines, or under `logs`. Empty for any other text."""
    if _RESPONSE_KEY not in text and _QUESTION_KEY not in text:
        return []
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None)
    try:
        text = text.strip()
        value, end = decoder.raw_decode(text)
        if end < len(text):
            value = [decoder.decode(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError):
        return []  # the JSON layout reports the error
    records = value.get("logs", [value]) if isinstance(value, dict) else value
    is_table = isinstance(records, list) and all(isinstance(record, dict) for record in records)
    return records if is_table else []


def _read_lmms_samples(records: list[Json], settings: PredictionAnnotations, path: str) -> Listing:
    """Only the id and the response are read, because `doc` and `target` hold references."""
    samples = [_flatten_sample(record) for record in records]
    keys = list(samples[0])
    (text_key,) = settings.columns.caption or (_RESPONSE_KEY,)
    video_key = (settings.columns.video or "").removeprefix("doc.")
    settings = replace_columns(settings, video=video_key, caption=(text_key,))
    header = match_header(keys, settings)
    if not (header.video and header.captions):
        missing = text_key if header.video else video_key or "video"
        message = f"{path} has no key '{missing}'. Its keys are {', '.join(keys)}."
        raise UnknownLayoutError(message)
    selected = [keys[index] for index in (*header.video, *header.captions)]
    rows = [{key: sample.get(key) for key in selected} for sample in samples]
    return read_records(rows, settings, path)


def _flatten_sample(record: Json) -> Json:
    sample = (record["doc"] if isinstance(record.get("doc"), dict) else {}) | record
    return {key: _unwrap_value(value) for key, value in sample.items() if key != "doc"}


def _unwrap_value(value: Any) -> Any:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value
