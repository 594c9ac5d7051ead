"""capmill caption"""

import gc
import json
import os
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from capmill.collections.output_file import CaptionFile, has_journal
from capmill.collections.rows import Caption, CaptionOptions
from capmill.collections.videos import list_videos
from capmill.collections.writers import to_json_row
from capmill.inference.model_source import ModelSource, find_model, is_model_name
from capmill.runtime.errors import CapmillError, escape_control_characters
from capmill.runtime.program import defer_garbage_collection
from capmill.runtime.progress import log
from capmill.settings.inference import ModelOptions


def run(
    names: list[str], out: Path | None, overwrite: bool, device: str, as_json: bool, **flags: Any
) -> int:
    overrides = {key: flags.pop(key) for key in ModelOptions.model_fields}
    options = CaptionOptions(**flags)
    name = names[0] if is_model_name(names[0]) else None
    videos = list_videos(read_paths(names if name is None else names[1:]))
    if not videos:
        raise CapmillError("Name at least one video or directory to caption.")
    # A missing path may be a mistyped model name, so do not fall back to the pretrained model.
    if name is None and (missing := next((v for v in videos if v.version is None), None)):
        hint = " It is not a model either." if missing.path == names[0] else ""
        raise CapmillError(f"{missing.name} {missing.error_message}.{hint}")
    source = ModelSource(origin=find_model(name), options=ModelOptions.from_arguments(**overrides))
    if out and not overwrite:
        source = source.match_journal(partial(has_journal, out, options))
    identity = source.compute_identity()
    file = CaptionFile(out, identity, options, videos, overwrite) if out else None

    with defer_garbage_collection():
        from capmill.inference.captioner import Captioner
        from capmill.runtime.device import retain_freed_memory, select_device

        retain_freed_memory()
        captioner = Captioner(source, select_device(source.select_device_name(device)))
    counts = Counter[bool]()  # by success
    captions = _report_failures(captioner.caption_files(videos, options, file), counts)
    if as_json:
        _print_json(captions, options)
    else:
        for caption in captions:
            if not out:
                print(format_row(caption, options), flush=True)
    if out:
        log.info(f"{out} is complete: {counts[True]:,} captioned, {counts[False]:,} failed.")
    gc.freeze()
    return int(counts[False] > 0)


def read_paths(names: Iterable[str]) -> Iterator[str]:
    """Expand `-` to the paths on standard input, separated by newlines or NUL characters."""
    for name in names:
        if name == "-":
            text = os.fsdecode(sys.stdin.buffer.read()).removeprefix("\ufeff")
            yield from filter(str.strip, re.split("\0" if "\0" in text else "[\r\n]", text))
        else:
            yield name


def _report_failures(captions: Iterable[Caption], counts: Counter[bool]) -> Iterator[Caption]:
    """Log warnings and errors, and yield the successful captions."""
    last_warning = None
    for caption in captions:
        if caption.warnings and last_warning != (last_warning := (caption.video, caption.warnings)):
            log.warning(f"Warning: {caption.video}: {'; '.join(caption.warnings)}.")
        counts[not caption.error] += 1
        if caption.error:
            span = f" from {caption.start:g} s to {caption.end:g} s" if caption.end else ""
            log.error(f"Failed: {caption.video}{span} {caption.error}.")
        else:
            yield caption


def escape_field(text: str | None) -> str:
    return escape_control_characters(re.sub("[\t\n]", " ", text or ""))


def format_row(caption: Caption, options: CaptionOptions) -> str:
    span = f"\t{caption.start:.1f}\t{caption.end:.1f}" if options.is_segmented else ""
    suffix = "".join(f"\n\tor: {escape_field(other.caption)}" for other in caption.alternatives)
    if caption.transcript:
        suffix += f"\n\tspeech: {escape_field(caption.transcript)}"
    text = escape_field(caption.caption) or "".join(f"[{flag}]" for flag in caption.flags[:1])
    return f"{escape_field(caption.video)}{span}\t{text}{suffix}"


def _print_json(captions: Iterable[Caption], options: CaptionOptions) -> None:
    """Stream a JSON array, and close it in any case, so that it is valid after Ctrl-C."""
    last = ""  # buffered until it is known whether a comma follows
    print("[", flush=True)
    try:
        for caption in captions:
            row = json.dumps(to_json_row(caption, options), indent=1)
            ready, last = last, textwrap.indent(row, " ")
            if ready:
                print(f"{ready},", flush=True)
    finally:
        print(f"{last}\n]", flush=True)
