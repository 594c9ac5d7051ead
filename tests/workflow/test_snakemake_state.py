"""Fails when Snakemake changes an undocumented interface that capmill uses."""

import json

from projects import Project

SNAKEFILE = """
import json
from capmill.plan.snakemake_state import SnakemakeState

state = SnakemakeState(workflow)

def force_b(wildcards):
    state.force_output("b")
    return ["b", "c"]

onstart:
    flags = [state.is_main_process, state.is_dry_run, state.uses_conda, state.is_remote()]
    values = [flags, state.get_core_count(), state.list_targets(), state.list_pending_outputs()]
    with open("state.json", "w") as file:
        json.dump(values, file)

rule first:
    input: force_b
    output: "a"
    resources: name_length=lambda wildcards, rulename: len(rulename)
    shell: "echo {resources.name_length} > {output}"

rule second:
    output: "{name,[bc]}"
    shell: "touch {output}"
"""


def test_the_state_matches_the_command_line_and_the_dag(tmp_path):
    for name, text in {"Snakefile": SNAKEFILE, "b": "", "c": ""}.items():
        (tmp_path / name).write_text(text)
    Project(tmp_path).run("a")
    expected = [[True, False, False, False], 1, ["a"], {"a": False, "b": True}]
    assert json.loads((tmp_path / "state.json").read_text()) == expected
    assert (tmp_path / "a").read_text() == "5\n"
