import base64
import io

import numpy as np
from PIL import Image
from studies import Study, make_clips

from capmill.datasets import demo
from capmill.datasets.corpus import Clip
from capmill.evaluation.report import gallery
from capmill.evaluation.results import Result
from capmill.video.workers import WorkerPool


def build_gallery(study):
    words = {row.name: path for row, path in zip(study.rows, study.words, strict=True)}
    with WorkerPool(1, 60) as workers:
        return gallery.build_gallery(
            study.corpus.clips, study.build_comparison(), words, None, workers
        )


def test_a_strip_shows_only_its_segments_frames(tmp_path):
    red, blue = (Image.new("RGB", (demo.SIZE, demo.SIZE), name) for name in ("red", "blue"))
    frames = [red] * 2 * demo.RATE + [blue] * 2 * demo.RATE
    demo.write_video(tmp_path / "v.mp4", frames, None)
    spans = {"red": (0.0, 2.0), "blue": (2.0, 4.0), "past the end": (9.0, 10.0)}
    segments = [
        Clip(name, "test", ["a colour"], str(tmp_path / "v.mp4"), video="v", start=start, end=end)
        for name, (start, end) in spans.items()
    ]
    strips = build_gallery(Study(tmp_path, segments).add("a", 1)).strips
    assert strips.keys() == {"red", "blue"}
    for name, colour in {"red": [255, 0, 0], "blue": [0, 0, 255]}.items():
        image = Image.open(io.BytesIO(base64.b64decode(strips[name].partition(",")[2])))
        middles = [frame[:, 40:-40] for frame in np.hsplit(np.array(image), gallery.FRAMES)]
        assert np.abs(np.mean(middles, (1, 2)) - colour).max() < 15


def test_long_captions_reduce_the_card_count(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "_MAX_TEXT_BYTES", 5000)
    predictions = {clip.id: "word " * 400 for clip in make_clips(6)}
    result = build_gallery(Study(tmp_path, make_clips(6)).add("a", 1, predictions=predictions))
    assert (len(result.cards), result.scored) == (2, 6)


def test_words_join_into_the_caption_in_any_script(tmp_path):
    predictions = {"c00": "一 只 猫 on a mat"}
    (caption,) = (
        build_gallery(Study(tmp_path, make_clips(2)).add("a", 1, predictions=predictions))
        .cards[0]
        .captions
    )
    assert "".join(caption.words) == "一只猫 on a mat" and caption.percents is None


def test_each_caption_shows_the_main_metric(tmp_path):
    for metric, reference in {"CIDEr": "a man walks", "METEOR": "a man walks " * 11}.items():
        study = Study(tmp_path / metric, [Clip(name, "test", [reference]) for name in "xy"])
        result = build_gallery(study.add("a", 77))
        # Both clips have the same statistics, so each has the score of the whole split.
        expected = round(Result.read(study.results[0]).metrics[metric], 1)
        assert result.metric == metric
        assert [card.captions[0].score for card in result.cards] == [expected] * 2
