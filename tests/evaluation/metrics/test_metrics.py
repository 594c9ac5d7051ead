import json
import random
import subprocess

import numpy as np
import pytest

from benchmarks import plain_scores
from capmill.cli.main import main
from capmill.evaluation.metrics.cider import Cider
from capmill.evaluation.metrics.java import build_java_command, get_jar_directory
from capmill.evaluation.metrics.paraphrases import read_blocks
from capmill.evaluation.metrics.scoring import score_captions
from capmill.evaluation.metrics.tokenizer import encode_unsupported_words, tokenize
from capmill.evaluation.metrics.wording import compute_wording_statistics
from capmill.text.vocabulary import Vocabulary
from capmill.text.words import split_words

WORDS = (
    "a a the man men man's dog dogs runs running is big large (red) , cannot U.S. 3.5 café".split()
)


def make_random_corpus(seed, clips=40):
    rng = random.Random(seed)

    def make_caption():
        return " ".join(["the", *rng.choices(WORDS, k=rng.randint(0, 11))])

    references = {
        f"v{n:02}": [make_caption() for _ in range(rng.randint(1, 6))] for n in range(clips)
    }
    return {
        clip: rng.choice([make_caption(), make_caption(), texts[0]])
        for clip, texts in references.items()
    }, references


def test_all_four_equal_pycocoevalcap(aligner):
    captions, references = make_random_corpus(0, 150)
    captions["v00"] = ""
    scores = score_captions(captions, references | {"unscored": ["a dog"]}, "test", aligner)
    assert scores.metrics == pytest.approx(
        plain_scores.compute_scores(captions, references), abs=1e-7
    )
    assert "split:test|clips:150of151" in scores.signature


def test_meteors_counts_are_those_of_its_whole_table_and_its_own_normalisation(aligner):
    """Half of the pairs are paraphrases from all over the table, with their punctuation."""
    rng, directory = random.Random(0), get_jar_directory("meteor")
    pairs = []
    for block in read_blocks(directory / "data/paraphrase-en.gz"):
        _, *phrases = block.text[: block.edges[1]].decode().splitlines()
        pairs.append([(*rng.choices(WORDS), *p.split(), "mr.") for p in rng.sample(phrases, 2)])
    unusual_tokens = [
        *WORDS,
        "t-shirt",
        "&amp;",
        "1,000",
        "-lrb-",
        "'s",
        "İ",
        "e.g.",
        "a/b",
        "“so”",
        "中",
    ]
    pairs += [
        [tuple(rng.choices(unusual_tokens, k=rng.randint(1, 8))) for _ in "ab"] for _ in pairs
    ]
    process = subprocess.run(
        build_java_command("-Xmx2G", "-jar", "meteor-1.5.jar", *"- - -stdio -l en -norm".split()),
        input="".join(f"SCORE ||| {' '.join(b)} ||| {' '.join(a)}\n" for a, b in pairs).encode(),
        cwd=directory,
        capture_output=True,
    )
    expected = np.array(process.stdout.split(), float).reshape(len(pairs), -1)
    counts = aligner.count_matches([a for a, _ in pairs], [[b] for _, b in pairs])
    assert (expected[:, 16:20].sum(1) > 0).sum() > 100  # matches by paraphrase
    np.testing.assert_array_equal(np.delete(counts, 20, 1), np.delete(expected, 20, 1))


@pytest.mark.parametrize(
    ("predictions", "references", "published"),
    [
        (
            "lstm_msrvtt_test.json",
            "msrvtt/test_videodatainfo.json",
            [39.668, 27.267, 59.677, 46.524],
        ),
        (
            "swinbert_msvd_test.json",
            "layouts/msvd_coco_test.json",
            [55.712, 39.695, 75.730, 109.390],
        ),
    ],
)
def test_published_scores(data, capsys, aligner, predictions, references, published):
    assert (
        main(["score", str(data / "predictions" / predictions), str(data / references), "--json"])
        == 0
    )
    assert list(json.loads(capsys.readouterr().out)["metrics"].values()) == pytest.approx(
        published, abs=0.001
    )


@pytest.mark.parametrize(
    "caption", ["ನಾಯಿ ಓಡುತ್ತಿದೆ", "ශ්\u200dරී බල්ලෙක් දුවනවා", "അവന്\u200d ഓടുന്നു", "लड़की गाती है", "ଏକ କୁକୁର"]
)
def test_indic_words_stay_whole(caption):
    assert encode_unsupported_words(caption).isascii()
    assert tokenize([[f"{caption}। (A dog)."]]) == [
        [(*caption.split(), "-lrb-", "a", "dog", "-rrb-")]
    ]


def test_scripts_without_spaces_are_scored_in_the_vocabularys_units():
    captions = ["แมวกินน้ำ", "ឆ្កែរត់។", "ကြောင်ပြေးသည်။", "ແມວກິນ"]
    assert tokenize([captions]) == [[tuple(split_words(caption)) for caption in captions]]


def test_another_script_scores_as_the_same_words_in_latin_letters_do(aligner):
    """The Kannada words differ in their vowel signs alone."""

    def score_lexicon(lexicon):
        rng = random.Random(0)
        texts = [" ".join(rng.choices(lexicon, k=9)) for _ in range(60)]
        captions = {str(n): texts[n] for n in range(20)}
        return score_captions(
            captions, {str(n): texts[20 + n :: 20] for n in range(20)}, "test", aligner
        )

    latin, kannada = (
        score_lexicon(["xqa", "xqb", "xqc", "xqd"]),
        score_lexicon(["ಕಾಲು", "ಕೀಲು", "ಕೋಲು", "ಕೂಲಿ"]),
    )
    assert kannada.metrics == pytest.approx(latin.metrics)
    assert "+scripts" in kannada.signature and "+scripts" not in latin.signature


def test_no_line_break_shifts_a_caption():
    captions = [f"a{mark}b" for mark in "\n\r\v\f\x85\u2028\u2029"]
    assert tokenize([["", *captions], ["...", "Last."]]) == [
        [(), *[("a", "b")] * 7],
        [(), ("last",)],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_cider_for_each_clip_and_each_pair(seed):
    captions, references = make_random_corpus(seed)
    expected = plain_scores.Cider().compute_score(
        references, {c: [text] for c, text in captions.items()}
    )[1]
    candidates, targets = (
        [text.split() for text in captions.values()],
        [[t.split() for t in texts] for texts in references.values()],
    )
    cider = Cider(targets)
    np.testing.assert_allclose(cider.score_captions(candidates), expected, atol=1e-12)
    np.testing.assert_allclose(
        [cider.score_pairs([a], b).mean() for a, b in zip(candidates, targets, strict=True)],
        expected,
        atol=1e-12,
    )


def test_wording_by_hand():
    vocabulary = Vocabulary(["a", "dog", "cat", "ferret"], [], [1, 3, 3, 2], 9)
    statistics = compute_wording_statistics(
        {"x": "a dog", "y": "a dog", "z": "a cat cat"},
        {"x": ["A dog.", "a ferret"], "y": ["a cat"], "z": ["cat"]},
        ["A dog"],
        vocabulary,
    )
    assert statistics["recall"] == {"HFT": 1, "LFT": 0, "UMT": 2 / 3}
    assert statistics["precision"] == {"HFT": 2 / 3, "LFT": None, "UMT": 2 / 3}
    assert [
        statistics[key] for key in ("vocabulary_used", "distinct", "novel", "length", "commonest")
    ] == [3, 2 / 3, 1 / 3, 7 / 3, 2 / 3]


def test_wording_without_a_vocabulary_or_training_captions():
    statistics = compute_wording_statistics({"x": "a dog"}, {"x": ["a cat"]}, [], None)
    assert set(statistics["recall"].values()) == {None} and statistics["novel"] is None
    assert statistics["length"] == 2
