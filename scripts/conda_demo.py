"""Run the demo with each job in the conda environment of envs/. Needs `conda` on the PATH.

python scripts/conda_demo.py [cpu|auto]: with `auto`, the heavy jobs use envs/gpu.yaml.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from demo_project import SNAKEMAKE, TARGET, make_project, read_outcome

with tempfile.TemporaryDirectory() as temporary:
    directory = make_project(Path(temporary), {"machine": {"device": (sys.argv[1:] or ["cpu"])[0]}})
    subprocess.run(
        [*SNAKEMAKE, "--cores", "2", "--sdm", "conda", "--", TARGET], cwd=directory, check=True
    )
    print(read_outcome(directory)[0])
