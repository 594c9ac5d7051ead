"""Where the Snakefile, its rules and the starting config are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
STATE = Path(".snakemake/capmill")  # planning's files in a project


def project_files() -> Path:
    """Inside the package if it came as a wheel, and otherwise the clone's root."""
    return PACKAGE / "_project" if (PACKAGE / "_project").is_dir() else PACKAGE.parents[1]
