"""Label Studio's JSON export: tasks, each with the results of its annotations."""

from itertools import chain
from typing import Any

from capmill.datasets.layouts.base import UnknownLayoutError, format_cell
from capmill.datasets.layouts.columns import match_header, replace_columns
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations
from capmill.storage.files import Json


def is_label_studio_export(records: list[Any]) -> bool:
    return all(
        isinstance(task, dict)
        and isinstance(task.get("data"), dict)
        and isinstance(task.get("annotations"), list)
        for task in records
    ) and any("result" in entry for task in records for entry in task["annotations"])


def convert_tasks(
    tasks: list[Json], settings: Annotations, location: str
) -> tuple[list[tuple[int, Json]], Annotations]:
    """Rows, numbered by task, with a column for each text field; and the settings to read them."""
    text_results = [_list_text_results(task) for task in tasks]
    names = {format_cell(result.get("from_name")) for result in chain(*text_results)}
    if not names:
        raise UnknownLayoutError(f"{location} is a Label Studio export with no textarea result.")
    default_name, *other_names = sorted(names - {""}) or ["caption"]
    if other_names and "" in names:
        raise CapmillError(f"{location} has several text fields, and a result with no `from_name`.")
    rows = []
    for number, (task, results) in enumerate(zip(tasks, text_results, strict=True), 1):
        task_columns = _get_task_columns(task, settings)
        rows.append((number, task_columns))
        for result in results:
            name, value = format_cell(result.get("from_name")) or default_name, result["value"]
            rows.append((number, task_columns | _get_times(value) | {name: value["text"]}))
    if not (other_names or settings.columns.caption):
        settings = replace_columns(settings, caption=(default_name,))
    return rows, settings


def _list_text_results(task: Json) -> list[Json]:
    submitted = (entry["result"] for entry in task["annotations"] if not entry.get("was_cancelled"))
    return [result for result in chain(*submitted) if result.get("type") == "textarea"]


def _get_task_columns(task: Json, settings: Annotations) -> Json:
    """The task's input data. Its texts are left out unless named, as no annotator wrote them."""
    header = match_header(list(task["data"]), settings)
    excluded = [] if settings.columns.caption else header.captions
    columns = {k: v for index, (k, v) in enumerate(task["data"].items()) if index not in excluded}
    if task.get("file_upload") and header.video == header.find_columns("id|name|key", header.video):
        is_media = not task["file_upload"].lower().endswith((".json", ".csv", ".tsv", ".txt"))
        if is_media and not settings.columns.video:
            columns["video"] = f"upload/{task['file_upload']}"
    return columns


def _get_times(value: Json) -> Json:
    """The region that a result belongs to: in seconds, or in frames on a video's timeline."""
    if ranges := value.get("ranges"):
        return {"start_frame": ranges[0]["start"], "end_frame": ranges[0]["end"]}
    return {key: value[key] for key in ("start", "end") if key in value}
