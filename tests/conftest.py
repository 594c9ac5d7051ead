import os
import shutil
from pathlib import Path

import pytest

# Tests run side by side, and so do the jobs that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("CAPMILL_TEST_DATA"):
        pytest.skip("needs real clips and captions: set CAPMILL_TEST_DATA (docs/development.md)")
    return Path(os.environ["CAPMILL_TEST_DATA"])


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def project(finished, tmp_path):
    """A copy of the finished project, to change."""
    return finished.copy(tmp_path / "moved here")


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A tiny project whose report has been built by the real workflow. Copy it to change it."""
    from filelock import FileLock
    from projects import Project

    base = tmp_path_factory.getbasetemp()
    base = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    project = Project(base / "a finished project")
    with FileLock(base / "finished.lock"):
        if not project.directory.exists():
            project.create()
            project.run("results/tiny_report.html")
    assert (project.directory / "results/tiny_report.html").exists()
    project.built = {job.output: job.spec.digest for job in project.plan("report")[1]}
    return project


@pytest.fixture(scope="module")
def chromium():
    from selenium import webdriver

    if not (shutil.which("chromedriver") and shutil.which("chromium")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    for flag in quiet.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    # Back then loads the page again, as it does once a browser has dropped it from memory.
    options.add_argument("--disable-back-forward-cache")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver
