"""Hashes of code, and of the files that the config names."""

import ast
import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from functools import cache
from pathlib import Path

from capmill.plan.shipped import PACKAGE, STATE
from capmill.runtime.errors import CapmillError
from capmill.runtime.project_code import find_project_files, list_imported_names
from capmill.runtime.syntax_hash import MessageRemover, hash_tree
from capmill.storage.files import (
    compute_content_digest,
    compute_digest,
    compute_stat_digest,
    list_files_recursively,
    write_json,
)
from capmill.storage.project_inputs import find_indirect_inputs, hash_project_code

# Registry entries reach a job through its spec, so a new entry reruns nothing.
# The machine's settings and the computation of code ids change no result.
_EXCLUDED_MODULES = (
    "capmill.settings.registry",
    "capmill.settings.machine",
    "capmill.plan.numerics",
)
_STAGES = "capmill.stages"
HASH_CACHE = STATE / "hashes"


def compute_fingerprint(*modules: str) -> str:
    """Of these modules and all that they import of capmill or the project. `module:Name` is accepted."""
    own = [hash_project_code(name) for name in modules if not name.startswith("capmill.")]
    return compute_digest([hash_import_closure(modules), own])[:16]


def hash_backbone_code(name: str) -> str:
    """Feature stores and model cards hold this value, so its serialisation must stay `ast.unparse`."""
    return hash_project_code(name, lambda tree: compute_digest(ast.unparse(tree)))


def hash_nested_files(path: str) -> dict[str, str]:
    """Of the files in the subdirectories of `path`, which `content_digest` omits."""
    root = Path(path).expanduser()
    files = (file for file in list_files_recursively(root) if file.parent != root)
    return {file.relative_to(root).as_posix(): compute_content_digest(file) for file in files}


def compute_files_fingerprint(path: str | None, description: str) -> str | None:
    """Changes when a file that the config names does, or any file under such a directory."""
    if path is None:
        return None
    if not os.path.exists(expanded := os.path.expanduser(path)):
        raise CapmillError(f"{description} are not at {path}. Correct the path in config.yaml.")
    return compute_stat_digest(
        list_files_recursively(expanded) if os.path.isdir(expanded) else [expanded]
    )


def list_package_imports(name: str) -> list[str]:
    """The names in capmill that a project's own class imports, or a shipped class's own module."""
    if name.startswith("capmill."):
        return [name.partition(":")[0]]
    paths = [*find_project_files(name).values(), *find_indirect_inputs(name)]
    imports: list[str] = []
    for path in (path for path in paths if path.suffix == ".py"):
        try:
            imports += list_imported_names(ast.parse(path.read_bytes()))
        except SyntaxError as error:
            raise CapmillError(f"{path}, line {error.lineno}: {error.msg}.") from None
    return [imported for imported in imports if imported.startswith("capmill.")]


def hash_import_closure(names: Iterable[str]) -> dict[str, str]:
    """By module: the hash of each of capmill's modules that these import, directly or not.

    The wording of capmill's own logs and errors does not count.
    """
    hashes: dict[str, str] = {}
    pending = [module for name in names for module in list_package_imports(name)]
    while pending:
        name = pending.pop()
        if (
            name not in hashes
            and name not in _EXCLUDED_MODULES
            and (parsed := _parse_package_module(name))
        ):
            hashes[name], imports = parsed
            pending += imports
    return hashes


@cache
def _parse_package_module(name: str) -> tuple[str, list[str]] | None:
    """The module's hash, and the names that it imports.

    A stage is hashed by definition, as in `capmill.stages.train.run_job`, so that its planning code
    and the stages that it requires do not count.
    """
    parent, _, symbol = name.rpartition(".")
    if parent == _STAGES:
        return None
    is_definition = parent.startswith(f"{_STAGES}.")
    stem = PACKAGE.parent.joinpath(*(parent if is_definition else name).split("."))
    path = next(filter(Path.is_file, [Path(f"{stem}.py"), stem / "__init__.py"]), None)
    if path is None:
        return None
    # Parsing every module takes two seconds, so a project keeps the results.
    source = path.read_bytes()
    cache_file = (
        HASH_CACHE / hashlib.sha256(name.encode() + source + _read_hashing_code()).hexdigest()
    )
    with suppress(OSError, ValueError):
        module_hash, imports = json.loads(cache_file.read_bytes())
        return module_hash, imports
    tree = MessageRemover().visit(ast.parse(source))
    if is_definition:
        tree = _slice_module(tree, symbol)
    imports = [parent, *list_imported_names(tree, name if path.name == "__init__.py" else parent)]
    result = hash_tree(tree), [imported for imported in imports if imported.startswith("capmill.")]
    if HASH_CACHE.parent.is_dir():
        with suppress(OSError):
            write_json(cache_file, result)
    return result


@cache
def _read_hashing_code() -> bytes:
    names = "plan/fingerprint.py", "runtime/syntax_hash.py", "runtime/project_code.py"
    return hashlib.sha256(b"".join((PACKAGE / name).read_bytes() for name in names)).digest()


def _slice_module(module: ast.Module, symbol: str) -> ast.Module:
    """The top-level definitions and imports that `symbol` refers to, directly or not."""
    bindings: dict[str, ast.stmt] = {}
    for node in module.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single_import = bindings[alias.asname or alias.name.partition(".")[0]] = copy(node)
                single_import.names = [alias]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            bindings[node.name] = node
        else:
            bindings |= dict.fromkeys(_list_names(node, ast.Store), node)
    reached, pending = {}, [symbol]
    while pending:
        if (name := pending.pop()) in bindings and name not in reached:
            reached[name] = bindings[name]
            pending += _list_names(bindings[name], ast.Load)
    return ast.Module([reached[name] for name in sorted(reached)], [])


def _list_names(tree: ast.AST, context: type[ast.expr_context]) -> list[str]:
    return [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]
