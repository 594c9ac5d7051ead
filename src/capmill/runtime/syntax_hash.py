"""Hashes of syntax trees. Comments, docstrings, layout and the names of local variables do not count.

The serialisation omits empty fields, so a hash is the same on every supported Python.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)
_CAPTURES = (ast.ExceptHandler, ast.MatchAs, ast.MatchStar)  # these bind their field `name`
_REFLECTION = {"locals", "vars", "eval", "exec"}  # these read local variables by name


class DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


class MessageRemover(DocstringRemover):
    """Also removes calls on `log` and `progress`, and the positional arguments of exceptions."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        callee = ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else ""
        return None if callee.startswith(("log.", "progress.")) else super().visit_Expr(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call):
            node.exc.args = []
        return node


def hash_tree(tree: ast.AST) -> str:
    return hashlib.sha256(_serialize_node(tree, {}, 0).encode()).hexdigest()[:32]


def _serialize_node(node: object, aliases: dict[str, str], depth: int) -> str:
    """`aliases` maps each visible local variable to a label made of its scope's depth and its index."""
    if isinstance(node, list):
        return f"[{','.join(_serialize_node(item, aliases, depth) for item in node)}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, _SCOPES):
        aliases, depth = aliases | _label_local_variables(node, depth), depth + 1
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.Name):
        fields["id"] = aliases.get(node.id, node.id)
    elif isinstance(node, _CAPTURES) and node.name:
        fields["name"] = aliases.get(node.name, node.name)
    elif isinstance(node, ast.Nonlocal):
        fields["names"] = [aliases.get(name, name) for name in node.names]
    elif isinstance(node, ast.JoinedStr):  # some parsers add empty strings
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    serialized = (
        f"{name}={_serialize_node(value, aliases, depth)}"
        for name, value in fields.items()
        if value is not None and value != []
    )
    return f"{type(node).__name__}({','.join(serialized)})"


def _label_local_variables(scope: ast.AST, depth: int) -> dict[str, str]:
    """Parameters and class attributes keep their names, because other code refers to them."""
    assigned: list[str] = []
    reserved: set[str] = set()
    nonlocal_names: set[str] = set()
    keeps_names = isinstance(scope, ast.ClassDef)
    for node in _walk_scope(ast.iter_child_nodes(scope)):
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                assigned.append(node.id)
            keeps_names |= node.id in _REFLECTION
        elif isinstance(node, _CAPTURES) and node.name:
            assigned.append(node.name)
        elif isinstance(node, ast.arg):
            reserved.add(node.arg)
        elif isinstance(node, ast.alias):
            reserved.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            reserved.add(node.name)
        elif isinstance(node, ast.Global):
            reserved.update(node.names)
        elif isinstance(node, ast.Nonlocal):
            nonlocal_names.update(node.names)
    names = dict.fromkeys(name for name in assigned if name not in nonlocal_names)
    labels = {name: name if keeps_names else f"{depth}.{index}" for index, name in enumerate(names)}
    return labels | {name: name for name in reserved}


def _walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Depth first, without entering nested scopes."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from _walk_scope(ast.iter_child_nodes(node))
