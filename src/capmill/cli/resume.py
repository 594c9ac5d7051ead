"""capmill resume"""

import os
import sys
from pathlib import Path

from capmill.runtime.errors import CapmillError
from capmill.storage.files import remove_path
from capmill.storage.locks import find_live_run


def run(arguments: list[str]) -> None:
    if not arguments:
        raise CapmillError(
            "Give the arguments of the run that stopped, as in: capmill resume --cores 8 TARGET"
        )
    if holder := find_live_run():
        raise CapmillError(
            f"The workflow is still running here, as {holder}. Wait for it, or stop it first."
        )
    # This is all that `snakemake --unlock` does, and it needs no DAG.
    remove_path(Path(".snakemake/locks"))
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", "--rerun-incomplete", *arguments])
