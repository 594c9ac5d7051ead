"""Assemble results/NAME_export from the encoded clips and their captions."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from capmill.collections.export.clips import encode_missing_clips
from capmill.collections.export.formats import get_table_path, write_export
from capmill.collections.output_set import publish_outputs
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input
from capmill.runtime.progress import log
from capmill.stages.cut import CutSpec, build_spec
from capmill.storage.files import PARTIAL_SUFFIX, write_record


class ExportSpec(CutSpec):
    """`out` is the summary."""

    cuts: Input[list[Path]]


def _get_directory(summary: Path) -> Path:
    return summary.parent.with_name(f"{summary.parent.name}_export")


def verify_output(summary: Path) -> None:
    for path in (directory := _get_directory(summary), get_table_path(directory)):
        path.stat()


def plan_job(plan: Plan, collection: str) -> JobDefinition:
    spec = build_spec(plan, collection)
    cuts = [
        plan.require("cut", collection=collection, shard=shard) for shard in range(len(spec.shards))
    ]
    return JobDefinition(ExportSpec(**dict(spec), cuts=cuts), costs.Cost(seconds=5 * len(cuts)))


def run_job(spec: ExportSpec) -> None:
    removed, directory = Counter[str](), _get_directory(spec.out)
    clips = spec.select_clips(removed)
    # A review that goes on during the export may restore a clip.
    errors = encode_missing_clips(clips, spec.settings.get_encoding(), 1)
    clips = [clip for clip in clips if clip.metadata["origin"] not in errors]
    removed += Counter(unreadable=len(errors))
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", directory.parent) as staging:
        write_export(Path(staging, directory.name), clips, spec.settings.format)
        publish_outputs(Path(staging), directory.parent, spec.collection, "_exported.json")
    for path in set(spec.encoded_directory.glob("*")) - {clip.encoded for clip in clips}:
        path.unlink()  # also what a killed job left unfinished
    write_record(spec.out, {"kept": len(clips), "removed": removed, "errors": errors}, indent=1)
    counts = ", ".join(f"{reason} {count:,}" for reason, count in removed.most_common())
    log.info(f"{len(clips):,} clips are in {directory}. Removed: {counts or 'none'}.")
