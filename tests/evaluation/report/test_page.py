"""The page in a real browser."""

import csv
import json

import pytest
from projects import MARKUP, draw
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait
from studies import Study, make_clips, make_training_record

from capmill.datasets.corpus import Clip
from capmill.models.outputs import Word
from capmill.text.frequency import HFT, LFT
from capmill.text.store import write_vocabulary
from capmill.text.vocabulary import Vocabulary


class Page:
    def __init__(self, browser, path, width=1200):
        self.browser, self.url = browser, path.as_uri()
        browser.get("about:blank")
        browser.get_log("performance")
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get(self.url)

    def find_element(self, selector):
        return WebDriverWait(self.browser, 30).until(
            lambda browser: browser.find_element("css selector", selector)
        )

    def evaluate_all(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.browser.execute_script(script, selector)

    def get_texts(self, selector):
        return self.evaluate_all(selector, "e.textContent.replace(/\\s+/g, ' ').trim()")

    def search(self, query):
        self.find_element("#search").send_keys(Keys.CONTROL, "a", Keys.NULL, query)
        return self.get_texts(".card h3")

    def sort(self, choice):
        Select(self.find_element("#sort")).select_by_visible_text(choice)
        return self.get_texts(".card h3")

    def assert_no_errors(self):
        """No error, no broken picture, nothing wider than the screen, and no request."""
        assert self.browser.get_log("browser") == []
        assert all(self.evaluate_all("img", "e.naturalWidth > 0"))
        assert self.evaluate_all("html", "e.scrollWidth <= innerWidth") == [True]
        log = self.browser.get_log("performance")
        events = [json.loads(entry["message"])["message"] for entry in log]
        sent = [event for event in events if event["method"] == "Network.requestWillBeSent"]
        urls = {event["params"]["request"]["url"] for event in sent}
        assert {url for url in urls if not url.startswith(("data:", "chrome"))} == {self.url}


def add_training_details(result):
    """Add the settings, history and data summary of a trained model."""
    hub = {"backbone": "siglip", "hub": "google/siglip", "revision": "7fd15f0689c7"}
    left_out = [{"video": MARKUP, "split": "train", "reason": "cannot be decoded"}]
    words = {"words": 3, "min_count": 2, "max_words": 17}
    width = 32 if result["experiment"] == "m0" else 64
    return result | {
        "runs": [run | {"training": make_training_record()} for run in result["runs"]],
        "settings": {
            "model": "rsfd",
            "text": {"max_words": "auto"},
            "network": {"width": width, "heads": 2},
            "training": {"epochs": "auto"},
        },
        "backbones": {"image": {"weights": hub, "points": 8}},
        "rerankers": {"match": hub if result["experiment"] == "m1" else None},
        "data": result["data"] | {"left_out": left_out, "vocabulary": words},
    }


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """Six models, someone's predictions and a crossed sweep, on 45 clips."""
    directory = tmp_path_factory.mktemp("large")
    draw(directory / "red.mp4", "red", 0)
    test = [
        *make_clips(44),
        Clip("video7010", "test", ["a dog", "The black cat sleeps", "一只猫在睡觉"]),
    ]
    test[0].path = str(directory / "red.mp4")
    vocabulary = Vocabulary(["a", "sees", "cat"], [9, 5, 1], [HFT, HFT, LFT], 17)
    write_vocabulary(directory / "words.zarr", vocabulary, {})
    study = Study(directory, test)
    predictions = {
        "c00": [Word(word="a", probability=0.5), Word(word="catch")],
        "c01": "a black cat and cats",
        "c02": "a cat is black",
    }
    study.add(
        "m0",
        range(45),
        predictions=predictions,
        validation=[20],
        meaning=[40],
        transform=add_training_details,
        title="Baseline",
    )
    study.add(
        "m1",
        *[[40 + seed] * 45 for seed in range(3)],
        meaning=[60] * 3,
        transform=add_training_details,
        title=MARKUP,
    )
    for number in range(2, 6):
        study.add(f"m{number}", number, transform=add_training_details)
    study.add("theirs", [7] * 44, predictions={"c00": "", "c03": "A Cat, sleeping."})
    for beam, width, validation in [(1, 8, 5), (1, 9, 6), (2, 8, 9), (2, 9, 7)]:
        swept = {"search.beam": beam, "network.width": width}
        name, test_cider = f"s-{beam}-{width}", 99 - 10 * validation
        study.add(name, test_cider, validation=[validation], sweep="s", swept=swept)
    return study.write_report(directory / "words.zarr")


def test_the_page_shows_the_headline_and_every_paired_test(chromium, large_report):
    page = Page(chromium, large_report)
    assert page.find_element("#headline").text.startswith(
        f"{MARKUP} is best, with a test CIDEr of 41.0, which is 19.0 above Baseline; that lead holds"
    )
    second = "#scores tbody tr:nth-child(2)"
    assert page.get_texts(f"{second} .test") == ["+0.0 p = 1.000"] * 3 + [
        f"+{n}.0 p < 0.001" for n in (19, 20, 10)
    ]
    assert "but Baseline has only one seed" in page.find_element(f"{second} .verdict").text
    assert "other clips" in page.find_element("#scores tbody tr:nth-child(7) .verdict").text
    assert page.get_texts("#scores .chosen th")[0].startswith("s-2-8 chosen 1 seed, rank 1 of 4")
    assert any("chose search.beam 2 and network.width 8" in t for t in page.get_texts("figcaption"))
    assert page.get_texts("#left-out li") == [f"{MARKUP} (train): cannot be decoded"]
    assert chromium.title == "d · capmill report"
    page.assert_no_errors()


def test_the_gallery_holds_eight_models_of_any_kind(chromium, large_report):
    page, first = Page(chromium, large_report), ".card:first-child"
    assert page.get_texts(f"{first} .name") == [
        "Baseline",
        MARKUP,
        "m2",
        "m3",
        "m4",
        "m5",
        "theirs",
        "s-2-8",
    ]
    assert len(set(page.evaluate_all(f"{first} .dot", "e.style.background"))) == 8
    assert page.evaluate_all(f"{first} .word", "e.title")[:2] == ["probability 50%", ""]
    assert page.get_texts(f"{first} .sentence")[6] == "an empty caption"
    assert page.search("7010") == ["video7010"] and page.get_texts(".sentence")[6] == "no caption"
    assert page.search("sleeping") == ["c03"] and page.get_texts(".card .LFT") == ["Cat,"]


def test_search_finds_whole_words_and_phrases_and_marks_them(chromium, large_report):
    page = Page(chromium, large_report)
    assert page.search("CAT") == ["c01", "c02", "c03", "video7010"]
    assert page.get_texts(".card mark") == ["cat", "cats", "cat", "Cat", "cat"]
    assert page.search("cats") == page.search("cát,") == ["c01", "c02", "c03", "video7010"]
    assert page.search("catch OR sleeping") == ["c00", "c03"]
    assert not page.find_element("#no-match").is_displayed()
    assert page.search("black cat") == ["c01", "c02", "video7010"]
    assert page.search('"black cat"') == ["c01", "video7010"]
    assert page.get_texts(".card mark") == ["black", "", "cat", "black cat"]
    assert page.search("cat*")[0] == "c00" and page.get_texts(".card mark")[0] == "catch"
    assert page.search("猫") == ["video7010"]
    assert page.search('"dog the"') == page.search("(.[\\") == []
    assert page.find_element("#no-match").is_displayed()
    page.assert_no_errors()


def test_sorting_by_one_model_and_by_a_difference(chromium, large_report):
    page = Page(chromium, large_report)
    assert page.sort("Best first: Baseline")[:2] == ["video7010", "c43"]
    assert page.sort("Worst first: Baseline")[:2] == ["c00", "c01"]
    assert page.sort("Baseline ahead of theirs")[0] == "c43"  # theirs lacks the last clip
    assert page.get_texts(".difference")[:2] == ["+36.0 CIDEr", "+35.0 CIDEr"]
    assert page.sort("theirs ahead of Baseline")[0] == "c00"
    page.sort("Baseline and theirs differ most")
    sizes = [float(text[1:].split()[0]) for text in page.get_texts(".difference")]
    assert sizes[0] >= 36 and sizes == sorted(sizes, reverse=True)


def test_back_restores_the_list_with_its_controls(chromium, large_report):
    def get_state():
        return page.evaluate_all("#search, #sort", "e.value"), page.get_texts(".card h3")

    page = Page(chromium, large_report)
    page.search("black")
    page.sort("Best first: Baseline")
    before = get_state()
    chromium.get("about:blank")
    chromium.back()
    assert get_state() == before and before[1] == ["video7010", "c02", "c01"]
    page.find_element("nav a").click()
    page.search("sleeping")
    chromium.back()
    WebDriverWait(chromium, 30).until(lambda _: get_state() == before)


def test_show_more_moves_the_keyboard_to_the_first_new_clip(chromium, large_report):
    page = Page(chromium, large_report)
    for first_new in ("c20", "c40"):
        page.find_element("#more").send_keys(Keys.ENTER)
        assert page.get_texts(":focus h3") == [first_new]
    assert not page.find_element("#more").is_displayed()


def test_settings_give_the_values_used_and_what_differs(chromium, large_report):
    page = Page(chromium, large_report)
    cells = page.evaluate_all("#differences tbody tr", "[...e.cells].map(cell => cell.textContent)")
    rows = {key: values for key, *values in cells}
    assert rows["network.width"][:3] == ["32", "64", "64"] and "network.heads" not in rows
    assert rows["reranker.match"][:2] == ["–", "google/siglip@7fd15f0"]
    listed = page.get_texts("#settings details:first-of-type dd")
    assert {"17 (auto)", "3 (auto)", "google/siglip@7fd15f0, 8 points, float32"} <= set(listed)
    assert "64 Baseline has 32" in page.get_texts("#settings details:nth-of-type(2) dd")


def test_a_narrow_screen_shows_every_gain_and_legible_frames(chromium, large_report):
    page = Page(chromium, large_report, width=375)
    edges = page.evaluate_all(
        "#scores .test *, #scores .verdict *", "e.getBoundingClientRect().right"
    )
    assert min(edges) > 0 and max(edges) <= 375
    assert min(page.evaluate_all(".frames span", "e.offsetWidth")) >= 80
    page.find_element("#words .scroll.wide")  # a table that is cut off says so
    assert not page.get_texts("#scores .wide")
    page.assert_no_errors()


def test_predictions_alone_on_a_dataset_that_is_all_test(chromium, tmp_path):
    page = Page(chromium, Study(tmp_path, make_clips(3)).add("theirs", 30).write_report())
    assert page.get_texts("#headline") == [
        "theirs has a test CIDEr of 30.0 (95% interval 30.0 to 30.0)."
    ]
    assert len(page.get_texts(".card")) == 3 and not page.get_texts("#plots, .frames, .validation")
    page.assert_no_errors()


def test_the_workflows_own_page(chromium, finished):
    page = Page(chromium, finished.directory / "results/tiny_report.html")
    assert len(page.get_texts(".card > .frames")) == 4
    assert "–" not in page.get_texts("#times tbody td")
    assert page.search("YELLOW box") == ["019 <b>é'$(x)"]
    for summary in chromium.find_elements("css selector", ".card summary"):
        summary.click()
    page.find_element(".steps button").click()
    assert MARKUP in page.get_texts(".card li") and chromium.title == "tiny · capmill report"
    assert page.get_texts(".group")[0].startswith("“<start>” 100%")
    assert "semantic group" in page.find_element(".card .method").text
    page.assert_no_errors()

    with open(finished.directory / "results/tiny/rsfd/seed0/scores.csv", encoding="utf-8") as file:
        ciders = [float(row["CIDEr"]) for row in csv.DictReader(file)]
    expected = finished.json("results/tiny_rsfd.json")["metrics"]["CIDEr"]
    assert sum(ciders) / 4 == pytest.approx(expected, abs=0.001)
