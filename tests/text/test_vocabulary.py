import pytest

from capmill.datasets.listing import list_corpus
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations
from capmill.storage.features import DamagedStoreError
from capmill.text.frequency import HFT, LFT, UMT, classify_word_frequencies
from capmill.text.store import read_vocabulary, write_vocabulary
from capmill.text.vocabulary import UNKNOWN, build_vocabulary
from capmill.text.words import is_english, join_words, split_words


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ('A man’s "well-known" dog , runs.', ["a", "man's", "well-known", "dog", "runs"]),
        ("¿Un NIÑO corre?", ["un", "niño", "corre"]),
        ("लड़की गाती है।", ["लड़की", "गाती", "है"]),
        ("一个人。", ["一", "个", "人"]),
        ("แมวกินน้ำ", ["แม", "ว", "กิ", "น", "น้ำ"]),
        ("ឆ្កែរត់។", ["ឆ្កែ", "រ", "ត់"]),
        ("ကြောင်ပြေးသည်။", ["ကြောင်", "ပြေး", "သည်"]),
        ("ແມວກິນ", ["ແມ", "ວ", "ກິ", "ນ"]),
        ("അവന്\u200d ഓടി.", ["അവന്\u200d", "ഓടി"]),
        ("<pad> ... <end>", ["pad", "end"]),
    ],
)
def test_word_tokenisation(caption, expected):
    assert split_words(caption) == expected


def test_detokenisation_and_english_detection():
    assert join_words(["一", "个", "dog", "runs"]) == "一个 dog runs"
    assert all(join_words(split_words(text)) == text for text in ("แมวกินน้ำ", "ឆ្កែរត់", "ಬೆಕ್ಕು ಓಡಿತು"))
    assert is_english(["a man runs", "dogs playing"])
    assert not is_english(["un hombre va a la playa", "ein Mann ist in Berlin", "一个人"])


def test_the_three_classes_by_hand():
    first = [["a", "a", "a", "cat"], ["a", "a", "cat", "cat"], ["a", "odd"]]  # 10 tokens
    second = [["a", "a", "a", "odd"], ["a", "a", "a"], ["a", "a", "a"]]
    # odd: at most 1/10 of a video. cat: 3/10 of one, and 3 uses in 6 captions.
    classes, rule = classify_word_frequencies([first, second], gamma=0.25, delta=1.0)
    assert classes == {"a": HFT, "cat": UMT, "odd": LFT} and "intra" in rule
    assert classify_word_frequencies([first, second], gamma=0.25, delta=0.5)[0]["cat"] == HFT


def test_short_videos_use_only_inter_video_frequency():
    classes, rule = classify_word_frequencies(
        [[["a", "cat"]], [["a", "dog"]]], gamma=0.015, delta=0.75
    )
    assert classes == {"a": HFT, "cat": LFT, "dog": LFT} and "alone" in rule


def test_automatic_limits_and_coverage_statistics():
    videos = [["a cat runs far away", "a cat"], ["a dog"]]
    vocabulary, statistics = build_vocabulary(videos, 2, 3, 0.015, 0.0015)
    assert vocabulary.encode("A cat runs far") == [4, 5, UNKNOWN]
    assert (
        statistics["cut_captions"],
        statistics["unknown_words"],
        statistics["unknown_tokens"],
    ) == (1, 4, 4)
    _, statistics = build_vocabulary(videos, "auto", "auto", 0.015, 0.0015)
    assert (statistics["min_count"], statistics["max_words"], statistics["unknown_words"]) == (
        1,
        5,
        0,
    )


def test_automatic_max_words_has_an_upper_bound():
    assert build_vocabulary([["狗" * 500]], "auto", "auto", 0.015, 0.0015)[0].max_words == 500
    with pytest.raises(CapmillError, match="limit of 500 words"):
        build_vocabulary([["狗" * 501]], "auto", "auto", 0.015, 0.0015)


def test_msrvtt_vocabulary_round_trips_through_zarr(data, tmp_path):
    clips = list_corpus(Annotations(captions=(str(data / "msrvtt"),)), []).get_split("train")
    vocabulary, statistics = build_vocabulary(
        [clip.captions for clip in clips], 3, 28, 0.015, 0.0015
    )
    assert statistics["captions"] == 130_260 and statistics["words"] == pytest.approx(
        10_540, abs=30
    )
    assert min(statistics["classes"].values()) > 100
    write_vocabulary(tmp_path / "v.zarr", vocabulary, {})
    assert read_vocabulary(tmp_path / "v.zarr")[0] == vocabulary
    (tmp_path / "v.zarr/classes/c/0").unlink()
    with pytest.raises(DamagedStoreError):
        read_vocabulary(tmp_path / "v.zarr")
