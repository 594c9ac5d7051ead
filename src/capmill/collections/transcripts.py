"""Spoken words as subtitle cues."""

from collections.abc import Iterable, Iterator

from capmill.collections.rows import Caption, JournalRecord, SpokenWord, join_words

_MAX_CUE_LENGTH = 84  # characters, which is two lines
_MAX_PAUSE_SECONDS = 1.0
_SENTENCE_ENDS = tuple(".?!。？！")


def build_cues(records: Iterable[JournalRecord]) -> Iterator[Caption]:
    """Group the words of one video's `records` into cues, which may cross the clips' boundaries."""
    cue: list[SpokenWord] = []
    for word in (word for record in records for word in record.words):
        if cue and (
            cue[-1].text.endswith(_SENTENCE_ENDS)
            or word.start - cue[-1].end > _MAX_PAUSE_SECONDS
            or len(join_words([*cue, word])) > _MAX_CUE_LENGTH
        ):
            yield _to_caption(cue)
            cue = []
        cue.append(word)
    if cue:
        yield _to_caption(cue)


def _to_caption(words: list[SpokenWord]) -> Caption:
    start = words[0].start
    return Caption("", join_words(words), start=start, end=max(words[-1].end, start + 0.01))
