"""The files that a project's own class depends on, beyond the modules that it imports directly.

String literals lead to them: one that names a file is a data file, and one that names a directory
is searched for further files and for imported modules, as after `sys.path.insert`.
"""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from capmill.runtime.progress import log
from capmill.runtime.project_code import (
    find_project_files,
    get_code_root,
    is_project_code,
    list_imported_names,
    use_code_directory,
)
from capmill.runtime.syntax_hash import DocstringRemover, hash_tree
from capmill.storage.files import compute_content_digest, compute_digest

_WRITER_NAME = re.compile(r"write.*|save.*|to_\w+|touch|tofile|mkdir|FileHandler|basicConfig")
_WRITE_MODE = re.compile(r"[wax][bt+]*")

_on_read: ContextVar[Callable[[str], None] | None] = ContextVar("on_read", default=None)


def hash_project_code(name: str, hash_module: Callable[[ast.AST], str] = hash_tree) -> str:
    """Hash the code and data files of the class `name`, ignoring comments and docstrings."""
    root = get_code_root()
    files, hashes = find_project_files(name), {}
    for path in find_indirect_inputs(name):
        files[os.path.relpath(path, root) if path.is_relative_to(root) else str(path)] = path
    for key, path in files.items():
        is_code = path.suffix == ".py"
        hashes[key] = hash_module(_parse_module(path)) if is_code else compute_content_digest(path)
    return compute_digest(hashes)[:16]


def matches_project_code(code_directory: Path, name: str) -> bool:
    """Whether a copy of the class `name` equals the project's. True for a shipped class."""
    if not is_project_code(name):
        return True
    expected = hash_project_code(name)
    with use_code_directory(code_directory):
        return hash_project_code(name) == expected


def find_indirect_inputs(name: str) -> list[Path]:
    modules = list(find_project_files(name).values())
    direct, visited = set(modules), set(modules)
    directories = {get_code_root()}
    literals: set[str] = set()
    imports: set[str] = set()
    files: set[Path] = set()
    while modules:
        for module in modules:
            tree = _parse_module(module)
            directories.add(module.parent)
            literals.update(_find_path_literals(tree))
            imports.update(item.strip(".").replace(".", "/") for item in list_imported_names(tree))
        for _ in range(2):  # as in `root / "assets" / "v1" / "scale.npy"`
            directories |= set(filter(os.path.isdir, _join_paths(directories, literals)))
        sources = {stem + end for stem in imports if stem for end in (".py", "/__init__.py")}
        files |= set(filter(os.path.isfile, _join_paths(directories, literals | sources)))
        modules = [path for path in files - visited if path.suffix == ".py"]
        visited.update(modules)
    return sorted(files - direct)


def _join_paths(directories: set[Path], names: set[str]) -> set[Path]:
    pairs = product(directories, map(os.path.expanduser, names))
    return {Path(os.path.normpath(directory / name)) for directory, name in pairs}


def _parse_module(path: Path) -> ast.AST:
    try:
        return DocstringRemover().visit(ast.parse(path.read_bytes()))
    except SyntaxError:  # importing the module reports the line
        return ast.Constant(path.read_bytes())


def _find_path_literals(node: ast.AST) -> Iterator[str]:
    """Skips calls that write: a file that the code appends to would change the key on every run."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        if node.value.strip("./~") and node.value.isprintable():
            yield node.value
    elif not (isinstance(node, ast.Call) and _is_write_call(node)):
        for child in ast.iter_child_nodes(node):
            yield from _find_path_literals(child)


def _is_write_call(call: ast.Call) -> bool:
    callee = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if callee != "open":
        return _WRITER_NAME.fullmatch(callee) is not None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    constants = (node.value for node in arguments if isinstance(node, ast.Constant))
    return any(_WRITE_MODE.fullmatch(str(value)) for value in constants)


class InputMonitor:
    """Warns once for each file in the project that the class `name` reads and its key lacks."""

    def __init__(self, name: str, weights_path: str | None) -> None:
        inputs = [*find_project_files(name).values(), *find_indirect_inputs(name)]
        self._name, self._root = name, get_code_root().resolve()
        self._known_paths = {path.resolve() for path in inputs}
        libraries = (sys.prefix, sys.base_prefix, Path(__file__).parent, weights_path)
        self._exempt_directories = [Path(path).resolve() for path in libraries if path]

    @contextmanager
    def watch_reads(self) -> Iterator[None]:
        _install_audit_hook()
        token = _on_read.set(self._check_path)
        try:
            yield
        finally:
            _on_read.reset(token)

    def _check_path(self, opened_path: str) -> None:
        path = Path(opened_path).resolve()
        if path in self._known_paths or path.suffix == ".pyc" or not os.path.isfile(path):
            return
        self._known_paths.add(path)
        is_exempt = any(map(path.is_relative_to, self._exempt_directories))
        if path.is_relative_to(self._root) and not is_exempt:
            log.warning(
                f"Warning: {self._name} reads {path}, which is not in the key of its features, so "
                "editing that file does not recompute them. Write its path as one string literal "
                "in the code, or name it under `weights`."
            )


@cache
def _install_audit_hook() -> None:
    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (on_read := _on_read.get()):
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                on_read(os.fsdecode(path))

    sys.addaudithook(handle_event)
