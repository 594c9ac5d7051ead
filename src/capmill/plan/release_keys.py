"""The code hashes of release 0.2, under which its caches and model directories are found.

That release omitted messages from the hash of a project's own files. So a match on those counts only
if the copy of the code that a model directory carries equals the project's.
"""

import ast
import json
from contextlib import suppress
from pathlib import Path

from capmill.models.card import CARD_FILE, CODE_DIRECTORY, ModelCard
from capmill.plan.fingerprint import list_package_imports
from capmill.runtime.errors import CapmillError
from capmill.runtime.project_code import find_project_files, is_project_code
from capmill.runtime.syntax_hash import MessageRemover
from capmill.storage.files import compute_digest
from capmill.storage.project_inputs import matches_project_code

# Of that release: each module's hash, the modules that all training imported, and the further ones
# that importing a module brought in. The file is frozen.
_HASHES_FILE = Path(__file__).with_name("release_0_2_hashes.json")


def compute_release_training_code(model: str) -> str:
    release = json.loads(_HASHES_FILE.read_bytes())
    own, imports = {}, [release["models"].get(model)]
    if is_project_code(model):
        own, imports = _hash_project_modules(model), list_package_imports(model)
    imported = (module for name in imports for module in release["imports"].get(name, ()))
    return compute_digest(
        {m: release["hashes"][m] for m in (*release["training"], *imported)} | own
    )[:16]


def choose_backbone_code(name: str, current_code: str) -> str:
    """The hash of release 0.2 if a finished model shows that it identified the same code."""
    release_code = compute_digest(_hash_project_modules(name))[:16]
    if release_code == current_code:
        return current_code
    runs = Path("results").glob("*/*/seed*")
    for path in (path for run in runs for path in run.rglob(CARD_FILE)):
        with suppress(CapmillError):  # skip a damaged card
            codes = {weights.code for weights in ModelCard.read(path).weights}
            if release_code in codes and matches_project_code(path.parent / CODE_DIRECTORY, name):
                return release_code
    return current_code


def _hash_project_modules(name: str) -> dict[str, str]:
    return {
        module: compute_digest(ast.unparse(MessageRemover().visit(ast.parse(path.read_bytes()))))
        for module, path in find_project_files(name).items()
    }
