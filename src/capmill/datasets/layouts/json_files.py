"""JSON: plain rows, JSON lines, and the layouts of MSR-VTT, COCO, ActivityNet and YouCook2."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from capmill.datasets.corpus import ColumnMapping
from capmill.datasets.layouts.base import Listing, UnknownLayoutError, parse_split, read_text
from capmill.datasets.layouts.columns import make_no_header_error, match_header, replace_columns
from capmill.datasets.layouts.label_studio import convert_tasks, is_label_studio_export
from capmill.datasets.layouts.rows import SAMPLE_ROWS, read_rows
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations
from capmill.storage.files import Json

_SPLIT_KEYS = {"train", "val", "validate", "validation", "test"}
_WRAPPERS = ("database", "results", "predictions", "annotations", "captions", "videos", "data")
_NESTED = ("annotations", "segments", "events", "clips", "captions", "sentences")
MAX_KEYS = 1000


def read_json(path: Path, settings: Annotations) -> Listing:
    try:
        values = list(_parse_values(path))
        is_json_lines = path.suffix.lower() != ".json" and values and isinstance(values[0], dict)
        is_single = len(values) == 1 and not is_json_lines
        return _read_layout(values[0] if is_single else values, settings, str(path))
    except json.JSONDecodeError as error:
        raise CapmillError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise CapmillError(f"{path} is nested too deeply to be a file of captions.") from None
    except KeyError as error:
        raise CapmillError(f"{path}: an entry lacks {error}.") from None
    except (TypeError, AttributeError):
        raise UnknownLayoutError(f"{path} is JSON, but in none of the supported layouts.") from None


def _parse_values(path: Path) -> Iterator[Any]:
    """One value, or one on each line."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
        if len(entry := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise CapmillError(
                f"{path} has the key '{key}' twice in one object, so one of its values would be "
                "lost. Put a video's captions in one list."
            )
        return entry

    decoder = json.JSONDecoder(
        parse_int=str,  # numbers stay as they were written, because they are ids
        parse_float=str,
        parse_constant=lambda name: None,
        object_pairs_hook=reject_duplicate_keys,
    )
    text, position = read_text(path).strip(), 0
    while position < len(text):
        value, position = decoder.raw_decode(text, position)
        yield value
        while text[position : position + 1].isspace():
            position += 1


def _read_layout(data: Any, settings: Annotations, location: str) -> Listing:
    if isinstance(data, list):
        return read_records(data, settings, location)
    if "sentences" in data and "videos" in data:
        return _read_msrvtt(data, settings, location)
    if isinstance(data.get("annotations"), list) and "images" in data:
        return _read_coco(data, settings, location)
    if data and data.keys() <= _SPLIT_KEYS and all(isinstance(v, list) for v in data.values()):
        records = [
            (row if isinstance(row, dict) else {"video": row}) | {"split": split}
            for split, rows in data.items()
            for row in rows
        ]
        return read_records(records, settings, location)
    header = match_header(list(data)[:MAX_KEYS], settings)
    if header.video and header.captions and isinstance(data[list(data)[header.video[0]]], str):
        return read_records([data], settings, location)
    for key in _WRAPPERS:
        if isinstance(data.get(key), dict):
            return _read_video_mapping(data[key], settings, location)
    tables = [rows for rows in data.values() if _is_table(rows)]
    if _is_table(data.get("annotations")):
        tables = [data["annotations"]]
    if len(tables) == 1 and match_header(list(tables[0][0]), settings).video:
        return read_records(tables[0], settings, location)  # such as {"predictions": [...]}
    return _read_video_mapping(data, settings, location)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def read_records(records: list[Any], settings: Annotations, location: str) -> Listing:
    if is_label_studio_export(records):
        rows, settings = convert_tasks(records, settings, location)
    else:
        key_paths = [name for name in settings.columns.caption if "." in name]
        rows = [
            (number, row)
            for number, record in enumerate(records, 1)
            for row in _flatten_record(_resolve_key_paths(record, key_paths), location, number)
        ]
    keys = list({key: None for _, row in rows for key in row})
    if len(keys) > MAX_KEYS:
        raise UnknownLayoutError(f"{location} has rows with more than {MAX_KEYS:,} different keys.")
    header = match_header(keys, settings)
    if not header.is_complete:
        if any(row.get("idx") == "-1" and "content" in row for _, row in rows[:SAMPLE_ROWS]):
            raise UnknownLayoutError(
                f"{location} lists captions of key frames, as ShareGPT4Video does. To read the "
                "last entry, which describes the whole file, set `columns: {caption: "
                "captions.-1.content}` and `segments: false` in the dataset's config."
            )
        sample = [[row.get(key) for key in keys] for _, row in rows[:SAMPLE_ROWS]]
        raise make_no_header_error(header, sample, settings, location)
    cells = ((number, [row.get(key) for key in keys]) for number, row in rows)
    return read_rows(header, cells, settings, location, has_nulls=True)


def _resolve_key_paths(record: Json, key_paths: list[str]) -> Json:
    """Replaces a nested value by the parts that paths such as `captions.-1.content` select."""
    selected = {}
    for key_path in key_paths:
        value: Any = record
        with suppress(LookupError, ValueError, TypeError):  # then the record lacks this caption
            for key in key_path.split("."):
                value = value[int(key) if isinstance(value, list) else key]
            selected[key_path] = value
    roots = {key_path.partition(".")[0] for key_path in selected}
    return {k: v for k, v in record.items() if k not in roots} | selected if selected else record


def _flatten_record(record: Json, location: str, number: int) -> list[Json]:
    """One row for each of a video's segments or captions, where the record lists them."""
    if isinstance(times := record.get("timestamps"), list):  # ActivityNet Captions
        for key in ("sentences", "captions"):
            if isinstance(texts := record.get(key), list):
                if len(texts) != len(times):
                    counts = f"{len(times)} timestamps for {len(texts)} {key}"
                    raise CapmillError(f"{location}, entry {number}: {counts}.")
                pairs = zip(times, texts, strict=True)
                rows = [record | {"timestamps": time, key: text} for time, text in pairs]
                return rows or [record | {"timestamps": None}]
    for key in _NESTED:
        if _is_table(record.get(key)):  # YouCook2
            outer = {name: value for name, value in record.items() if name != key}
            # An inner `id` numbers the segment; an outer one may name the video.
            outer_id = {"id": outer["id"]} if "id" in outer else {}
            return [outer | inner | outer_id for inner in record[key]]
    return [record]


def _read_msrvtt(data: Any, settings: Annotations, location: str) -> Listing:
    """`start time` and `end time` locate each file in its source video, so they are ignored."""
    keys = {key: None for name in ("videos", "sentences") for row in data[name][:1] for key in row}
    roles = {"video": "video_id", "caption": "caption", "source": "url", "category": "category"}
    if settings.reads_splits:
        roles["split"] = "split"
    columns = {role: [key] for role, key in roles.items() if key in keys}
    ignored = [key for key in keys if key not in roles.values()]
    listing = Listing(ColumnMapping(location, columns, ignored))
    for video in data["videos"]:
        annotation = listing.add(video["video_id"])
        annotation.category, annotation.source = video.get("category"), video.get("url")
        if settings.reads_splits and video.get("split"):
            annotation.splits.add(parse_split(video["split"], f"{location}, {video['video_id']}"))
    for sentence in data["sentences"]:
        listing.add(sentence["video_id"], sentence["caption"])
    return listing


def _read_coco(data: Any, settings: Annotations, location: str) -> Listing:
    listing = read_records(data["annotations"], settings, location)
    for image in data["images"]:
        listing.add(image["id"])
        if image.get("file_name", image["id"]) != image["id"]:
            listing.renames[image["id"]] = image["file_name"]
    return listing


def _read_video_mapping(data: Json, settings: Annotations, location: str) -> Listing:
    """{video: caption}, {video: [captions]}, {video: {number: caption}}, or rows under each."""
    records = []
    for video, value in data.items():
        if isinstance(value, dict) and all(map(str.isdigit, value)):
            value = list(value.values())
        if not _is_table(value):
            value = [value if isinstance(value, dict) else {"caption": value}]
        records += [row | {"video": video} for row in value]
    listing = read_records(records, replace_columns(settings, video="video"), location)
    listing.mapping.columns["video"] = ["the keys"]
    return listing
