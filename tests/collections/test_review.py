"""`capmill review` as a process, through HTTP and in Chromium."""

import http.client
import json
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from archives import read_table
from browser import get_texts, wait_until
from ffmpeg import ffmpeg
from footage import CLIPS, MODEL, join
from projects import CONFIG, Project
from selenium.webdriver import ActionChains, Keys

from capmill.cli.main import main

CORRECTIONS = Path("corrections/archive.csv")
MARKUP = '<img src=x onerror="document.title=1"> a box'


@contextmanager
def run_server():
    """Yield the URL. The process ends by SIGKILL."""
    command = [sys.executable, "-m", "capmill", "review", "archive"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def send_request(url, path, body=None, **headers):
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        path = path if path.startswith("/") else parts.path + path
        connection.request(
            "POST" if body else "GET",
            path,
            body and json.dumps(body),
            {"Content-Type": "application/json"} | headers,
        )
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture
def project(here):
    """One ProRes recording of ten shots."""
    main(["init", "."])
    Path("videos").mkdir()
    ffmpeg("-i", join("joined.mp4", CLIPS[:10]), "-c:v", "prores", "videos/film.mov")
    dataset = {
        "collection": "archive",
        "features": "quick",
        "report": ["original", "rsfd"],
        "recipes": CONFIG["datasets"]["tiny"]["recipes"],
    }
    collection = {"videos": "videos", "model": str(MODEL), "shots": True}
    config = {
        "feature_sets": CONFIG["feature_sets"],
        "collections": {"archive": collection},
        "datasets": {"mine": dataset},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))
    project = Project(here)
    project.build("collect", collection="archive")
    return project


def test_only_the_token_s_holder_reaches_only_the_collection(project):
    with run_server() as url:
        assert url.startswith("http://127.0.0.1:")
        assert send_request(url, "videos/0", Range="bytes=4-7") == (206, b"ftyp")
        for path in ("/", "/summary", "/wrong/summary", "/docs"):
            assert send_request(url, path)[0] == 403
        assert send_request(url, "summary", Host="example.org")[0] == 403
        decision = {"expected": {"review": None}, "decision": {"review": "rejected"}}
        assert send_request(url, "clips/0", decision, Origin="http://localhost:1")[0] == 403
        for path in ("videos/10", "videos/-1", "videos/..%2Fconfig.yaml", "../config.yaml"):
            assert send_request(url, path)[0] in (404, 422)
    assert not CORRECTIONS.exists()


def test_a_stale_tab_overwrites_nothing_and_a_bad_file_is_reported(project):
    with run_server() as url:
        (clip,) = json.loads(send_request(url, "clips?index=0")[1])
        bodies = [
            {"expected": clip, "decision": {"review": "corrected", "caption": t}} for t in "ab"
        ]
        assert [send_request(url, "clips/0", body)[0] for body in bodies] == [200, 409]
        assert [(r["caption"], r["model_caption"]) for r in read_table(CORRECTIONS)] == [
            ("a", clip["caption"])
        ]
        CORRECTIONS.write_text("video,start,end,caption,note\nfilm.mov,0.1,2,b,mine\n")
        bodies[0]["expected"] = {"review": "corrected", "caption": "b"}
        assert send_request(url, "clips/0", bodies[0])[0] == 200
        assert [(r["start"], r["caption"], r["note"]) for r in read_table(CORRECTIONS)] == [
            ("0.0", "a", "mine")
        ]
        CORRECTIONS.write_text(content := "video,caption,status\nfilm.mov,x,unsure\n")
        status, message = send_request(url, "clips/1", bodies[0])
        assert status == 422 and b"row 2" in message and CORRECTIONS.read_text() == content


def test_corrections_survive_a_kill_train_a_model_and_reach_the_subtitles(project, chromium):
    def press_keys(*keys, review_count):
        ActionChains(chromium).send_keys(*keys).perform()
        wait_until(chromium, f"summary.reviewCount === {review_count} && !drafts.size")
        chromium.execute_async_script("pendingTasks.then(arguments[0])")

    with run_server() as url:
        chromium.get(url)
        wait_until(chromium, "document.querySelectorAll('.card').length === 10")
        assert (confidences := get_texts(chromium, ".confidence")) == sorted(confidences)
        chromium.find_element("css selector", ".card").click()
        wait_until(chromium, "player.src.includes('previews') && player.videoWidth === 128")
        press_keys("e", MARKUP, Keys.ENTER, review_count=1)
        press_keys("r", review_count=2)
        press_keys("u", review_count=1)
        press_keys("a", "r", review_count=3)
    ActionChains(chromium).send_keys("e", "unsaved", Keys.ENTER).perform()
    wait_until(chromium, "byId('failure').textContent.startsWith('Not saved')")
    assert chromium.find_element("id", "editor").get_attribute("value") == "unsaved"
    chromium.execute_script("drafts.clear()")
    assert [row["status"] for row in read_table(CORRECTIONS)] == [
        "corrected",
        "accepted",
        "rejected",
    ]

    with run_server() as url:
        chromium.get(url)
        wait_until(chromium, "document.querySelectorAll('.unreviewed').length === 7")
        assert get_texts(chromium, ".corrected .caption") == [MARKUP]
        assert chromium.title == "archive · capmill review"
        chromium.find_element("css selector", ".card").click()
        wait_until(chromium, "dialog.open")
        for count in range(4, 11):
            press_keys("e", "a tile expands", Keys.ENTER, review_count=count)

    project.build("report", dataset="mine")
    assert project.captions("rsfd", "mine") == ["a tile expands"]
    assert "original" in Path("results/mine_report.md").read_text()
    assert project.result("original", "mine")["data"]["splits"]["train"]["clips"] == 7
    project.build("collect", collection="archive")
    subtitles = Path("results/archive/subtitles/film.vtt").read_text()
    assert "a tile expands" in subtitles and "&lt;img src=x" in subtitles
    assert main(["clean", "--delete"]) == 0 and len(read_table(CORRECTIONS)) == 10
