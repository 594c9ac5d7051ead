"""A user's own models and backbones: classes in the project directory, named as `my_file:MyClass`."""

import ast
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from capmill.runtime.errors import CapmillError

_root = ContextVar("root", default=Path())
_imported: dict[str, bytes] = {}  # the source of each module, as it was when it was imported


def is_project_code(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def get_code_root() -> Path:
    return _root.get()


@contextmanager
def use_code_directory(directory: Path) -> Iterator[None]:
    """Resolve classes in `directory`, such as a model's copy of the code, and not the project."""
    token = _root.set(directory)
    try:
        yield
    finally:
        _root.reset(token)


def list_imported_names(tree: ast.AST, package: str = "") -> Iterator[str]:
    """Every dotted name that a module imports. Some are modules, and some are their attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [parent, node.module]))
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def find_project_files(name: str) -> dict[str, Path]:
    """By module: the file that holds this class, and the project's other files that it imports."""
    module, files = name.partition(":")[0], {}
    if _find_module_file(module) is None:
        file_name = module.replace(".", "/") + ".py"
        raise CapmillError(f"'{name}' needs the file {file_name} in {_root.get().resolve()}.")
    pending = [module]
    while pending:
        module = pending.pop()
        if module and module not in files and (path := _find_module_file(module)):
            files[module], parent = path, module.rpartition(".")[0]
            package = module if path.name == "__init__.py" else parent
            try:
                pending += [parent, *list_imported_names(ast.parse(path.read_bytes()), package)]
            except SyntaxError as error:
                raise CapmillError(f"{path}, line {error.lineno}: {error.msg}.") from None
    return files


def _find_module_file(module: str) -> Path | None:
    stem = _root.get().joinpath(*module.split("."))
    return next(filter(Path.is_file, [Path(f"{stem}.py"), stem / "__init__.py"]), None)


def load_class(name: str, having: str | None = None) -> Any:
    """Import the class `name`, which executes its file. Call it only for code the user trusts."""
    module, _, attribute = name.partition(":")
    files = find_project_files(name)
    sources = {key: path.read_bytes() for key, path in files.items()}
    if any(_imported.get(key, source) != source for key, source in sources.items()):
        for key in sources:  # modules of the same names from another directory
            sys.modules.pop(key, None)
    _imported.update(sources)
    # Last on the path, so that a file called types.py shadows no module.
    sys.path.append(str(_root.get().resolve()))
    dont_write_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        invalidate_caches()
        # Import all while the root is on sys.path: a method may import one of them lazily.
        imported, *_ = [import_module(key) for key in files]
    except Exception as error:  # the user's code may raise anything
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{error!r} at {frame.filename}:{frame.lineno}"
        raise CapmillError(f"{files[module]} could not be imported: {cause}.") from error
    finally:
        sys.path.pop()
        sys.dont_write_bytecode = dont_write_bytecode
    loaded_class = getattr(imported, attribute, None)
    if not isinstance(loaded_class, type):
        raise CapmillError(
            f"There is no class {attribute} in {getattr(imported, '__file__', module)}. If that is "
            "not your file, give yours a name that no installed module has."
        )
    if having and not hasattr(loaded_class, having):
        raise CapmillError(f"{name} has no `{having}`. Subclass one of capmill's models.")
    return loaded_class
