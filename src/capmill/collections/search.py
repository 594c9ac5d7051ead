"""Ranking a collection's clips for a query, by picture, caption and transcript together."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from capmill.collections.corrections import Correction, Corrections, normalise_name
from capmill.collections.corrections_file import CorrectionsFile
from capmill.collections.index_file import join_search_words, open_index
from capmill.collections.rows import Caption, parse_caption
from capmill.runtime.errors import CapmillError
from capmill.text.search_words import STOP_WORDS, split_search_words

MAX_QUERY_LENGTH = 500
Order = Literal["doubtful", "confident", "name", "flagged", "reviewed", "failed"]
# A score is the sum of the weighted cosine, the weighted BM25, and a bonus for having every word.
# The bonus is large where a person said or wrote them, and small for a model's caption.
_PICTURE_WEIGHT, _TEXT_WEIGHT, _MODEL_BONUS, _HUMAN_BONUS = 100, 0.05, 0.5, 10
_COLUMN_WEIGHTS = "1, 2, 0.5"  # in BM25: caption, transcript and path
_PHRASE = re.compile('["“”„]([^"“”„]*)["“”„]')


@dataclass(frozen=True)
class SearchResult:
    score: float
    row: Caption


class ClipSearcher:
    """Clips are identified by their index. It is not thread-safe."""

    def __init__(
        self, collection: str, load_embedder: Callable[[], Callable[[str], np.ndarray]] | None
    ) -> None:
        """`load_embedder` is called only if the collection has embeddings."""
        self.database, self.corrections_file = open_index(collection), CorrectionsFile(collection)
        execute = self.database.execute
        (self.is_segmented,) = map(bool, execute("SELECT * FROM settings").fetchone())
        columns = execute("SELECT video, confidence, is_failed, is_flagged FROM clips").fetchall()
        self.videos = [video for video, *_ in columns]
        self._confidence, failed, flagged = np.array([values for _, *values in columns], float).T
        self.is_failed, self._is_flagged = failed > 0, flagged > 0
        self._indices_by_video: dict[str, list[int]] = {}
        for index, video in enumerate(self.videos):
            self._indices_by_video.setdefault(normalise_name(video), []).append(index)
        execute("PRAGMA temp_store = MEMORY")
        execute(
            "CREATE VIRTUAL TABLE temp.texts USING fts5(caption, transcript, path, tokenize=porter)"
        )
        execute(
            "INSERT INTO texts (rowid, caption, transcript, path) "
            "SELECT id, caption_words, transcript_words, path_words FROM clips"
        )
        self._corrections, self.reviews = Corrections([]), dict[int, Correction]()
        self._vectors = self._read_vectors() if load_embedder else None
        self._embed_query = load_embedder() if load_embedder and self._vectors is not None else None

    def _read_vectors(self) -> np.ndarray | None:
        vectors, cursor = None, self.database.execute("SELECT id, vector FROM embeddings")
        while batch := list(islice(cursor, 4096)):
            indices, contents = zip(*batch, strict=True)
            values = np.frombuffer(b"".join(contents), "<f2").reshape(len(batch), -1)
            if vectors is None:
                vectors = np.zeros((len(self.videos), values.shape[1]), np.float32)
            vectors[list(indices)] = values
        return vectors

    def refresh_corrections(self) -> None:
        """Apply the changes to the corrections file since the last call."""
        earlier, current = self._corrections, self.corrections_file.read_corrections()
        if current is earlier:
            return
        changed = {
            normalise_name(correction.video)
            for one, other in ((earlier, current), (current, earlier))
            for clip_id, correction in one.by_id.items()
            if other.by_id.get(clip_id) is not correction
        }
        for index in (i for video in changed for i in self._indices_by_video.get(video, ())):
            row, is_whole = self.read_model_row(index)
            correction = current.find_correction(row, is_whole)
            if correction != self.reviews.pop(index, None):
                text = join_search_words((correction.apply_to(row) if correction else row).caption)
                self.database.execute("UPDATE texts SET caption = ? WHERE rowid = ?", [text, index])
            if correction:
                self.reviews[index] = correction
        self._corrections = current

    def list_unmatched_corrections(self) -> list[str]:
        return sorted(self._corrections.by_id.keys() - {c.clip_id for c in self.reviews.values()})

    def find_exclusive_correction(self, index: int) -> Correction | None:
        """The correction that applies to this clip and to no other."""
        correction = self.reviews.get(index)
        indices = self._indices_by_video[normalise_name(self.videos[index])]
        return (
            correction
            if [i for i in indices if self.reviews.get(i) == correction] == [index]
            else None
        )

    def read_model_row(self, index: int) -> tuple[Caption, bool]:
        """The row as the model wrote it, and whether it is a whole video."""
        text, is_whole = self.database.execute(
            "SELECT row, is_whole FROM clips WHERE id = ?", [index]
        ).fetchone()
        return parse_caption(json.loads(text)), bool(is_whole)

    def read_row(self, index: int) -> Caption:
        row, _ = self.read_model_row(index)
        return self.reviews[index].apply_to(row) if index in self.reviews else row

    def read_thumbnail(self, index: int) -> bytes | None:
        found = self.database.execute(
            "SELECT webp FROM thumbnails WHERE id = ?", [index]
        ).fetchone()
        return found and found[0]

    def search_clips(self, query: str, top_k: int) -> list[SearchResult]:
        """The best matches, without rejected clips."""
        self.refresh_corrections()
        indices, scores = self.rank_clips(query)
        kept = (
            pair
            for pair in zip(map(int, indices), scores, strict=True)
            if not self._is_rejected(pair[0])
        )
        return [
            SearchResult(round(float(score), 3), self.read_row(i))
            for i, score in islice(kept, top_k)
        ]

    def _is_rejected(self, index: int) -> bool:
        return index in self.reviews and self.reviews[index].status == "rejected"

    def rank_clips(self, query: str) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the matching clips, best first, and their scores."""
        if len(query) > MAX_QUERY_LENGTH:
            raise CapmillError(f"The query is past the limit of {MAX_QUERY_LENGTH} characters.")
        words = split_search_words(query)
        scores, is_match = np.zeros(len(self.videos), np.float32), np.zeros(len(self.videos), bool)
        if terms := [
            f'"{word}"'
            for word in dict.fromkeys([w for w in words if w not in STOP_WORDS] or words)
        ]:
            matches = self.database.execute(
                f"SELECT rowid, -bm25(texts, {_COLUMN_WEIGHTS}) FROM texts(?)", [" OR ".join(terms)]
            ).fetchall()
            indices = [index for index, _ in matches]
            scores[indices], is_match[indices] = (
                [_TEXT_WEIGHT * value for _, value in matches],
                True,
            )
            scores += self._compute_bonuses(" AND ".join(terms))
        if self._embed_query and self._vectors is not None and query.strip():
            cosines = self._vectors @ self._embed_query(" ".join(_PHRASE.sub(r"\1", query).split()))
            scores, is_match = scores + _PICTURE_WEIGHT * cosines, is_match | (cosines != 0)
        for phrase in filter(str.strip, map(join_search_words, _PHRASE.findall(query))):
            condition = " OR ".join(
                f"instr({name}, ?2)" for name in ("caption", "transcript", "path")
            )
            is_match &= self._to_mask(
                self._select_indices(f"texts(?1) WHERE {condition}", [f'"{phrase}"', phrase])
            )
        found = np.flatnonzero(is_match & ~self.is_failed)
        found = found[np.argsort(-scores[found], kind="stable")]
        return found, scores[found]

    def _compute_bonuses(self, expression: str) -> np.ndarray:
        anywhere, outside_caption = (
            self._to_mask(self._select_indices("texts(?)", [f"{columns}({expression})"]))
            for columns in ("", "-caption: ")
        )
        is_human = outside_caption | self._to_mask(self.reviews)
        return anywhere * np.where(is_human, _HUMAN_BONUS, _MODEL_BONUS)

    def _select_indices(self, source: str, parameters: list[str]) -> list[int]:
        return [
            index for (index,) in self.database.execute(f"SELECT rowid FROM {source}", parameters)
        ]

    def _to_mask(self, indices: Iterable[int]) -> np.ndarray:
        mask = np.zeros(len(self.videos), bool)
        mask[list(indices)] = True
        return mask

    def list_clips(self, query: str, order: Order, directory: str) -> np.ndarray:
        """The indices for the review page. A query's ranking replaces the sorting of `order`."""
        is_reviewed = self._to_mask(self.reviews)
        masks = {"flagged": self._is_flagged, "reviewed": is_reviewed, "failed": self.is_failed}
        mask = masks.get(order, ~self.is_failed)
        if directory:
            mask = mask & np.array([video.startswith(f"{directory}/") for video in self.videos])
        if query.strip() and order != "failed":
            indices, _ = self.rank_clips(query)
        elif order in ("doubtful", "confident"):
            # Reviewed clips come last, and before them those without a confidence.
            indices = np.lexsort(
                (self._confidence * (1 if order == "doubtful" else -1), is_reviewed)
            )
        else:
            indices = np.arange(len(mask))
        return indices[mask[indices]]
