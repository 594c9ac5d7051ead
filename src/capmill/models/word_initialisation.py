"""Weight initialisation from GloVe vectors or from a trained model."""

from pathlib import Path

import torch
from torch import Tensor, nn

from capmill.runtime.errors import CapmillError
from capmill.text.vocabulary import Vocabulary


@torch.no_grad()
def initialise_from_glove(table: Tensor, vocabulary: Vocabulary, path: Path) -> int:
    """Return the number of words found. Other rows stay random, rescaled to match GloVe."""
    index, width, vectors_by_token = vocabulary.index, table.shape[1], {}
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            word, _, rest = line.partition(" ")
            if word not in index or index[word] in vectors_by_token:
                continue
            try:
                vector = [float(part) for part in rest.split()]
            except ValueError:  # glove.840B has words that contain spaces
                continue
            if len(vector) == width:
                vectors_by_token[index[word]] = vector
            elif not (line_number == 1 and len(vector) == 1):  # word2vec's header
                raise CapmillError(
                    f"{path}, line {line_number}: {len(vector)} numbers, but the embedding "
                    f"size is {width}. Use the {width}d file, or change that size under `network`."
                )
    if not vectors_by_token:
        raise CapmillError(
            f"{path} contains no vocabulary word. Expected GloVe's unzipped text file."
        )
    vectors = torch.tensor(list(vectors_by_token.values()), device=table.device)
    table.mul_(vectors.std())
    table[list(vectors_by_token)] = vectors
    return len(vectors_by_token)


@torch.no_grad()
def initialise_from_model(model: nn.Module, starting_model: nn.Module) -> None:
    """Copy weights. Rows added to the word, position and label tables stay random."""
    state = model.state_dict()
    for name, source in starting_model.state_dict().items():
        if name not in state:
            continue  # a module that this experiment disables
        target = state[name]
        if target.shape[1:] != source.shape[1:] or target.numel() < source.numel():
            raise CapmillError(
                f"The starting model's {name} is {tuple(source.shape)}, and this experiment's is "
                f"{tuple(state[name].shape)}. Remove the `network` sizes and `streams` from the "
                "experiment, so that it inherits them from `training.start_from`."
            )
        (target[: len(source)] if source.ndim else target).copy_(source)
