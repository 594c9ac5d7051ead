"""Finding the columns of a table, or the keys of JSON rows, by their names and their values."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from capmill.datasets.layouts.base import UnknownLayoutError, format_cell
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations, PredictionAnnotations

Row = Sequence[object]
_Settings = TypeVar("_Settings", bound=Annotations)

# A bare `id` or `name` is often a row number, so it has the lowest priority.
_VIDEO = (
    r"(video|clip|vid|movie|image)s?(id|name|file|filename|path|filepath)?|file(name|path)?|path",
    r"(youtube|yt)id",
    r"mediapath",
    r"id|name|key",
)
_CAPTION = r"(video|clip)?captions?(text)?\d*"
_TEXT = (
    r"(video|clip)?(sentence|description|encap|narration|text|desc|cap|sent)s?(text)?\d*"
    r"|conversations?|messages"
)
_REFERENCE = r"(reference|ref|gt|groundtruth|gold)s?(caption|sentence|text)?s?\d*"
_LABEL = r"(annotation|label|target)s?\d*"
_PREDICTION = (
    r"(model)?(pred|prediction|predicted|generated|generation|gen|hyp|hypothesis|hypotheses"
    r"|candidate|output|response)s?(caption|sentence|description|text)?s?\d*|modelcaption"
)
_ANY_CAPTION = "|".join([_CAPTION, _TEXT, _REFERENCE, _LABEL, _PREDICTION])
_NEVER_CAPTIONS = (
    r"alternatives|warnings|error|clipid|flags|duplicateof|transcript"  # of capmill's own tables
    r"|(negative)?prompts?|question|instruction"
)
_PROMPT = r"prompts?"
_NOT_TEXT = r".*(id|score|probability|prob|confidence|length|time|count)s?"
_CLOCK_FORMAT = r"h{0,2}m{0,2}ss(ms|msec|mmm|s{1,3}|f{1,3})?"  # as in "Start (mm:ss.ms)"
TIME_UNIT = rf"(time|timestamp)?(in)?(s|secs?|seconds|ms|msec|milliseconds|{_CLOCK_FORMAT})?"
_TIME_PREFIX = r"(time|timestamp|clip|segment)?"
_ROLE_PATTERNS = {
    "split": (
        r"(?!dataset(name)?$)(data|dataset)?(split|set|subset|partition|phase)(name)?",
        r"dataset(name)?",
    ),
    "group": (r"group(id)?",),
    "source": (r"source(video)?(id|url)|sourcevideo|(youtube|yt)id", r"(video|youtube)?(url|link)"),
    "category": (r"category(id)?",),
    "language": (r"language|lang",),
    "start": (rf"{_TIME_PREFIX}(start|begin){TIME_UNIT}", r"(start|begin)frame|framestart"),
    "end": (rf"{_TIME_PREFIX}(end|stop){TIME_UNIT}", r"(end|stop)frame|frame(end|stop)"),
    "duration": (rf"(duration|length){TIME_UNIT}",),
    "span": (r"segment|timestamps?|span|times?|timerange|interval", r"ts"),
    "worker": (r"workerid",),
}
_PROSE = r"[^\W\d_]\W* \W*[^\W\d_]|[^\x00-\u052f]{4}"
_LINK = re.compile(r"(\w+://|www\.)\S+")


def normalise_column_name(name: object) -> str:
    return re.sub(r"[\W_]+", "", format_cell(name).casefold())


def is_prediction_name(name: str) -> bool:
    return re.fullmatch(_PREDICTION, normalise_column_name(name)) is not None


@dataclass(frozen=True)
class Header:
    names: list[str]
    video: list[int]
    captions: list[int]  # every column whose name allows it
    others: dict[str, int]

    @property
    def is_complete(self) -> bool:
        return bool(self.video and (self.captions or "split" in self.others))

    @property
    def rank(self) -> tuple[bool, int, int]:
        """Higher for a row that is more like a header."""
        role_count = bool(self.video) + bool(self.captions) + len(self.others)
        return self.is_complete, role_count, sum(map(bool, self.names))

    def find_columns(self, pattern: str, indices: Iterable[int]) -> list[int]:
        names = ((index, normalise_column_name(self.names[index])) for index in indices)
        return [index for index, name in names if re.fullmatch(pattern, name)]

    def get_names(self, indices: Iterable[int]) -> list[str]:
        return [self.names[index] for index in indices]


def replace_columns(settings: _Settings, **columns: object) -> _Settings:
    return settings.model_copy(update={"columns": settings.columns.model_copy(update=columns)})


def match_header(cells: Row, settings: Annotations) -> Header:
    names, columns = [normalise_column_name(cell) for cell in cells], settings.columns

    def find_indices(configured: Iterable[str | None], patterns: Sequence[str]) -> list[int]:
        if required := {normalise_column_name(name) for name in configured if name}:
            matches = [index for index, name in enumerate(names) if name in required]
            return matches if required <= set(names) else []
        tiers = ([i for i, name in enumerate(names) if re.fullmatch(p, name)] for p in patterns)
        return next(filter(None, tiers), [])

    video = find_indices([columns.video], _VIDEO)
    captions = find_indices(columns.caption, [_ANY_CAPTION])
    if not (captions or columns.caption or isinstance(settings, PredictionAnnotations)):
        captions = find_indices([], [_PROMPT])
    others = {
        role: matches[0]
        for role, patterns in _ROLE_PATTERNS.items()
        if (matches := find_indices([getattr(columns, role, None)], patterns))
    }
    header = Header([format_cell(cell) for cell in cells], video, captions, others)
    return drop_segment_ids(header) if "start" in others else header


def drop_segment_ids(header: Header) -> Header:
    """Beside the recording's name, `clip_id` identifies the segment and not the video."""
    segment_ids = header.find_columns(r"clip(id|name)?", header.video)
    return replace(header, video=[i for i in header.video if i not in segment_ids] or header.video)


def select_caption_columns(
    header: Header, sample: Sequence[Row], settings: Annotations, location: str
) -> tuple[list[int], list[int]]:
    """The indices of the caption columns, and of other candidates that are ignored."""
    indices = [index for index in header.captions if not _holds_no_text(sample, index)]
    non_text = [index for index in header.captions if index not in indices]
    if non_text and (settings.columns.caption or not (indices or "split" in header.others)):
        raise CapmillError(
            f"{location}: the column '{header.names[non_text[0]]}' holds numbers, booleans or "
            f"links, not captions. {format_columns_hint(header, sample, settings)}"
        )
    if settings.columns.caption or not indices:
        return indices, []
    if header.find_columns(_PROMPT, indices) and not _are_captions(header, sample, indices[0]):
        if "split" in header.others:
            return [], []
        raise make_no_header_error(header, sample, settings, location)
    if isinstance(settings, PredictionAnnotations):
        option = settings.column_option
        return _select_prediction_column(header, indices, sample, location, option), []
    preferred = header.find_columns(f"{_CAPTION}|{_TEXT}|{_REFERENCE}", indices) or indices
    selected = header.find_columns(_CAPTION, preferred) or preferred
    # caption_1 and caption_2 belong together; text and description need not.
    names = header.get_names(selected)
    if len({normalise_column_name(name).rstrip("s0123456789") for name in names}) > 1:
        raise CapmillError(
            f"{location}: more than one column could hold the captions: {', '.join(names)}. "
            f"Choose in the dataset's config, as in `columns: {{caption: {names[0]}}}` or "
            f"`columns: {{caption: [{', '.join(names)}]}}`."
        )
    return selected, [index for index in preferred if index not in selected]


def _are_captions(header: Header, sample: Sequence[Row], index: int) -> bool:
    """False for prompts that are instructions: repeated on every row, or beside other text."""
    prompts = _get_column_values(sample, index)
    is_constant = len(prompts) > 1 and len(set(prompts)) == 1
    answers = header.find_columns(r".*(answer|completion|reply)s?\d*", range(len(header.names)))
    return not (is_constant or answers or _find_prose_columns(header, sample))


def _select_prediction_column(
    header: Header, indices: list[int], sample: Sequence[Row], location: str, option: str
) -> list[int]:
    """Raises unless one column is unambiguous: references read as predictions score perfectly."""
    hinted = header.find_columns(r".*(pred|generat|hypoth|caption).*", range(len(header.names)))
    excluded = {*header.find_columns(_NOT_TEXT, hinted), *header.video}
    named = header.find_columns(_PREDICTION, header.captions)
    prose = _find_prose_columns(header, sample)
    candidates = sorted({*indices, *named, *prose, *(set(hinted) - excluded)})
    references = header.find_columns(f"{_REFERENCE}|{_LABEL}", candidates)
    non_references = [index for index in candidates if index not in references]
    selected = header.find_columns(_PREDICTION, indices) or non_references
    if len(selected) != 1:
        reason = "more than one column could hold" if selected else "no column is named as holding"
        names = ", ".join(header.get_names(selected or candidates))
        hint = f"Choose one with {option}."
        raise CapmillError(f"{location}: {reason} the predictions: {names}. {hint}")
    return selected


def _get_column_values(sample: Sequence[Row], index: int) -> list[str]:
    return [text for row in sample if index < len(row) and (text := format_cell(row[index]))]


def _holds_no_text(sample: Sequence[Row], index: int) -> bool:
    values = _get_column_values(sample, index)
    return bool(values) and all(
        text.lower() in ("true", "false")
        or _LINK.fullmatch(text)
        or (text != "[]" and not any(map(str.isalpha, text)))
        for text in values
    )


def _find_prose_columns(header: Header, sample: Sequence[Row]) -> list[int]:
    """The unassigned columns whose values are mostly several words, or in an unspaced script."""
    columns = range(len(header.names))
    excluded = {*header.video, *header.others.values()}
    excluded.update(header.find_columns(_NEVER_CAPTIONS, columns))
    values = {i: _get_column_values(sample, i) for i in columns if i not in excluded}
    return [i for i, cells in values.items() if count_matches(_PROSE, cells) > len(cells) / 2]


def count_matches(pattern: str, cells: Iterable[str]) -> int:
    return sum(re.search(pattern, cell) is not None for cell in cells)


def format_columns_hint(header: Header, sample: Sequence[Row], settings: Annotations) -> str:
    names = [name[:40] for name in header.names]
    summary = f"Its columns are {', '.join([name for name in names if name][:12])}."
    if isinstance(settings, PredictionAnnotations):
        return f"{summary} Call the video's `video`, and choose the text's with {settings.column_option}."
    prose = _find_prose_columns(header, sample)
    non_prose = [index for index, name in enumerate(names) if name and index not in prose]
    candidates = prose or header.find_columns(_PROMPT, header.captions)
    video = names[(header.video or non_prose)[0]] if header.video or non_prose else "NAME"
    caption = names[candidates[0]] if candidates else "NAME"
    example = f"`columns: {{video: {video}, caption: {caption}}}`"
    return f"{summary} Assign their roles in the dataset's config, as in {example}."


def make_no_header_error(
    header: Header, sample: Sequence[Row], settings: Annotations, location: str
) -> UnknownLayoutError:
    if not any(header.names):
        return UnknownLayoutError(f"{location} is empty.")
    columns, hint = settings.columns, format_columns_hint(header, sample, settings)
    missing = ", ".join(columns.caption) or "caption" if header.video else columns.video or "video"
    return UnknownLayoutError(f"{location} has no header with the column '{missing}'. {hint}")
