import random
from itertools import pairwise

import pytest
from ffmpeg import ffmpeg
from footage import CLIPS, MODEL, join

from capmill.inference.captioner import Captioner
from capmill.inference.decoding.decoder import RankedCandidates
from capmill.inference.paragraphs import MAX_PARTS, compose_paragraph, divide_span
from capmill.models.outputs import Candidate
from capmill.runtime.errors import CapmillError


def test_parts_by_hand():
    assert divide_span(0, 1, [0]) == [(0, 1)]
    assert divide_span(2, 8, [0, 2.1, 9]) == [(2, 4), (4, 6), (6, 8)]
    assert divide_span(0, 7, [0, 1]) == [(0, 1), (1, 3), (3, 5), (5, 7)]
    assert divide_span(0, 24, range(24)) == [(n, n + 1) for n in range(1, 24, 2)]


@pytest.mark.parametrize("seed", range(20))
def test_parts_are_ordered_bounded_and_cross_no_cut(seed):
    rng = random.Random(seed)
    end = 10 ** rng.uniform(0, 4)
    cuts = sorted(rng.uniform(0.3, end - 0.3) for _ in range(rng.choice([0, 1, 5, 40])))
    parts = divide_span(0, end, cuts)
    assert 1 <= len(parts) <= MAX_PARTS
    times = [0, *(time for part in parts for time in part), end]
    assert all(earlier <= later + 1e-9 for earlier, later in pairwise(times))
    assert not any(start + 1e-9 < cut < stop - 1e-9 for start, stop in parts for cut in cuts)


def test_a_paragraph_omits_doubtful_and_restated_sentences():
    parts = [
        ("a man opens a red door", 0.5),
        ("A man opens the door. A man opens the door.", 0.4),
        ("A horse flies.", 0.1),
        ("A man opens a red door slowly. A man closes a door.", 0.3),
    ]
    paragraph = compose_paragraph([RankedCandidates([Candidate(t, -1)], c) for t, c in parts])
    assert paragraph.best.text == "A man opens a red door. A man closes a door."
    assert paragraph.confidence == pytest.approx(0.4)


def test_a_detailed_caption_tells_the_shots_in_order(here):
    clips = CLIPS[8:11]
    expected = [row.caption.capitalize() + "." for row in Captioner.load(MODEL).caption(clips)]
    assert len(set(expected)) == 3
    ffmpeg("-f", "lavfi", "-i", "color=black:64x64:d=1", "blank.mp4")
    (here / "damaged.mp4").write_bytes(b"no video")
    videos = [join("joined.mp4", clips), "damaged.mp4", "blank.mp4"]
    captioner = Captioner.load(MODEL, detailed=True)
    joined, damaged, blank = rows = captioner.caption(videos, out="out.csv")
    assert joined.caption == " ".join(expected) and joined.frame_count and joined.confidence
    assert damaged.error and not damaged.caption
    assert (blank.caption, blank.flags) == (None, ["blank"])
    assert captioner.caption(videos, out="out.csv") == rows
    assert [row.caption for row in captioner.caption(videos[0], shots=True)] == expected
    with pytest.raises(CapmillError, match="another model or other options"):
        Captioner.load(MODEL).caption(videos, out="out.csv")
    with pytest.raises(CapmillError, match="no `alternatives`"):
        captioner.caption(videos, alternatives=1)
