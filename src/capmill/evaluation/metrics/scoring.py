"""The four metrics together, from statistics kept for each clip."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from capmill.evaluation.metrics.cider import Cider
from capmill.evaluation.metrics.meteor import MeteorAligner, compute_meteor
from capmill.evaluation.metrics.overlap import compute_bleu, compute_rouge, count_bleu_matches
from capmill.evaluation.metrics.tokenizer import Tokens, encode_unsupported_words, tokenize
from capmill.storage.files import compute_digest
from capmill.text.words import are_paragraphs

References = Mapping[str, Sequence[str]]  # by clip id
METRICS = ("BLEU-4", "METEOR", "ROUGE-L", "CIDEr")
# The columns of the statistics. All of them add up over clips.
_BLEU, _METEOR, _ROUGE, CIDER_COLUMN, _CLIPS = slice(0, 10), slice(10, 33), 33, 34, 35


@dataclass(frozen=True)
class Scores:
    clips: list[str]
    statistics: np.ndarray  # (clips, 36)
    signature: str

    @property
    def metrics(self) -> dict[str, float]:
        return dict(zip(METRICS, compute_metrics(self.statistics.sum(0)).tolist(), strict=True))


def choose_main_metric(references: Iterable[Sequence[str]]) -> str:
    """METEOR for paragraphs: CIDEr's length penalty is near zero from a gap of 15 words."""
    return "METEOR" if are_paragraphs(text for group in references for text in group) else "CIDEr"


def compute_metrics(sums: np.ndarray) -> np.ndarray:
    """(..., 4), times 100, from statistics (..., 36) summed over any choice of clips."""
    means = sums[..., [_ROUGE, CIDER_COLUMN]] / sums[..., [_CLIPS]]
    bleu, meteor = compute_bleu(sums[..., _BLEU]), compute_meteor(sums[..., _METEOR])
    return 100 * np.concatenate([np.stack([bleu, meteor], -1), means], -1)


def score_captions(
    captions: Mapping[str, str], references: References, split: str, aligner: MeteorAligner
) -> Scores:
    """Score each captioned clip. The signature records whether `references` lists more clips."""
    return score_systems([captions], references, split, aligner)[0]


def score_systems(
    systems: Sequence[Mapping[str, str]], references: References, split: str, aligner: MeteorAligner
) -> list[Scores]:
    """As `score_captions`, for several systems that have captioned the same clips."""
    clips = sorted(systems[0])
    groups = [*([texts[c] for c in clips] for texts in systems), *(references[c] for c in clips)]
    tokens = tokenize([[unicodedata.normalize("NFC", text) for text in group] for group in groups])
    candidates, targets = tokens[: len(systems)], tokens[len(systems) :]
    signature, results = _format_signature(clips, references, targets, split), []
    with ThreadPoolExecutor(len(systems)) as pool:
        futures = [pool.submit(aligner.count_matches, system, targets) for system in candidates]
        cider = Cider(targets)
        for system, meteor in zip(candidates, futures, strict=True):
            bleu = list(map(count_bleu_matches, system, targets))
            rouge = list(map(compute_rouge, system, targets))
            ciders = cider.score_captions(system)
            statistics = np.c_[bleu, meteor.result(), rouge, ciders, np.ones(len(clips))]
            results.append(Scores(clips, statistics, signature))
    return results


def _format_signature(
    clips: list[str], references: References, targets: list[list[Tokens]], split: str
) -> str:
    total = "" if len(clips) == len(references) else f"of{len(references)}"
    # These scores differ from the COCO programs' own. MSVD's one stray Hindi line changes none.
    is_encoded = [encode_unsupported_words(text) != text for c in clips for text in references[c]]
    has_scripts = sum(is_encoded) > len(is_encoded) / 1000
    fields = {
        "split": split,
        "clips": f"{len(clips)}{total}",
        "refs": sum(map(len, targets)),
        # Of the tokens alone, so that two copies of one benchmark agree.
        "refhash": compute_digest(sorted(map(sorted, targets)))[:8],
        "tok": "ptb-3.4.1+scripts" if has_scripts else "ptb-3.4.1",
        "meteor": "1.5-en",
        "cider": "d",
        "scorer": "capmill-1",
    }
    return "|".join(f"{key}:{value}" for key, value in fields.items())
