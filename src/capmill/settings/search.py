"""Decoding settings."""

from typing import Any

from pydantic import Field, NonNegativeFloat

from capmill.settings.base import Settings


class SearchSettings(Settings):
    sparse_keys = ("confidence_samples",)

    beam: int = Field(5, ge=1, le=100)
    # Consensus: choose the candidate that agrees most with the samples and the neighbours.
    samples: int = Field(0, ge=0, le=2000)
    temperature: float = Field(0.7, ge=0.01)
    shortlist: float = Field(1 / 3, gt=0, le=1)  # the most probable fraction is eligible
    sentences: bool = False  # whether a candidate needs a main verb, where the captions have one
    pooled: int = Field(20, ge=1, le=1000)  # candidates from each model in the experiment's `pool`
    neighbours: int = Field(0, ge=0, le=1000)  # the nearest training videos, whose captions vote
    neighbour_share: float = Field(0.9, ge=0, le=1)  # of the votes, where there are samples too
    rerank: int = Field(0, ge=0, le=100)  # the number of top candidates to rerank
    rerank_weight: NonNegativeFloat = 2.0  # of their match to the frames
    fluency_weight: NonNegativeFloat = 0.0  # of their likelihood as English
    confidence_samples: int = Field(0, ge=0, le=100)  # whose agreement gives the confidence

    def get_identity(self) -> dict[str, Any]:
        """Return the values to hash. Stored digests lack `sentences`, so it counts only if set."""
        return self.model_dump(mode="json", exclude=None if self.sentences else {"sentences"})

    @property
    def sample_count(self) -> int:
        """Consensus has a confidence of its own."""
        return self.samples if self.uses_consensus else self.confidence_samples

    @property
    def uses_consensus(self) -> bool:
        return bool(self.samples or self.neighbours)

    @property
    def uses_frame_match(self) -> bool:
        return bool(self.rerank and self.rerank_weight)

    @property
    def uses_fluency(self) -> bool:
        return bool(self.rerank and self.fluency_weight)
