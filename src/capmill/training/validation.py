"""Validation scores, which equal the scoring stage's."""

from collections.abc import Iterable, Sequence

from capmill.evaluation.metrics.cider import Cider
from capmill.evaluation.metrics.meteor import MeteorAligner
from capmill.evaluation.metrics.scoring import choose_main_metric, score_captions
from capmill.evaluation.metrics.tokenizer import Tokens, tokenize
from capmill.features.bank import ClipFeatures
from capmill.models.base import CaptionModel
from capmill.settings.training import TrainingSettings
from capmill.text.words import insert_segment_spaces


class ValidationCider:
    """Each COCO tokenizer call starts a Java process, so the tokens of `words` are cached."""

    def __init__(self, references: Sequence[Sequence[str]], words: Iterable[str]) -> None:
        # Numbers and abbreviations are excluded: their tokenisation depends on context.
        simple_words = [word for word in words if word.replace("'", "").replace("-", "").isalpha()]
        word_tokens, *tokenized = tokenize([simple_words, *references])
        self._word_tokens = dict(zip(simple_words, word_tokens, strict=True))
        self._cider = Cider(tokenized)

    def __call__(self, captions: Sequence[str]) -> float:
        tokens: dict[str, Tokens] = {}
        for caption in captions:
            words = insert_segment_spaces(caption).split()
            if all(word in self._word_tokens for word in words):
                tokens[caption] = tuple(part for word in words for part in self._word_tokens[word])
        if uncached := [caption for caption in captions if caption not in tokens]:
            tokens.update(zip(uncached, tokenize([uncached])[0], strict=True))
        return 100 * float(
            self._cider.score_captions([tokens[caption] for caption in captions]).mean()
        )


def resolve_metric(settings: TrainingSettings, references: Iterable[Sequence[str]]) -> str:
    return choose_main_metric(references) if settings.metric == "auto" else settings.metric


def compute_validation_meteor(
    references: Sequence[Sequence[str]], captions: Sequence[str]
) -> float:
    ids = list(map(str, range(len(captions))))
    with MeteorAligner() as aligner:
        scores = score_captions(
            dict(zip(ids, captions, strict=True)),
            dict(zip(ids, references, strict=True)),
            "val",
            aligner,
        )
    return scores.metrics["METEOR"]


def generate_best_captions(
    model: CaptionModel, clips: Sequence[ClipFeatures], beam: int
) -> list[str]:
    batch_size = model.batch_size
    return [
        candidates[0].text if candidates else ""
        for start in range(0, len(clips), batch_size)
        for candidates in model.search(clips[start : start + batch_size], beam)
    ]
