"""Join a collection's shards into its table, its subtitles, its page and its search index."""

import os
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from capmill.collections.corrections_file import CorrectionsFile
from capmill.collections.duplicates import find_duplicates
from capmill.collections.final_rows import Duplicates, FinalRows
from capmill.collections.index_file import get_index_path, write_index
from capmill.collections.output_set import publish_outputs
from capmill.collections.rows import CaptionOptions
from capmill.collections.shards import ShardRows
from capmill.collections.subtitle_names import SUBTITLE_EXTENSIONS, assign_subtitle_stems
from capmill.collections.transcripts import build_cues
from capmill.collections.writers import write_captions
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan, verify_not_empty
from capmill.plan.shipped import PACKAGE
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import format_truncated_list
from capmill.runtime.progress import log
from capmill.stages.caption import define_shard_jobs, get_caption_options
from capmill.storage.files import PARTIAL_SUFFIX, compute_content_digest


class CollectSpec(Spec):
    """`out` is the table."""

    shards: Input[list[Path]]
    collection: str
    videos: str
    options: CaptionOptions


def verify_output(table: Path) -> None:
    collection = table.stem.removesuffix("_captions")
    for path in (table, get_index_path(collection), Duplicates.get_path(collection)):
        verify_not_empty(path)


def plan_job(plan: Plan, collection: str) -> JobDefinition:
    shards = [
        plan.add("caption", definition, collection=collection, shard=shard)
        for shard, definition in enumerate(define_shard_jobs(plan, collection))
    ]
    settings = plan.config.collections[collection]
    spec = CollectSpec(
        shards=shards,
        collection=collection,
        videos=os.path.expanduser(settings.videos),
        options=get_caption_options(settings),
    )
    templates = [
        compute_content_digest(PACKAGE / name / "templates") for name in ("collections", "text")
    ]
    watched = [templates, CorrectionsFile(collection).get_version()]
    return JobDefinition(spec, costs.Cost(seconds=4 * len(shards)), watched=watched)


def run_job(spec: CollectSpec) -> None:
    from capmill.collections.page import write_page

    shards, corrections_file = ShardRows(spec.shards), CorrectionsFile(spec.collection)
    corrections, originals = corrections_file.read_corrections(), find_duplicates(shards)
    rows = FinalRows(shards, originals, corrections, spec.options)
    page, results = spec.out.with_suffix(".html"), spec.out.parent
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", results) as temporary:
        staging = Path(temporary)
        if spec.options.is_segmented or spec.options.transcribe:
            _write_subtitles(staging / spec.collection, rows)
        # One pass keeps the rows without their thumbnails and embeddings.
        captions = [record.caption for record in rows]
        for path in (spec.out.with_suffix(".jsonl"), spec.out):
            write_captions(staging / path.name, captions, spec.options)
        thumbnails = (record.thumbnail for record in rows)
        write_page(
            page,
            spec.collection,
            spec.videos,
            captions,
            thumbnails,
            spec.options,
            staging / page.name,
        )
        (results / spec.collection / "subtitles").mkdir(exist_ok=True)
        publish_outputs(staging, results, spec.collection, "_outputs.json")
    write_index(get_index_path(spec.collection), FinalRows(shards, originals), spec.options)
    Duplicates(originals=originals).write(Duplicates.get_path(spec.collection))
    shards.drop_superseded_shards()
    count = sum(caption.caption is not None for caption in captions)
    log.info(f"{count:,} captions are in {spec.out}. Browse them in {page}.")
    if failed := [caption.video for caption in captions if caption.error]:
        log.warning(
            f"Warning: {len(failed):,} could not be read, and the column `error` says why: "
            f"{format_truncated_list(dict.fromkeys(failed))}."
        )
    if unmatched := sorted(corrections.by_id.keys() - rows.applied_ids):
        log.warning(
            f"Warning: {len(unmatched):,} rows of {corrections_file.path} match no clip, and are "
            f"kept: {format_truncated_list(unmatched)}."
        )


def _write_subtitles(directory: Path, rows: FinalRows) -> None:
    stems = assign_subtitle_stems(
        [name for name, _ in groupby(r.caption.video for r in rows.records)]
    )
    for name, group in groupby(rows, lambda record: record.caption.video):
        records = list(group)
        captions = [r.caption for r in records if r.caption.caption and rows.options.is_segmented]
        for kind, cues in {"subtitles": captions, "transcripts": list(build_cues(records))}.items():
            for extension in SUBTITLE_EXTENSIONS if cues else ():
                write_captions(directory / kind / f"{stems[name]}{extension}", cues, rows.options)
