"""capmill init"""

import shutil
from pathlib import Path

from capmill.plan.shipped import project_files

_SNAKEFILE = """\
# The rules come from the installed capmill, so they are upgraded with it.
from capmill.plan.shipped import project_files

workflow.include(project_files() / "Snakefile", overwrite_default_target=True)
"""
_GITIGNORE = ".snakemake/\ncache/\ndata/\nresults/\n"


def run(directory: Path) -> None:
    source = project_files()
    profiles = [*source.glob("profiles/*/*"), *source.glob("workflow/profiles/*/*")]
    texts = {"Snakefile": _SNAKEFILE, ".gitignore": _GITIGNORE}
    for name in [*texts, "config.yaml", *(str(path.relative_to(source)) for path in profiles)]:
        target = directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            differs = "profiles/" in name and target.read_bytes() != (source / name).read_bytes()
            note = f", which differs from {source / name}" if differs else ""
            print(f"Kept your {target}{note}")
        elif name in texts:
            target.write_text(texts[name])
        else:
            shutil.copyfile(source / name, target)
    print(f"{directory} is ready. Add your dataset to its config.yaml, or try this there:")
    print("  snakemake --cores 8 results/demo_rsfd.json")
    print(f"The manual is in {source / 'docs'}")
