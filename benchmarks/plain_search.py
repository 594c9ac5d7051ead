"""Batched beam search, sampling and explanations, with their bookkeeping in plain Python."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from capmill.features.bank import ClipFeatures
from capmill.models.base import CaptionModel
from capmill.models.outputs import Candidate
from capmill.models.word_level import WordModel
from capmill.text.vocabulary import END, PAD, START, UNKNOWN

Scored = tuple[float, list[int]]  # a caption's log-probability, and its words


class Stepper(Protocol):
    device: torch.device

    def logits(self, prefixes: Tensor, parents: Tensor, regroup: bool) -> Tensor:
        """For prefixes (rows, tokens), each of which continues the last step's row in `parents`.

        `regroup` says that the rows no longer belong to the same videos as before.
        """

    def groups(self, words: list[list[str]]) -> list[list[dict]] | None:
        """The semantic groups of the last step, if the model has any."""


def _mask_logits(logits: Tensor, written: int, max_words: int) -> Tensor:
    scores = logits.float().log_softmax(-1)
    scores[:, [PAD, START, UNKNOWN] + [END] * (written == 0)] = -torch.inf
    if written == max_words:
        scores[:, END + 1 :] = -torch.inf
    return scores


@torch.no_grad()
def run_beam_search(stepper: Stepper, count: int, beam: int, max_words: int) -> list[list[Scored]]:
    beams = {video: [(0.0, [START], video)] for video in range(count)}
    finished: list[list[Scored]] = [[] for _ in range(count)]
    owners = list(beams)
    for written in range(max_words + 1):
        rows = [row for rows in beams.values() for row in rows]
        totals, prefixes, parents = (
            torch.tensor(column, device=stepper.device) for column in zip(*rows, strict=True)
        )
        before, owners = owners, [video for video in beams for _ in beams[video]]
        scores = _mask_logits(
            stepper.logits(prefixes, parents, owners != before), written, max_words
        )
        values, places = (totals[:, None] + scores).view(len(beams), -1).topk(2 * beam)
        width = len(rows) // len(beams)
        for index, (video, best, at) in enumerate(
            zip(list(beams), values.tolist(), places.tolist(), strict=True)
        ):
            going = []
            for rank, (total, place) in enumerate(zip(best, at, strict=True)):
                parent, word = divmod(place, scores.shape[-1])
                prefix = beams[video][parent][1]
                if word != END:
                    going.append((total, [*prefix, word], index * width + parent))
                elif rank < beam:
                    finished[video].append((total, prefix[1:]))
            beams[video] = going[:beam]
            if len(finished[video]) >= beam:
                del beams[video]
        if not beams:
            break
    return [sorted(found, key=lambda one: -one[0] / (len(one[1]) + 1)) for found in finished]


@torch.no_grad()
def sample(stepper: Stepper, count: int, temperature: float, max_words: int) -> list[Scored]:
    """Of one video. A finished sample leaves the batch."""
    prefixes = torch.full((count, 1), START, device=stepper.device)
    parents, totals, finished = prefixes[:, 0] * 0, torch.zeros(count, device=stepper.device), []
    for written in range(max_words + 1):
        scores = _mask_logits(stepper.logits(prefixes, parents, regroup=True), written, max_words)
        words = torch.multinomial((scores / temperature).softmax(-1), 1)
        totals, ends = totals + scores.gather(1, words)[:, 0], words[:, 0] == END
        finished += zip(totals[ends].tolist(), prefixes[ends, 1:].tolist(), strict=True)
        if not len(parents := (~ends).nonzero()[:, 0]):
            break
        prefixes, totals = torch.cat([prefixes, words], 1)[parents], totals[parents]
    return finished


@torch.no_grad()
def explain(stepper: Stepper, captions: list[list[int]], words: list[str]) -> list[list[dict]]:
    """Each word's probability, and its semantic groups."""
    longest = max(map(len, captions))
    padded = [[START, *caption] + [END] * (longest - len(caption)) for caption in captions]
    tokens = torch.tensor(padded, device=stepper.device)
    spelt = [[words[token] for token in row] for row in padded]
    same, records = torch.arange(len(captions), device=stepper.device), [[] for _ in captions]
    for t in range(1, longest + 1):
        logits = stepper.logits(tokens[:, :t], same, regroup=False)
        probabilities = logits.float().softmax(-1)[same, tokens[:, t]].tolist()
        groups = stepper.groups([row[1:t] or row[:1] for row in spelt])
        for row, caption in enumerate(captions):
            if t <= len(caption):
                record = {"word": spelt[row][t], "probability": round(probabilities[row], 4)}
                records[row].append(record | {"groups": groups and groups[row]})
    return records


class PlainModel:
    """The same behind a model's interface, so that capmill's decoder can drive it."""

    generate = CaptionModel.generate

    def __init__(self, model: WordModel, stepper: Callable[..., Stepper]) -> None:
        self.vocabulary = model.data.vocabulary
        self.stepper = torch.no_grad()(lambda clips: stepper(model, model.video_batch(clips)))

    def search(self, clips: Sequence[ClipFeatures], beam: int) -> list[list[Candidate]]:
        found = run_beam_search(self.stepper(clips), len(clips), beam, self.vocabulary.max_words)
        return [self._as_text(scored) for scored in found]

    def sample(
        self, clips: Sequence[ClipFeatures], count: int, temperature: float
    ) -> list[list[Candidate]]:
        steppers, limit = (self.stepper([clip]) for clip in clips), self.vocabulary.max_words
        return [self._as_text(sample(stepper, count, temperature, limit)) for stepper in steppers]

    def explain(self, clips: Sequence[ClipFeatures], captions: Sequence[str]) -> list[list[dict]]:
        tokens = [self.vocabulary.encode(caption) for caption in captions]
        return explain(self.stepper(clips), tokens, self.vocabulary.words)

    def _as_text(self, found: list[Scored]) -> list[Candidate]:
        return [Candidate(self.vocabulary.decode(tokens), total) for total, tokens in found]
