"""The collection's page, and its subtitles, in Chromium."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from browser import get_texts, wait_until
from ffmpeg import ffmpeg
from footage import CLIPS
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from capmill.collections.page import write_page
from capmill.collections.rows import Caption, CaptionOptions
from capmill.collections.writers import WebVttWriter
from capmill.video.frame_statistics import decode_with_statistics
from capmill.video.plan import plan_windows

MARKUP = '<img src=x onerror="document.title=1"></script><!-- &amp; {{ 7 }} -->'
NAME = "deep/a #1 é?%20.mp4"
OPTIONS = CaptionOptions(every=0.5)
REAL = Caption(NAME, MARKUP, -1, 0.5, 1.0, confidence=0, frame_rate=8)


def write_collection(*rows):
    """Write 500 synthetic rows, an error, and `rows`."""
    Path("my videos/deep").mkdir(parents=True, exist_ok=True)
    shutil.copy(CLIPS[0], f"my videos/{NAME}")
    *_, statistics = decode_with_statistics(plan_windows(str(CLIPS[0]), 4)[0], [], True)
    synthetic = [
        Caption(f"{n:03}.mp4", f"clip number {n}", -1, 0, 1, confidence=0.1 + n * 37 % 500 / 1000)
        for n in range(500)
    ]
    rows = [*synthetic, *rows, Caption("z.mp4", error="is damaged")]
    page = Path("results/archive_captions.html")
    write_page(page, "archive", "my videos", rows, (statistics.thumbnail for _ in rows), OPTIONS)
    return page.absolute().as_uri()


def search(chromium, query):
    field = chromium.find_element("id", "query")
    field.send_keys(Keys.CONTROL, "a")
    field.send_keys(query)
    return get_texts(chromium, ".caption")


def test_browsing_and_playing(chromium, here):
    chromium.get(write_collection(REAL))
    assert get_texts(chromium, "#totals") == ["501 clips of 501 videos; 1 could not be read"]
    assert get_texts(chromium, ".caption")[:3] == [MARKUP, "clip number 0", "clip number 473"]
    wait_until(chromium, "[...document.images].every(image => image.naturalWidth > 0)")
    chromium.find_element("id", "more").click()
    assert len(shown := get_texts(chromium, ".confidence")) == 96 and shown == sorted(shown)

    ActionChains(chromium).double_click(chromium.find_element("css selector", ".card")).perform()
    wait_until(chromium, "player.paused && player.played.length > 0")
    start, end = chromium.execute_script("return [player.played.start(0), player.currentTime]")
    assert start == pytest.approx(0.5, abs=0.01) and 0.875 <= end < 1
    ActionChains(chromium).send_keys(Keys.ARROW_RIGHT).perform()
    wait_until(chromium, "byId('unplayable').textContent.includes('is missing')")
    assert get_texts(chromium, "#playing") == ["clip number 0"]
    chromium.find_element("id", "close").click()

    assert search(chromium, "NUMBER 499.mp4") == ["clip number 499"]
    chromium.get(chromium.current_url.partition("#")[0])
    Select(chromium.find_element("id", "order")).select_by_visible_text("Could not be read")
    assert get_texts(chromium, ".caption") == ["is damaged"]
    assert chromium.title == "archive · capmill captions"


def test_search_matches_words_and_the_url_holds_the_state(chromium, here):
    texts = {"x/1.mp4": "A man", "x/2.mp4": "A woman at a Café", "xy/3.mp4": "Two puppies"}
    rows = [Caption(name, text, start=0, end=1, confidence=0) for name, text in texts.items()]
    chromium.get(write_collection(*rows, replace(REAL, transcript="the mayor speaks")))
    assert search(chromium, "man") == ["A man"]
    assert search(chromium, "cafe,") == ["A woman at a Café"]
    assert search(chromium, '"mayor speaks"') == [MARKUP]
    assert search(chromium, "zebra") == [] and get_texts(chromium, "#message") == [
        "No clip matches."
    ]
    assert search(chromium, "man OR puppy") == ["A man", "Two puppies"]
    Select(chromium.find_element("id", "directory")).select_by_visible_text("x")
    chromium.refresh()
    assert get_texts(chromium, ".caption") == ["A man"]
    chromium.back()
    wait_until(
        chromium, "byId('directory').value === '' && byId('found').textContent === '2 clips'"
    )
    assert chromium.find_element("id", "query").get_attribute("value") == "man OR puppy"


def test_a_segment_stops_on_its_own_last_frame_and_plays_again(chromium, here):
    """Frame n has the grey level 4n. The segment holds the frames 10 to 29."""
    url = write_collection(
        Caption("count.mp4", "x", start=0.334, end=1.001, confidence=0, frame_rate=29.97)
    )
    source = "color=s=64x64:r=30000/1001:d=2,format=gray,geq=lum=4*N"
    ffmpeg("-f", "lavfi", "-i", source, "-pix_fmt", "yuv420p", "-crf", 1, "my videos/count.mp4")
    chromium.get(url)
    chromium.find_element("css selector", ".card").click()
    for _ in range(2):
        wait_until(chromium, "player.paused && !player.seeking && player.currentTime > 0.9")
        screenshot = Image.open(
            io.BytesIO(chromium.find_element("tag name", "video").screenshot_as_png)
        )
        assert screenshot.getpixel((screenshot.width // 2, 5))[1] == pytest.approx(4 * 29, abs=1.9)
        assert chromium.execute_async_script(
            "player.addEventListener('seeking', () => arguments[0](player.currentTime < 0.4)); player.play()"
        )


@pytest.mark.parametrize(("name", "codec"), [("a.mov", "prores"), ("a.avi", "mpeg4")])
def test_an_unplayable_format_is_not_called_missing(chromium, here, name, codec):
    url = write_collection(replace(REAL, video=name))
    ffmpeg("-i", CLIPS[0], "-f", "lavfi", "-i", "sine=d=2", "-c:v", codec, f"my videos/{name}")
    chromium.get(url)
    chromium.find_element("css selector", ".card").click()
    wait_until(chromium, "player.hidden && byId('unplayable').textContent.includes('this format')")


def test_chromium_reads_the_subtitles_as_text(chromium):
    captions = [Caption("v", f"{MARKUP}\n\nmore", -1, 0, 1.5), Caption("v", "é", -1, 61, 3723.04)]
    chromium.get("about:blank")
    cues = chromium.execute_async_script(
        """const [text, done] = arguments, track = document.createElement("track");
        document.body.appendChild(document.createElement("video")).append(track);
        track.src = URL.createObjectURL(new Blob([text], {type: "text/vtt"}));
        track.onload = track.onerror = () => done([...track.track.cues].map(
            cue => [cue.startTime, cue.endTime, cue.getCueAsHTML().textContent]));
        track.track.mode = "hidden";""",
        b"".join(WebVttWriter(OPTIONS).encode_file(captions)).decode(),
    )
    assert cues == [[0, 1.5, f"{MARKUP} more"], [61, 3723.04, "é"]]


def test_a_caption_without_a_confidence_is_not_shown_as_failed(chromium, here):
    chromium.get(write_collection(replace(REAL, confidence=None)))
    assert search(chromium, "deep") == [MARKUP]
    assert not chromium.find_elements("css selector", ".failed")
