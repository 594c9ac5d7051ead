"""The projects that use a cache, so that cleaning one never deletes another's entries."""

from pathlib import Path

from capmill.storage.files import compute_digest, read_record, write_record


def register_project(cache: Path) -> None:
    project, resolved = Path.cwd().resolve(), cache.resolve()
    # Relative if the cache is inside the project, so that the two can move together.
    name = str(project)
    if resolved.is_relative_to(project):
        name = "/".join([".."] * len(resolved.relative_to(project).parts))
    if not (path := cache / "projects" / f"{compute_digest(name)}.json").exists():
        write_record(path, {"project": name})


def list_other_projects(cache: Path) -> list[Path]:
    names = (read_record(path)["project"] for path in cache.glob("projects/*.json"))
    return sorted({(cache / name).resolve() for name in names} - {Path.cwd().resolve()})
