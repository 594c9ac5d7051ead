"""Downloads from a local mock of the hub, with the layout of the public mirrors."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from projects import Project

from capmill.datasets.download import MIRRORS


@pytest.fixture
def hub(tmp_path):
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = files.get(self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project = Project(tmp_path / "project")
        project.directory.mkdir()
        project.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
        }
        yield project, files
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "repository", "archive", "captions"),
    [
        ("msrvtt", "MSR-VTT", "MSRVTT_Videos.zip", "MSRVTT_data.json"),
        ("msvd", "MSVD", "MSVD_Videos.zip", "AllVideoDescriptions.txt"),
    ],
)
def test_files_are_written_to_the_default_dataset_paths(hub, name, repository, archive, captions):
    (project, files), buffer = hub, io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for member in (
            "video/a.mp4",
            "video/-b.avi",
            "../../outside.mp4",
            "__MACOSX/._a.mp4",
            "notes.sh",
        ):
            zip_file.writestr(member, member)
    base = f"/datasets/friedrichor/{repository}/resolve/{MIRRORS[name].revision}"
    files |= {f"{base}/{archive}": buffer.getvalue(), f"{base}/raw_data/{captions}": b"captions"}
    project.python("-m", "capmill", "download", name)
    root = project.directory / "data" / name
    assert sorted(path.name for path in (root / "videos").iterdir()) == [
        "-b.avi",
        "a.mp4",
        "outside.mp4",
    ]
    assert (root / "captions" / captions).read_text() == "captions"
    (root / "videos/a.mp4").write_text("mine")
    (root / "videos/-b.avi").unlink()
    project.python("-m", "capmill", "download", name)
    assert [(root / "videos" / file).read_text() for file in ("a.mp4", "-b.avi")] == [
        "mine",
        "video/-b.avi",
    ]


def test_a_failure_names_the_paths_for_a_manual_copy(hub):
    output = hub[0].python("-m", "capmill", "download", "msvd", fails=True)
    assert "data/msvd/videos" in output and "Traceback" not in output
