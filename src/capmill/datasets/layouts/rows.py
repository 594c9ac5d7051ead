"""Reading the rows of any table: delimited text, a spreadsheet, JSON or Parquet."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from capmill.datasets.corpus import ColumnMapping
from capmill.datasets.layouts.base import (
    Listing,
    format_cell,
    is_split_name,
    matches_language,
    parse_optional_text,
    parse_split,
    reject_mixed_languages,
)
from capmill.datasets.layouts.cells import InvalidCaptionError, extract_texts
from capmill.datasets.layouts.columns import (
    Header,
    Row,
    count_matches,
    drop_segment_ids,
    format_columns_hint,
    normalise_column_name,
    select_caption_columns,
)
from capmill.datasets.layouts.times import (
    TIME_ROLES,
    read_span,
    reject_unused_times,
    select_time_columns,
)
from capmill.datasets.problems import Problem
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations, PredictionAnnotations

SAMPLE_ROWS = 200  # the number of rows from which a column's content type is inferred
_LABELS = ("group", "source", "category")
# For each separator: a pattern of its certain use between captions, and one of its possible use.
_SEPARATORS = {
    ";": (r"[.!?]\s*;\s*\w|[^\W\d];[^\W\d]", r";\s*\w"),
    "|": (r"\|\s*\w", r"\|\s*\w"),
    "\\n": (r"(?!)", r"\S\s*\n\s*\w"),
    ",": (r"^\[[^\]]+,[^\]]+\]$", r"(?!)"),
}


def read_rows(
    header: Header,
    numbered_rows: Iterable[tuple[int, Row]],
    settings: Annotations,
    location: str,
    has_nulls: bool = False,
) -> Listing:
    """`numbered_rows` pairs each row with its 1-based number in the file, for error messages.

    If the format `has_nulls`, an empty prediction is an empty caption, not a missing one.
    """
    width = len(header.names)
    rows = (
        (number, row if len(row) >= width else [*row, *[None] * (width - len(row))])
        for number, row in numbered_rows
        # Skips empty rows, and repeated headers in concatenated files.
        if any(row) and not _is_header_row(row, header)
    )
    first_rows = list(islice(rows, SAMPLE_ROWS))
    sample = [row for _, row in first_rows]
    indices, unused = select_caption_columns(header, sample, settings, location)
    roles = _assign_roles(header, sample, settings, location)
    # Microsoft's MSVD corpus: a clip is named by three columns, and most rows are not English.
    is_msvd = {"start", "end", "worker", "language"} <= header.others.keys()
    is_prediction = isinstance(settings, PredictionAnnotations)
    is_timed, labels = roles.keys() & TIME_ROLES, roles.keys() & _LABELS
    if is_timed:
        header = drop_segment_ids(header)
    elif indices and settings.segments and not is_prediction:
        reject_unused_times(header, sample, indices, location)
    video_index, *other_video_indices = header.video
    selected_languages = settings.language or (("English",) if is_msvd else ())
    listing = Listing(_build_column_mapping(header, indices, roles, location))
    if unused:
        listing.problems.append(_report_unused_columns(header, indices, unused, location))
    listing.problems += _check_separators(header, indices, sample, settings, location)
    if is_msvd:
        columns = listing.mapping.columns
        columns["video"] += columns.pop("start", []) + columns.pop("end", [])
    separator = settings.caption_separator
    splits: dict[str, str] = {}
    languages = set()
    for number, row in chain(first_rows, rows):
        if "language" in roles:
            languages.add(language := format_cell(row[roles["language"]]))
            if not matches_language(language, selected_languages):
                continue
        try:
            captions = [c for i in indices for c in extract_texts(row[i], separator, is_prediction)]
        except InvalidCaptionError as error:
            raise CapmillError(f"{location}, row {number}: {error}.") from None
        captions = listing.drop_nulls(captions, f"row {number}")
        video = _parse_video_id(row[video_index])
        if not video and captions:
            raise CapmillError(f"{location}, row {number}: the caption has no video id.")
        if not video:
            continue
        if any(_get_stem(_parse_video_id(row[i])) != _get_stem(video) for i in other_video_indices):
            hint = format_columns_hint(header, sample, settings)
            raise CapmillError(f"{location}: more than one column could name the video. {hint}")
        span = None
        if is_msvd:
            start, end = (format_cell(row[header.others[role]]) for role in ("start", "end"))
            video = f"{video}_{start}_{end}"
        elif is_timed:
            span = read_span(header, roles, row, settings, f"{location}, row {number}")
        annotation = listing.add(video, span=span)
        if is_prediction:
            is_empty = has_nulls and any(row[index] == "" for index in indices)
            captions = [""] if is_empty else list(filter(parse_optional_text, captions))
        annotation.captions += captions
        if "split" in roles and (split := format_cell(row[roles["split"]])):
            if split not in splits:
                splits[split] = parse_split(split, f"{location}, row {number}")
            annotation.splits.add(splits[split])
        for role in labels:
            if getattr(annotation, role) is None:
                setattr(annotation, role, parse_optional_text(row[roles[role]]) or None)
    if not selected_languages:
        reject_mixed_languages(languages, location)
    return listing


def _is_header_row(row: Row, header: Header) -> bool:
    index, names = header.video[0], header.names
    return row[index : index + 1] == [names[index]] and list(row[: len(names)]) == names


def _parse_video_id(cell: object) -> str:
    if isinstance(cell, str):
        return format_cell(cell)
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    return format_cell(cell.get("path") if isinstance(cell, dict) else cell)


def _get_stem(video: str) -> str:
    return re.split(r"[/\\]", video)[-1].split(".")[0]


def _assign_roles(
    header: Header, sample: Sequence[Row], settings: Annotations, location: str
) -> dict[str, int]:
    """The columns that are read, other than the video and its captions."""
    for role, name in settings.columns:
        if name and role not in ("video", "caption", *header.others):
            hint = format_columns_hint(header, sample, settings)
            raise CapmillError(f"{location} has no column '{name}'. {hint}")
    unused = {"worker", *TIME_ROLES}
    if not settings.reads_splits or _is_source_dataset_column(header, sample, settings):
        unused.add("split")
    if isinstance(settings, PredictionAnnotations):
        unused.add("language")
    roles = {role: index for role, index in header.others.items() if role not in unused}
    return roles | select_time_columns(header, sample, settings, location)


def _is_source_dataset_column(header: Header, sample: Sequence[Row], settings: Annotations) -> bool:
    """Whether the split column is a `dataset` column that holds values other than splits."""
    if "split" not in header.others or settings.columns.split:
        return False
    columns = header.find_columns(r"dataset(name)?", [header.others["split"]])
    values = [text for index in columns for row in sample if (text := format_cell(row[index]))]
    return bool(values) and not any(
        re.search("train|val|test", text, re.I) or is_split_name(text) for text in values
    )


def _build_column_mapping(
    header: Header, indices: list[int], roles: dict[str, int], location: str
) -> ColumnMapping:
    columns = {"video": header.video[:1], "caption": indices}
    columns |= {role: [index] for role, index in roles.items()}
    used = set(chain(*columns.values()))
    ignored = [name for index, name in enumerate(header.names) if name and index not in used]
    names = {role: header.get_names(group) for role, group in columns.items() if group}
    return ColumnMapping(location, names, ignored)


def _report_unused_columns(
    header: Header, used: list[int], unused: list[int], file: str
) -> Problem:
    message = (
        f"{file}: the captions are read from {', '.join(header.get_names(used))}, and not from "
        f"{', '.join(header.get_names(unused))}. To change that, or to confirm it, list the "
        "columns under `columns: {caption: [...]}`."
    )
    return Problem("warning", "columns", message)


def _check_separators(
    header: Header, indices: list[int], sample: list[Row], settings: Annotations, location: str
) -> list[Problem]:
    """Warns if cells may hold several captions, and raises if they certainly do."""
    messages = []
    is_prediction = isinstance(settings, PredictionAnnotations)
    for index in indices if settings.caption_separator is None and not is_prediction else []:
        name = header.names[index]
        cells = [cell for row in sample if isinstance(cell := row[index], str) and cell.strip()]
        cells = [cell for cell in cells if not re.match(r"""\s*[\[({]\s*['"{]""", cell)]
        for separator, patterns in _SEPARATORS.items():
            is_certain, is_possible = (count_matches(p, cells) > len(cells) / 2 for p in patterns)
            message = (
                f"{location}: most cells of the column '{name}' hold \"{separator}\", which may "
                f'separate several captions. If it does, set `caption_separator: "{separator}"` in '
                'the dataset\'s config; if each cell is one caption, set `caption_separator: ""`.'
            )
            if is_certain or (is_possible and normalise_column_name(name).endswith("s")):
                raise CapmillError(message)
            if is_possible:
                messages.append(message)
    return [Problem("warning", "columns", message) for message in messages]
