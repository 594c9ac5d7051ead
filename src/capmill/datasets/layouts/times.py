"""Finding the columns of a table that hold segments' times, and reading them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from capmill.datasets.layouts.base import format_cell, parse_optional_text
from capmill.datasets.layouts.columns import TIME_UNIT, Header, Row, normalise_column_name
from capmill.datasets.spans import Span, parse_seconds, parse_span, round_span
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

TIME_ROLES = ("start", "end", "duration", "span")
_IGNORE_HINT = "or set `segments: false` if the captions describe whole files."
_MILLISECONDS = re.compile(r"(ms|msec|millis|milliseconds)$")
# In "ss.msec" and "hh:mm:ss.ms", the milliseconds are the fraction of a number of seconds.
_FRACTION_FORMAT = re.compile(r"(?<![a-z])(hhmmss|mmss|ss?|sec)[\W_]?(ms|msec|milli)", re.I)
_CLOCK_VALUE = re.compile(r"\d:\d\d|\d\.\d\d\.\d\d\.\d")
_NESTED_TIME = re.compile(r"""['"](start|begin)\w*['"]: ?['"]?\d""", re.I)
_TIME_WORD = re.compile(
    r"\b(start|begin|onset|end|stop|finish|offset|timestamp|timecode|ts|tc|moment|window|span)s?\b"
)
_TIME_NAME = (
    rf"(from|to|until|in|out|inpoint|outpoint|time|timein|timeout|t[012]|segment){TIME_UNIT}"
)
_NON_TIME_WORD = re.compile(r"\b(id|idx|index|number|count|year|date|duration|length)s?\b")
_MAX_TIME = 10**8  # a larger number is a Unix timestamp, not a position in a video


def select_time_columns(
    header: Header, sample: Sequence[Row], settings: Annotations, location: str
) -> dict[str, int]:
    """The index of the column for each time role that is read."""
    if not (settings.segments and header.captions):
        return {}
    columns = {role: index for role, index in header.others.items() if role in TIME_ROLES}
    if settings.columns.span:
        return {"span": columns["span"]}
    if "start" in columns or "end" in columns:
        roles = ("start", "end" if "end" in columns else "duration")
        if not columns.keys() >= set(roles):
            name = header.names[columns["start" if "start" in columns else "end"]]
            raise CapmillError(
                f"{location} has the column '{name}', but a segment needs a start and an end. Name "
                f"both under `columns:`, {_IGNORE_HINT}"
            )
        if any("frame" in normalise_column_name(header.names[columns[role]]) for role in roles):
            message = f"{location} counts its segments in frames. Give `start` and `end` in seconds"
            raise CapmillError(f"{message}, {_IGNORE_HINT}")
        return {role: columns[role] for role in roles}
    # Columns with the remaining names may hold dates or people, so their values are checked.
    cells = _get_cells(sample, columns["span"]) if "span" in columns else []
    if any(parse_span(cell) or format_cell(cell).startswith("[[") for cell in cells):
        return {"span": columns["span"]}
    indices = header.find_columns(f"(from|to){TIME_UNIT}", range(len(header.names)))
    indices = [index for index in indices if _holds_times(sample, index)]
    starts, ends = (header.find_columns(w + TIME_UNIT, indices) for w in ("from", "to"))
    return {"start": starts[0], "end": ends[0]} if starts and ends else {}


def read_span(
    header: Header, roles: Mapping[str, int], row: Row, settings: Annotations, location: str
) -> Span | None:
    """None where the row leaves its times empty, and so describes the whole video."""
    indices = [roles[role] for role in TIME_ROLES if role in roles]
    if not any(parse_optional_text(row[index]) for index in indices):
        return None
    if "span" in roles:
        return _read_pair(header.names[indices[0]], row[indices[0]], settings, location)
    times = []
    for index in indices:
        name, cell = header.names[index], row[index]
        if (time := parse_seconds(cell)) is None:
            raise _build_value_error(name, cell, "a time", location)
        times.append(time / _get_units_per_second(name, cell))
    return round_span(times[0], times[1] if "end" in roles else sum(times))


def _read_pair(name: str, cell: object, settings: Annotations, location: str) -> Span:
    alternatives = list(map(parse_span, cell)) if isinstance(cell, list) else []
    pairs = [pair for pair in alternatives if pair] if all(alternatives) else []
    span = parse_span(cell)
    if settings.chunk_seconds and (span or pairs):
        first, last = span or Counter(pairs).most_common(1)[0][0]
        return round_span(first * settings.chunk_seconds, (last + 1) * settings.chunk_seconds)
    if pairs:
        raise CapmillError(
            f"{location}: the column '{name}' holds a list of pairs, not a start and an end. If "
            "each pair is one annotator's first and last 5-second chunk, as in DiDeMo, set "
            f"`columns: {{span: {name}}}` and `chunk_seconds: 5`. Otherwise give each pair its "
            f"own row, {_IGNORE_HINT}"
        )
    if span is None:
        raise _build_value_error(name, cell, "a start and an end", location)
    return round_span(*(time / _get_units_per_second(name, cell) for time in span))


def _get_units_per_second(name: str, cell: object) -> int:
    """1000 for a bare number in a column whose name states milliseconds, and otherwise 1."""
    has_suffix = _MILLISECONDS.search(normalise_column_name(name))
    is_milliseconds = has_suffix and not _FRACTION_FORMAT.search(name)
    return 1000 if is_milliseconds and not re.search("[:s]", format_cell(cell)) else 1


def _build_value_error(name: str, cell: object, expected: str, location: str) -> CapmillError:
    return CapmillError(
        f"{location}: '{format_cell(cell)[:60]}' in the column '{name}' is not {expected}. Write "
        "seconds, as in 75.5, or a clock time, as in 1:15.5, or set `segments: false` to ignore "
        "the times."
    )


def reject_unused_times(
    header: Header, sample: Sequence[Row], caption_indices: Sequence[int], location: str
) -> None:
    """Raises if a table that is read as whole videos appears to hold times."""
    for index in caption_indices:
        if any(_NESTED_TIME.search(format_cell(cell)) for cell in _get_cells(sample, index)):
            raise CapmillError(
                f"{location}: the cells of the column '{header.names[index]}' hold times. Give "
                f"each caption its own row with `start` and `end`, {_IGNORE_HINT}"
            )
    if not (indices := find_time_columns(header, sample)):
        return
    pairs = header.get_names(index for index in indices if _holds_pairs(sample, index))
    start, end, *_ = [*header.get_names(indices), "NAME"]
    setting = f'span: "{pairs[0]}"' if pairs else f'start: "{start}", end: "{end}"'
    raise CapmillError(
        f"{location}: these columns look like times, but are not read: "
        f"{', '.join(header.get_names(indices))}. To read segments, set "
        f"`columns: {{{setting}}}` in the dataset's config, {_IGNORE_HINT}"
    )


def find_time_columns(header: Header, sample: Sequence[Row]) -> list[int]:
    """The columns without another role whose names or values suggest positions in a video."""
    other_roles = [index for role, index in header.others.items() if role != "span"]
    assigned = {*header.video, *header.captions, *other_roles}
    columns, clocks, scalars = set(), set(), set()
    for index, name in enumerate(header.names):
        words = re.sub(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
        if index in assigned or _NON_TIME_WORD.search(words):
            continue
        is_named = _TIME_WORD.search(words) or header.find_columns(_TIME_NAME, [index])
        is_clock = any(_CLOCK_VALUE.search(format_cell(cell)) for cell in _get_cells(sample, index))
        if _holds_pairs(sample, index):
            if is_named or is_clock or _varies_within_video(header, sample, index):
                columns.add(index)
        elif _holds_times(sample, index):
            scalars.add(index)
            if is_clock:
                clocks.add(index)
            # A lone `segment` or `window` that holds one number is an index.
            if is_named and not header.find_columns("segments?|windows?|spans?", [index]):
                columns.add(index)
    if len(clocks) > 1:  # a single one may be a duration or an aspect ratio
        columns |= clocks
    for start, end in pairwise(sorted(scalars)):
        if end == start + 1 and _form_segments(header, sample, start, end):
            columns |= {start, end}
    return sorted(columns)


def _get_cells(sample: Sequence[Row], index: int) -> list[object]:
    return [row[index] for row in sample if parse_optional_text(row[index])]


def _holds_times(sample: Sequence[Row], index: int) -> bool:
    times = list(map(parse_seconds, _get_cells(sample, index)))
    valid_count = sum(time is not None and time < _MAX_TIME for time in times)
    return valid_count > len(times) / 2


def _holds_pairs(sample: Sequence[Row], index: int) -> bool:
    """Whether most cells hold a start and a later end, or a list of such pairs."""
    spans = [
        parse_span(cell) or (parse_span(cell[0]) if isinstance(cell, list) and cell else None)
        for cell in _get_cells(sample, index)
    ]
    return sum(span is not None and span.start < span.end for span in spans) > len(spans) / 2


def _varies_within_video(header: Header, sample: Sequence[Row], index: int) -> bool:
    values = defaultdict(set)
    for row in sample:
        values[format_cell(row[header.video[0]])].add(format_cell(row[index]))
    return any(len(distinct) > 1 for distinct in values.values())


def _form_segments(header: Header, sample: Sequence[Row], start: int, end: int) -> bool:
    """Whether two numeric columns behave as the bounds of a video's successive segments."""
    spans = [span for row in sample if (span := parse_span([row[start], row[end]]))]
    return (
        len(spans) > 1
        and all(span.start < span.end for span in spans)
        and max(span.start for span in spans) >= min(span.end for span in spans)
        and all(_varies_within_video(header, sample, index) for index in (start, end))
    )
