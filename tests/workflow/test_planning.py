"""Stage modules: their imports, their rules and their fingerprints."""

import ast
import subprocess
import sys

import pytest

from capmill.plan.fingerprint import _slice_module, hash_import_closure
from capmill.plan.graph import read_output_patterns
from capmill.plan.shipped import PACKAGE
from capmill.storage.sharding import choose_shard_count, get_shard_index

STAGES = sorted(path.stem for path in (PACKAGE / "stages").glob("[a-z]*.py"))


def test_each_stage_has_one_rule():
    patterns = read_output_patterns()
    assert sorted(patterns) == STAGES
    assert all(pattern.startswith("results/") for pattern in patterns.values())
    assert patterns["train"] == "results/{dataset}/{experiment}/seed{seed}/trained"
    assert patterns["collect"] == "results/{collection}_captions.csv"


def test_planning_imports_no_slow_package():
    modules = ", ".join(["capmill.plan.session", *(f"capmill.stages.{name}" for name in STAGES)])
    program = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "transformers", "matplotlib", "zarr", "pandas"} & set(imported)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_fingerprint_excludes_planning_code(stage):
    closure = hash_import_closure([f"capmill.stages.{stage}.run_job"])
    assert f"capmill.stages.{stage}.run_job" in closure
    assert {name for name in closure if name.startswith("capmill.plan.")} == {"capmill.plan.spec"}


def test_a_module_slice_holds_what_the_symbol_refers_to():
    module = ast.parse(
        "import a.b, c\nfrom d import e, f as g\nX, Y = 1, e\nZ: int = c\n"
        "def plan(): return Z\ndef helper(): return X, a.b\ndef run(spec: g): return helper()"
    )
    statements = {
        ast.unparse(node).partition("\n")[0] for node in _slice_module(module, "run").body
    }
    assert statements == {
        "import a.b", "from d import e", "from d import f as g", "X, Y = (1, e)",
        "def helper():", "def run(spec: g):",
    }  # fmt: skip


def test_shard_indices_and_counts_are_stable():
    """Journals are stored by shard. CRC-32's standard check value for "123456789" is 0xCBF43926."""
    assert get_shard_index("123456789", 128) == 0x26
    cases = [(0, 0), (9, 1), (9, 1.01), (9, 5), (3, 50), (10**6, 10**4)]
    assert [choose_shard_count(*case) for case in cases] == [1, 1, 2, 8, 2, 128]
