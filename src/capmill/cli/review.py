"""capmill review"""

import os
import secrets
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn

from capmill.collections.review.server import create_app
from capmill.collections.review.session import ReviewSession
from capmill.inference.collection_search import Collection
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.runtime.program import defer_garbage_collection
from capmill.runtime.progress import log
from capmill.settings.config import load_project_config
from capmill.video.workers import WorkerPool


def run(collection: str, port: int, configfile: Path | None) -> None:
    config = load_project_config(configfile)
    if collection not in config.collections:
        raise make_unknown_name_error("collection", collection, config.collections)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise CapmillError(f"Port {port} cannot be used ({error}). Pass another --port.") from None
    with defer_garbage_collection():
        searcher = Collection(collection).searcher
    videos, token = (
        os.path.expanduser(config.collections[collection].videos),
        secrets.token_urlsafe(),
    )
    with (
        listener,
        TemporaryDirectory() as directory,
        WorkerPool(2, config.machine.video_seconds) as workers,
    ):
        app = create_app(
            ReviewSession(collection, searcher, videos, workers, Path(directory)), token
        )
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/", flush=True)
        log.info(
            f"Decisions are saved in {searcher.corrections_file.path}. Ctrl-C stops the server."
        )
        options = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        uvicorn.Server(options).run([listener])
