"""Searching a collection from Python."""

from collections.abc import Callable

import numpy as np

from capmill.collections.search import ClipSearcher, SearchResult
from capmill.runtime.errors import CapmillError


def load_query_embedder() -> Callable[[str], np.ndarray]:
    from capmill.inference.embedding import load_text_embedder  # imports torch

    return load_text_embedder()


class Collection:
    """A collection of the project in the working directory, as its last run left it."""

    def __init__(self, name: str) -> None:
        self.searcher = ClipSearcher(name, load_query_embedder)

    def search(self, query: str, top_k: int = 10) -> list[SearchResult]:
        if top_k < 1 or not query.strip():
            raise CapmillError("A search needs a query, and a top-k of 1 or more.")
        return self.searcher.search_clips(query, top_k)
