"""RSFD's frequency split (its equations 8 and 9), with one class for each word."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

FREQUENCY_CLASSES = ("none", "HFT", "LFT", "UMT")
NO_CLASS, HFT, LFT, UMT = range(4)

VideoCaptions = Sequence[Sequence[str]]


def classify_word_frequencies(
    videos: Sequence[VideoCaptions], gamma: float, delta: float
) -> tuple[dict[str, int], str]:
    """Return each word's class, and a description of the rule applied."""
    counts: Counter[str] = Counter()
    max_share: dict[str, float] = {}  # a word's highest relative frequency in any video
    lengths = []
    for captions in videos:
        video_counts = Counter(word for caption in captions for word in caption)
        lengths.append(video_counts.total())
        counts.update(video_counts)
        for word, count in video_counts.items():
            max_share[word] = max(max_share.get(word, 0), count / lengths[-1])
    caption_count = sum(map(len, videos))
    is_common = {word: count / caption_count >= delta for word, count in counts.items()}
    # In videos this short, a single occurrence nearly exceeds `gamma`.
    if median(lengths) < 2 / gamma:
        return {w: HFT if is_common[w] else LFT for w in counts}, "inter-video frequency alone"
    classes = {w: LFT if max_share[w] < gamma else HFT if is_common[w] else UMT for w in counts}
    return classes, "intra-video and inter-video frequency"
