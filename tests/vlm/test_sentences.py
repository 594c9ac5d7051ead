import pytest

from capmill.models.vlm.sentences import (
    format_sentence,
    remove_repeated_sentences,
    remove_trailing_fragment,
    strip_reasoning,
)


@pytest.mark.parametrize(
    ("truncated", "expected"),
    [
        ("A dog runs. It jumps over a", "A dog runs."),
        ("A dog runs. It jumps.", "A dog runs. It jumps."),
        ('A sign says "Stop!" Then a', 'A sign says "Stop!"'),
        ("It rains. He stands at the U.S. Capitol and", "It rains."),
        ("It rains. Dr. Lee and Mrs. Lee pay 3.50 for", "It rains."),
        ("It rains. There are pens, etc. on the", "It rains."),
        ("Steps: 1. He cuts it. 2. He", "Steps: 1. He cuts it."),
        ("犬が走る。そして", "犬が走る。"),
        ("A dog runs, jumps, and then a", "A dog runs, jumps"),
    ],
)
def test_trailing_fragment_is_removed(truncated, expected):
    assert remove_trailing_fragment(truncated) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("red", "Red."),
        ("A dog runs,", "A dog runs."),
        ('He says "Go."', 'He says "Go."'),
        ("犬。", "犬。"),
    ],
)
def test_answer_is_capitalised_and_punctuated(answer, expected):
    assert format_sentence(answer) == expected


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("A dog\nruns.", "A dog runs."),
        ("<think>It barks.</think>\n\nA dog runs.", "A dog runs."),
        ("It barks.\n</think>A dog runs.", "A dog runs."),
        ("[THINK]It barks.[/THINK]A dog runs.", "A dog runs."),
        ("<think>It barks, so", ""),
        ("<think>It barks.</think>", ""),
    ],
)
def test_reasoning_is_stripped(reply, answer):
    assert strip_reasoning(reply) == answer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A man runs. He falls. A man runs. He falls! A man runs", "A man runs. He falls."),
        ("猫がいる。猫がいる。犬もいる。", "猫がいる。犬もいる。"),
        ("Dr. Li waves. Dr. Li sits.", "Dr. Li waves. Dr. Li sits."),
        ("", ""),
    ],
)
def test_a_loop_of_sentences_is_cut_to_one_round(text, expected):
    assert remove_repeated_sentences(text) == expected
