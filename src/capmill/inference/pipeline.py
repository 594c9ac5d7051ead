"""The inference pipeline of datasets, collections, `capmill caption` and `Captioner`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic

from capmill.inference.decoding.decoder import Decoder, RankedCandidates
from capmill.inference.loader import AnyClip, ClipLoader, LoadedClip
from capmill.models.outputs import Word
from capmill.runtime.device import use_thread_count
from capmill.runtime.prefetch import group_batches, prefetch_map

MAX_THREADS = 8  # concurrent batches on a CPU, each with its own activations


@dataclass(frozen=True)
class Prediction(Generic[AnyClip]):
    loaded: LoadedClip[AnyClip]
    ranking: RankedCandidates | None  # None if the clip is blank or could not be loaded
    words: list[Word] = field(default_factory=list)  # of the best candidate, if requested

    @property
    def error(self) -> str | None:
        if self.loaded.error:
            return str(self.loaded.error)
        return self.ranking.error if self.ranking else None


def predict_batches(
    decoder: Decoder,
    loader: ClipLoader,
    clips: Iterable[LoadedClip[AnyClip]],
    start_index: int = 0,
    explain: bool = False,
) -> Iterator[list[Prediction[AnyClip]]]:
    """Yield each batch's predictions, in order. `start_index` counts an earlier run's clips."""
    batches = group_batches(clips, choose_batch_size(decoder, loader), start_index)
    return predict_groups(decoder, loader, batches, explain)


def predict_groups(
    decoder: Decoder,
    loader: ClipLoader,
    groups: Iterable[Sequence[LoadedClip[AnyClip]]],
    explain: bool = False,
) -> Iterator[list[Prediction[AnyClip]]]:
    """Yield the predictions of batches that the caller has formed."""

    def predict_batch(batch: list[LoadedClip[AnyClip]]) -> list[Prediction[AnyClip]]:
        features = [item.features for item in batch if item.features]
        rankings = decoder(features) if features else []
        words = decoder.explain(features, rankings) if explain and features else [[]] * len(batch)
        results = zip(rankings, words, strict=False)
        return [Prediction(x, *next(results)) if x.features else Prediction(x, None) for x in batch]

    concurrency = _choose_concurrency(decoder, loader)
    with use_thread_count(1):
        batches = loader.load_batches(groups)
        # The first batch with features runs alone, so that lazy initialisation happens once.
        for batch in batches:
            yield predict_batch(batch)
            if concurrency > 1 and any(item.features for item in batch):
                yield from prefetch_map(predict_batch, batches, concurrency, 2 * concurrency)


def choose_batch_size(decoder: Decoder, loader: ClipLoader) -> int:
    """Samples saturate a CPU by themselves, and smaller batches balance the threads better."""
    is_local_cpu = loader.extractor.device.type == "cpu" and not decoder.model.concurrency
    batch_size = decoder.model.batch_size
    return min(2, batch_size) if is_local_cpu and decoder.settings.samples else batch_size


def _choose_concurrency(decoder: Decoder, loader: ClipLoader) -> int:
    """The number of concurrent batches. Each uses one CPU thread."""
    extractor = loader.extractor
    local_count = min(extractor.threads, MAX_THREADS) if extractor.device.type == "cpu" else 1
    return (decoder.model.concurrency or local_count) if decoder.is_thread_safe else 1
