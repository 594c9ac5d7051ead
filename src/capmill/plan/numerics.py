"""The part of a training key or a caption key that stands for code.

numerics.json declares, for each shipped model and for `search`, a version of its numerics and the
fingerprint of the code that has them. The key holds the version, so a release that only moves or
renames code recomputes nothing. Code that differs from the declared fingerprint adds its own.
"""

import json
from functools import cache
from pathlib import Path

from capmill.plan.fingerprint import hash_import_closure
from capmill.plan.release_keys import compute_release_training_code
from capmill.runtime.project_code import is_project_code
from capmill.settings.registry import (
    BACKBONES,
    MODELS,
    get_backbone_path,
    get_model_path,
    load_settings_class,
)
from capmill.storage.files import Json, compute_digest
from capmill.storage.project_inputs import hash_project_code

NUMERICS_FILE = Path(__file__).with_name("numerics.json")
RELEASE_VERSION = "1"  # of every entry, in release 0.2
_TRAINING_MODULE = "capmill.training.job"
_BASE = "base"  # the entry for what every model of a project's own builds on


@cache
def _hash_training_closures() -> dict[str, dict[str, str]]:
    """By entry of numerics.json: the hash of each module that training imports."""
    paths = {name: get_model_path(name) for name in MODELS if load_settings_class(name).trainable}
    paths[_BASE] = "capmill.models.word_level"
    return {name: hash_import_closure([_TRAINING_MODULE, path]) for name, path in paths.items()}


def _hash_search_closure() -> dict[str, str]:
    paths = [*map(get_model_path, MODELS), *map(get_backbone_path, BACKBONES)]
    return hash_import_closure(["capmill.stages.search.run_job", *paths])


def compute_fingerprints() -> dict[str, str]:
    closures = _hash_training_closures() | {"search": _hash_search_closure()}
    return {name: compute_digest(hashes)[:16] for name, hashes in closures.items()}


def read_declared_numerics() -> dict[str, Json]:
    return json.loads(NUMERICS_FILE.read_bytes())


def _get_version(name: str, closure: dict[str, str]) -> str:
    entry, actual = read_declared_numerics().get(name, {}), compute_digest(closure)[:16]
    return f"{entry.get('version')}" + ("" if entry.get("fingerprint") == actual else f"+{actual}")


def compute_search_code_id() -> str:
    return _get_version("search", _hash_search_closure())


def compute_code_ids(model: str) -> tuple[str, str | None]:
    """The code's part of the key, and what release 0.2 had in its place if the numerics are equal."""
    entries, undeclared = _select_entries(model)
    versions = {name: _get_version(name, _hash_training_closures()[name]) for name in entries}
    own = hash_project_code(model) if is_project_code(model) else None
    is_as_released = not undeclared and set(versions.values()) == {RELEASE_VERSION}
    release_code = compute_release_training_code(model) if is_as_released else None
    return compute_digest([versions, undeclared, own])[:16], release_code


def _select_entries(model: str) -> tuple[list[str], dict[str, str]]:
    """The entries that cover the modules that `model` imports, and the hashes of any left over."""
    if not is_project_code(model):
        return [model], {}
    closures, uncovered = _hash_training_closures(), hash_import_closure([model])
    subclassed = [name for name in MODELS if get_model_path(name).partition(":")[0] in uncovered]
    entries = []
    for name in dict.fromkeys([_BASE, *subclassed, *closures]):
        if name == _BASE or closures.get(name, {}).keys() & uncovered.keys():
            entries.append(name)
            uncovered = {
                key: value for key, value in uncovered.items() if key not in closures[name]
            }
    return entries, uncovered
