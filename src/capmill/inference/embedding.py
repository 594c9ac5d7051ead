"""Frames and queries as vectors in one space, for searching a collection."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from capmill.collections.index_file import EMBEDDING_POINTS, EMBEDDING_WEIGHTS, encode_embedding
from capmill.features.extractor import Extractor
from capmill.features.spec import FeatureSpec
from capmill.features.text_vectors import load_text_encoder
from capmill.runtime.device import acquire_device, select_precision, use_thread_count
from capmill.video.segments import plan_row
from capmill.video.views import decode_views
from capmill.video.workers import WorkerPool


def _build_spec(device: torch.device) -> FeatureSpec:
    return FeatureSpec.from_backbone(
        EMBEDDING_WEIGHTS, None, EMBEDDING_POINTS, select_precision("auto", device)
    )


@contextmanager
def open_frame_embedder(
    device_name: str, workers: WorkerPool
) -> Iterator[Callable[[str, tuple[float, float]], str]]:
    """Yield a thread-safe function from a video's path and a span to the encoded embedding."""
    with acquire_device(device_name) as device, use_thread_count(1):
        backbone = Extractor(device, workers.count).get_backbone(_build_spec(device))

        def embed_frames(path: str, span: tuple[float, float]) -> str:
            plan = workers.call_with_retry(plan_row, path, EMBEDDING_POINTS, *span)
            (frames,), _ = workers.call_with_retry(decode_views, plan, [backbone.view])
            vectors = backbone(frames, False)["features"]
            return encode_embedding(
                (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).mean(0)
            )

        yield embed_frames


def load_text_embedder() -> Callable[[str], np.ndarray]:
    """On the CPU, so that a review server leaves the GPU to training."""
    device = torch.device("cpu")
    return partial(_embed_query, load_text_encoder(_build_spec(device), device))


@torch.inference_mode()
def _embed_query(encoder: Callable[[list[str]], torch.Tensor], query: str) -> np.ndarray:
    vectors = encoder([query.lower()])  # SigLIP 2 was trained on lower case
    return torch.nn.functional.normalize(vectors.float())[0].numpy()
