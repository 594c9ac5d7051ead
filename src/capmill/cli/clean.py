"""capmill clean"""

import os
from contextlib import suppress
from pathlib import Path

from capmill.collections.removed_videos import find_absent_videos
from capmill.plan.garbage_collection import find_unreachable_files
from capmill.plan.graph import Plan
from capmill.runtime.errors import CapmillError, escape_control_characters, format_truncated_list
from capmill.runtime.progress import format_size
from capmill.settings.config import load_project_config
from capmill.storage.locks import find_live_run
from capmill.storage.projects import list_other_projects


def run(delete: bool, shared: bool, configfile: Path | None) -> None:
    if not Path("config.yaml").exists() and configfile is None:
        raise CapmillError("There is no config.yaml here. Run this in the project's directory.")
    plan = Plan(load_project_config(configfile))
    others = list_other_projects(plan.config.machine.cache_directory)
    if delete:
        _reject_live_runs([Path.cwd(), *(others if shared else ())])
    if others and not shared:
        print(
            f"The cache is left alone, because {', '.join(map(str, others))} also used it. See --shared."
        )
    try:
        found = find_unreachable_files(plan, with_cache=shared or not others)
    except CapmillError as error:
        raise CapmillError(
            f"{error}\nNothing is removed until all of the config resolves."
        ) from None
    total = 0
    for label, files in found.items():
        count = sum(file.stat().st_size for file in files)
        total += count
        print(f"{format_size(count):>10}  {label} ({len(files):,} files)")
        for file in files if delete else ():
            file.unlink()
            with suppress(OSError):  # stops at the first directory that still holds anything
                for directory in file.parents[:3]:
                    directory.rmdir()
    for collection in plan.config.collections if shared or not others else ():
        total += _clean_journals(plan, collection, delete)
    hint = " `capmill clean --delete` removes it." if total else ""
    print(
        f"Removed {format_size(total)}."
        if delete
        else f"{format_size(total)} is no longer reached.{hint}"
    )


def _clean_journals(plan: Plan, collection: str, delete: bool) -> int:
    """Report, and with `delete` purge, the entries of removed videos. Return their size in bytes."""
    root = os.path.expanduser(plan.config.collections[collection].videos)
    found = list(find_absent_videos(plan.config.machine.cache_directory, collection, root))
    byte_count = sum(absent.count_bytes() for absent in found)
    if removed := {name for absent in found for name in absent.removed}:
        label = f"captions and thumbnails of videos removed from '{collection}'"
        print(f"{format_size(byte_count):>10}  {label} ({len(removed):,} videos)")
    if unreachable := sorted({path for absent in found for path in absent.unreachable_directories}):
        print(
            f"The captions of absent videos in {escape_control_characters(format_truncated_list(unreachable))} are kept, because "
            "an empty or unmounted directory may be an unplugged disk."
        )
    for absent in found:
        if delete and absent.removed:
            absent.purge()
    return byte_count


def _reject_live_runs(projects: list[Path]) -> None:
    for project in projects:
        if holder := find_live_run(project):
            raise CapmillError(
                f"The workflow is running in {project}, as {holder}. Wait for it, or stop it first."
            )
