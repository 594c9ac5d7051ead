"""Caption a dataset's validation and test clips with a model directory."""

from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from capmill.datasets.corpus import Clip, read_corpus
from capmill.features.index import FeatureIndex
from capmill.features.reader import FeatureReader
from capmill.inference.caption_cache import CACHE_FILE, CachedCaptions, compute_caption_key
from capmill.inference.model_source import ModelSource
from capmill.models.card import read_card, read_pooled_cards, reject_untrusted_code
from capmill.models.outputs import Explanations, Word, read_coco_captions, write_coco_captions
from capmill.models.provenance import TrainingClips
from capmill.models.training_vectors import check_test_clips
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.numerics import compute_search_code_id
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.runtime.progress import Progress, log
from capmill.settings.experiment import Experiment, Predictions, ReusedModel
from capmill.settings.inference import ModelOptions, ServerOptions
from capmill.settings.machine import Machine
from capmill.settings.registry import get_backbone_path
from capmill.stages.gather import resolve_streams
from capmill.stages.model import compute_external_digest, locate_model

_CLIPS_WITH_GROUPS = 300  # the first clips, whose semantic groups are kept for the report
verify_output = read_coco_captions


class CaptionsSpec(Spec):
    """`out` gets the test clips' captions."""

    corpus: Input[Path]

    @property
    def validation(self) -> Path:
        return self.out.with_name("validation.json")

    @property
    def words(self) -> Path:
        return self.out.with_name("words.json")


class SearchSpec(CaptionsSpec):
    features: Input[Path]
    model: Input[Path | None]  # if the workflow builds it
    directory: Path  # wherever it comes from
    options: ModelOptions
    is_foreign: bool  # it was trained on another dataset's split
    allow_copies: bool
    allow_missing: bool

    @property
    def cache(self) -> Path:
        return self.out.with_name(CACHE_FILE)

    @property
    def reply_log(self) -> Path:
        return self.out.with_name("_replies.jsonl")


def plan_job(plan: Plan, dataset: str, experiment: str, seed: str) -> JobDefinition:
    resolved = plan.resolver.resolve_experiment(dataset, experiment)
    if isinstance(resolved, ReusedModel):
        built, directory = locate_model(plan, resolved.trained, int(seed))
        for card_directory, card in (
            read_pooled_cards(directory).items() if not (built or resolved.trust_code) else ()
        ):
            reject_untrusted_code(card, card_directory, "set `trust_code: true` in the experiment")
    else:
        built = directory = plan.require("model", dataset=dataset, experiment=experiment, seed=seed)
    stated = plan.catalogue.get_definition(experiment).stated
    options = ModelOptions(
        trust_code=bool(built) or (isinstance(resolved, ReusedModel) and resolved.trust_code),
        **{key: stated[key] for key in ServerOptions.model_fields if key in stated},
    )
    if isinstance(resolved, Experiment):
        options.check_model(resolved.model)
    settings = plan.catalogue.get_dataset(dataset)
    spec = SearchSpec(
        corpus=plan.require("corpus", dataset=dataset),
        features=plan.require("gather", dataset=dataset, experiment=experiment),
        model=built,
        directory=directory,
        is_foreign=isinstance(resolved, ReusedModel),
        options=options,
        allow_copies=settings.allow_copies,
        allow_missing=settings.allow_missing is True,
    )
    streams = [stream for stream, _ in resolve_streams(plan, dataset, experiment).values()]
    code = [get_backbone_path(stream.backbone) for stream in streams if stream.backbone]
    cost = costs.estimate_search_cost(
        resolved if isinstance(resolved, Experiment) else None,
        plan.summarise_dataset(dataset),
        streams,
    )
    cost += costs.Cost(batch_memory_mb=costs.estimate_batch_memory_mb(streams))
    return JobDefinition(spec, cost, code, compute_external_digest(built, directory))


def require_captions(plan: Plan, dataset: str, experiment: str, seed: object) -> CaptionsSpec:
    """The job that gives a run's captions: from a model directory, or from a file."""
    is_file = isinstance(plan.resolver.resolve_experiment(dataset, experiment), Predictions)
    path = plan.require(
        "predictions" if is_file else "search", dataset=dataset, experiment=experiment, seed=seed
    )
    return plan.get_spec(path, CaptionsSpec)


def run_job(spec: SearchSpec, threads: int) -> None:
    machine = Machine.from_environment()
    index, corpus = FeatureIndex.read(spec.features), read_corpus(spec.corpus)
    reader = FeatureReader(index, corpus, machine.features_directory)
    validation, test = (index.list_usable_clips(corpus, split) for split in ("val", "test"))
    trained_on = TrainingClips.from_directory(spec.directory)
    notes = trained_on.list_notes()
    if spec.is_foreign:
        trained_on.check_test_split(corpus, index, spec.directory)
        if trained_on.find_overlapping_clips(index.get_clip_metadata(corpus, "val")):
            notes.append("The model was trained on some validation clips, so none are scored.")
            validation = []
    allow_copies = spec.allow_copies or corpus.benchmark is not None
    notes += check_test_clips(spec.directory, reader, spec.is_foreign, allow_copies)
    model_digest = read_card(spec.directory).compute_digest()
    key = compute_caption_key(compute_search_code_id(), model_digest, index, [validation, test])
    if cached := CachedCaptions.find(spec.cache, key):
        log.info("These clips have been captioned before, by the same model.")
    else:
        cached, errors = _caption_clips(spec, reader, validation, test, threads)
        if errors:
            notes.append(f"{len(errors):,} clips have no caption: {format_truncated_list(errors)}.")
            if not (spec.allow_missing and cached.test):
                raise CapmillError(
                    f"{notes[-1]} Run again to retry just these, or set `allow_missing: true` for "
                    "the dataset to score the rest."
                )
        else:
            cached.model_copy(update={"key": key}).write(spec.cache)
            spec.reply_log.unlink(missing_ok=True)
    cached.explanations.model_copy(update={"notes": notes}).write(spec.words)
    write_coco_captions(spec.validation, cached.validation)
    write_coco_captions(spec.out, cached.test)


def _caption_clips(
    spec: SearchSpec, reader: FeatureReader, validation: list[Clip], test: list[Clip], threads: int
) -> tuple[CachedCaptions, list[str]]:
    """Return the captions, and a message for each clip that got none."""
    import torch

    from capmill.features.extractor import Extractor
    from capmill.inference.decoding.decoder import Decoder
    from capmill.inference.loader import ClipLoader, LoadedClip
    from capmill.inference.pipeline import predict_batches
    from capmill.runtime.device import acquire_device, retain_freed_memory

    torch.set_num_threads(threads)
    retain_freed_memory()
    source, errors = ModelSource(origin=spec.directory, options=spec.options), []
    progress = Progress("captioning", "clips", len(validation) + len(test))
    result = CachedCaptions(validation={}, test={}, explanations=Explanations(videos={}))
    spec.out.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        device_name = source.select_device_name(Machine.from_environment().device)
        decoder = Decoder.load(source, device := stack.enter_context(acquire_device(device_name)))
        streams = {name: reader.index.streams[name] for name in decoder.streams}
        stack.enter_context(decoder.model.open_session(spec.options, spec.reply_log))
        loader = stack.enter_context(ClipLoader(streams, Extractor(device, threads), reader))
        for clips, captions in ((validation, result.validation), (test, result.test)):
            batches = predict_batches(decoder, loader, map(LoadedClip, clips), 0, clips is test)
            for prediction in chain.from_iterable(batches):
                clip_id, ranking = prediction.loaded.clip.id, prediction.ranking
                progress.advance()
                if not ranking or ranking.error:
                    errors.append(f"{clip_id} {prediction.error}")
                    continue
                captions[clip_id] = ranking.best.text
                for warning in ranking.warnings:
                    log.warning(f"Warning: {clip_id}: {warning}.")
                if clips is test:
                    _add_words(result.explanations, clip_id, prediction.words, ranking.confidence)
    return result, errors


def _add_words(
    explanations: Explanations, clip_id: str, words: list[Word], confidence: float | None
) -> None:
    if len(explanations.videos) >= _CLIPS_WITH_GROUPS:
        words = [word.model_copy(update={"groups": None}) for word in words]
    explanations.videos[clip_id] = words
    if confidence is not None:
        explanations.confidence[clip_id] = round(confidence, 4)
