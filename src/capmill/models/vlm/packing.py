"""Sequence packing for teacher forcing: all of a clip's captions follow one copy of its prompt.

The captions form a trie, so common prefixes are stored once. Each token attends to the prompt and
its ancestors, and keeps its position in its caption, so scores equal those of separate passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from capmill.models.vlm.batches import CaptionTokens
from capmill.models.vlm.language import LanguageModel, build_attention_bias, compute_attention
from capmill.runtime.tensors import round_up_to_bucket, to_device

_ALIGNMENT = 16  # lengths are multiples of this: oneDNN compiles a kernel per shape


@dataclass(frozen=True)
class PackedBatch:
    """Concatenated rows of several clips: for each, the prompt, the caption trie and padding."""

    tokens: Tensor  # (rows,)
    positions: Tensor  # (rows,)
    visible: list[Tensor]  # one square attention mask per clip
    image_rows: Tensor  # the row indices of `visual`
    visual: Tensor  # (visual tokens, width)
    output_rows: Tensor  # the rows that predict a token
    sources: Tensor  # for each caption token, the index into `output_rows` that predicts it
    targets: Tensor  # the caption tokens
    weights: Tensor  # of the targets: they sum to 1, and are 0 for padding


def pack_captions(
    prompt: Sequence[int],
    image_token: int,
    visual: np.ndarray,
    answers: CaptionTokens,
    device: torch.device,
) -> PackedBatch:
    """`visual` (clips, tokens, width) replaces each `image_token` of the prompt.

    For a GPU, all clips get the same number of rows, and sizes are rounded up to buckets.
    """
    bucketed = device.type != "cpu"
    tries = [_build_trie(captions, len(prompt)) for captions in answers]
    sizes = [len(prompt) + len(nodes) for nodes, _ in tries]
    lengths = [
        round_up_to_bucket(max(sizes)) if bucketed else size + -size % _ALIGNMENT for size in sizes
    ]
    tokens: list[int] = []
    positions: list[int] = []
    sources: list[int] = []
    image_rows: list[int] = []
    visible = []
    for (nodes, source_rows), size, length in zip(tries, sizes, lengths, strict=True):
        image_rows += [len(tokens) + i for i, token in enumerate(prompt) if token == image_token]
        sources += [len(tokens) + row for row in source_rows]
        tokens += [*prompt, *(token for _, token in nodes), *[0] * (length - size)]
        mask = np.tri(length, dtype=bool)
        for (parent, _), row in nodes.items():
            mask[row] = mask[parent]
            mask[row, row] = True
        positions += (mask.sum(1) - 1).tolist()
        visible.append(mask)
    output_rows, source_indices = np.unique(sources, return_inverse=True)
    targets = [token for captions in answers for caption in captions for token in caption]
    count = round_up_to_bucket(len(targets)) if bucketed else len(targets)
    output_count = count if bucketed else len(output_rows) + -len(output_rows) % _ALIGNMENT

    def pad_to_device(values: Sequence[int] | np.ndarray, size: int) -> Tensor:
        return to_device(np.pad(values, (0, size - len(values))), device)

    return PackedBatch(
        tokens=to_device(tokens, device),
        positions=to_device(positions, device),
        visible=[to_device(mask, device) for mask in visible],
        image_rows=to_device(image_rows, device),
        visual=to_device(visual, device).flatten(0, 1),
        output_rows=pad_to_device(output_rows, output_count),
        sources=pad_to_device(source_indices, count),
        targets=pad_to_device(targets, count),
        weights=pad_to_device(np.full(len(targets), 1 / len(targets), np.float32), count),
    )


def _build_trie(
    captions: Sequence[Sequence[int]], prompt_length: int
) -> tuple[dict[tuple[int, int], int], list[int]]:
    """Return the map (parent row, token) -> row, and the row that predicts each token."""
    nodes: dict[tuple[int, int], int] = {}
    source_rows = []
    for caption in captions:
        source_rows.append(row := prompt_length - 1)
        for token in caption[:-1]:
            source_rows.append(row := nodes.setdefault((row, token), prompt_length + len(nodes)))
    return nodes, source_rows


def compute_log_probabilities(
    model: LanguageModel, batch: PackedBatch, smoothing: float = 0
) -> Tensor:
    """Return each target's log-probability, interpolated with the mean by `smoothing`."""
    biases = [build_attention_bias(mask, model.dtype)[None] for mask in batch.visible]
    lengths = [len(mask) for mask in batch.visible]

    def attend(layer: int, *qkv: Tensor) -> Tensor:
        clips = zip(*(values[None].split(lengths, 1) for values in qkv), biases, strict=True)
        outputs = [
            compute_attention(q, k.transpose(1, 2), v.transpose(1, 2), b) for q, k, v, b in clips
        ]
        return torch.cat(outputs, 1).squeeze(0)

    x = model.embed_tokens(batch.tokens).index_copy_(
        0, batch.image_rows, batch.visual.to(model.dtype)
    )
    table = model(x, batch.positions, attend, batch.output_rows).log_softmax(-1)
    values = table[batch.sources, batch.targets]
    return values.lerp(table.mean(-1)[batch.sources], smoothing) if smoothing else values
