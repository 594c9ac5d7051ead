"""The environment variables that the workflow's jobs inherit."""

import os
import sys

from capmill.plan.shipped import PACKAGE, STATE
from capmill.settings.machine import MACHINE_VARIABLE, Machine


def set_environment(machine: Machine, uses_conda: bool) -> None:
    os.environ[MACHINE_VARIABLE] = machine.model_dump_json()
    # So that `python` is this one, even where its environment was not activated.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.environ["PYTHONSAFEPATH"] = "1"
    if uses_conda:
        # A conda environment holds the dependencies. capmill itself is the one that planned.
        link = (STATE / "path/capmill").absolute()
        if link.resolve() != PACKAGE.resolve():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(PACKAGE)
        os.environ["CAPMILL_PATH"] = str(link.parent)
