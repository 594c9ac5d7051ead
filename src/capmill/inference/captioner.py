"""Captioning video files with any model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch

from capmill.collections.journal import Journal, PendingVideos
from capmill.collections.output_file import CaptionFile, has_journal
from capmill.collections.rows import Caption, CaptionOptions, JournalRecord, merge_shots
from capmill.collections.videos import VideoFile, list_videos
from capmill.features.extractor import Extractor
from capmill.features.spec import FeatureSpec
from capmill.inference.decoding.decoder import Decoder
from capmill.inference.loader import ClipLoader
from capmill.inference.model_source import ModelSource, find_model
from capmill.inference.paragraphs import predict_paragraphs
from capmill.inference.pipeline import MAX_THREADS, predict_batches
from capmill.inference.speech import Transcriber
from capmill.inference.video_clips import split_videos, to_journal_record
from capmill.models.card import CODE_DIRECTORY, read_pooled_cards
from capmill.runtime.device import adapt_precision, select_device
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.runtime.progress import Progress
from capmill.runtime.project_code import use_code_directory
from capmill.settings.inference import ModelOptions
from capmill.settings.machine import count_usable_cores

PathLike = str | os.PathLike[str]


class Captioner:
    def __init__(
        self, source: ModelSource, device: torch.device, threads: int | None = None
    ) -> None:
        self.source = source
        self.identity, self.decoder = source.compute_identity(), Decoder.load(source, device)
        self.options, self.takes_prompt = source.options, "prompt" in source.read_card().network
        self.streams = {n: _adapt_spec(n, spec, device) for n, spec in self.decoder.streams.items()}
        # Decoding is the bottleneck of a GPU, so there it gets every core.
        cores = min(count_usable_cores(), MAX_THREADS if device.type == "cpu" else 4 * MAX_THREADS)
        self.extractor = Extractor(device, threads or cores)
        cards = read_pooled_cards(source.origin) if isinstance(source.origin, Path) else {}
        for directory, card in cards.items():
            with use_code_directory(
                directory / CODE_DIRECTORY
            ):  # a project's own backbones load from here
                for spec in card.locate_streams(directory).values() if card.project_code else ():
                    self.extractor.get_backbone(_adapt_spec("", spec, device))

    @classmethod
    def load(cls, path: PathLike | None = None, device: str = "auto", **options: Any) -> Self:
        """Load the default model, a model folder, a result file's first model, or a named model.

        `options` are the fields of `ModelOptions`, such as `prompt`, `frames` and `trust_code`.
        """
        origin = find_model(None if path is None else os.fspath(path))
        source = ModelSource(origin=origin, options=ModelOptions.from_arguments(**options))
        return cls(source, select_device(source.select_device_name(device)))

    def caption(self, videos: PathLike | Iterable[PathLike], **options: Any) -> list[Caption]:
        """Return all the captions that `stream` yields for the same arguments."""
        return list(self.stream(videos, **options))

    def stream(
        self,
        videos: PathLike | Iterable[PathLike],
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **option_values: Any,
    ) -> Iterator[Caption]:
        """Yield a caption for each video, each `every` seconds of it, or each of its `shots`.

        Directories are searched recursively. `out` is a file to write, or to resume. The other
        options are the fields of `CaptionOptions`.
        """
        options = CaptionOptions(**option_values)
        paths = [videos] if isinstance(videos, str | os.PathLike) else videos
        files = list_videos(os.fspath(path) for path in paths)
        if not out:
            return self.caption_files(files, options, None)
        captioner, matches = self, partial(has_journal, Path(out), options)
        if not overwrite and (source := self.source.match_journal(matches)) is not self.source:
            captioner = type(self)(source, self.extractor.device, self.extractor.threads)
        output = CaptionFile(Path(out), captioner.identity, options, files, overwrite)
        return captioner.caption_files(files, options, output)

    def caption_files(
        self, videos: list[VideoFile], options: CaptionOptions, output: CaptionFile | None
    ) -> Iterator[Caption]:
        categories: Sequence[str] = getattr(self.decoder.model, "categories", ())
        if options.category is not None and options.category not in categories:
            if not categories:
                raise CapmillError("This model was trained without category labels.")
            raise make_unknown_name_error("category", options.category, categories)
        if options.alternatives and self.options.detailed:
            raise CapmillError("A `detailed` caption has no `alternatives`. Choose one.")
        if output:
            generate = partial(self.generate_records, options=options, journal=output.journal)
            return output.write_captions(generate)
        records = chain.from_iterable(self.generate_records(PendingVideos(videos), options))
        return (record.caption for record in merge_shots(records, options))

    def generate_records(
        self,
        pending: PendingVideos,
        options: CaptionOptions,
        journal: Journal | None = None,
        with_thumbnails: bool = False,
    ) -> Iterator[list[JournalRecord]]:
        """Yield the records of each batch, failures included. Logs are kept beside `journal`."""
        if options.speech_context and not self.takes_prompt:
            raise CapmillError("`speech_context` needs a model that takes a prompt.")
        reply_log, speech_log = (journal.reply_log, journal.speech_log) if journal else (None, None)
        progress, needs_replies = Progress("captioning", "clips", len(pending.videos)), False
        with (
            self.decoder.model.open_session(self.options, reply_log),
            ClipLoader(self.streams, self.extractor, None, True, with_thumbnails) as loader,
        ):
            transcriber = (
                Transcriber(options, loader.workers, speech_log) if options.transcribe else None
            )
            clips = split_videos(pending.videos, options, loader, progress, transcriber)
            arguments = self.decoder, loader, clips, pending.start_index
            batches = (
                predict_paragraphs(*arguments, options.shots)
                if self.options.detailed
                else predict_batches(*arguments)
            )
            for batch in batches:
                yield (records := [to_journal_record(p, options) for p in batch])
                progress.advance(len(batch))
                # A video is retried from its first failed segment, with all that follow it.
                needs_replies |= any(r.retry and r.index + 1 < r.count for r in records)
        for path in () if needs_replies else filter(None, (reply_log, speech_log)):
            path.unlink(missing_ok=True)


def _adapt_spec(name: str, spec: FeatureSpec, device: torch.device) -> FeatureSpec:
    """The spec in a precision that `device` supports."""
    if spec.weights is None:
        raise CapmillError(
            f"This model's stream '{name}' was imported from files, so capmill cannot compute it "
            "for a new video. Train on a backbone's features to caption raw files."
        )
    return spec.model_copy(update={"precision": adapt_precision(spec.precision, device)})
