"""The HTTP interface of the review page. Every path starts with the secret token."""

import json
import mimetypes
import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse

from capmill.collections.page import render_page
from capmill.collections.review.session import ConflictError, Decision, ReviewSession
from capmill.collections.search import Order
from capmill.runtime.errors import CapmillError
from capmill.storage.files import Json

_LOOPBACK_HOSTS = "127.0.0.1", "localhost", "::1"  # with any port, as through an SSH tunnel
_MAX_BODY_BYTES, _MAX_CLIPS_PER_REQUEST = 200_000, 200
_HEADERS = {
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def _is_authorised(request: Request, token: str) -> bool:
    """The host check defeats DNS rebinding, and the origin check other sites' requests."""
    host, given = request.headers.get("host", ""), request.scope["path"][1:].partition("/")[0]
    try:
        is_loopback = urlsplit(f"//{host}").hostname in _LOOPBACK_HOSTS
    except ValueError:
        return False
    is_same_origin = request.headers.get("origin", f"http://{host}") == f"http://{host}"
    return is_loopback and is_same_origin and secrets.compare_digest(given.encode(), token.encode())


def create_app(session: ReviewSession, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guard_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if not _is_authorised(request, token):
            return JSONResponse({"detail": "Open the URL that `capmill review` printed."}, 403)
        if int(request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
            return JSONResponse(
                {"detail": f"The limit of a request is {_MAX_BODY_BYTES:,} bytes."}, 413
            )
        response = await call_next(request)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(CapmillError)
    @app.exception_handler(OSError)
    def report_error(request: Request, error: Exception) -> Response:
        statuses = {ConflictError: 409, FileNotFoundError: 404, CapmillError: 422, OSError: 507}
        status = next(status for kind, status in statuses.items() if isinstance(error, kind))
        return JSONResponse({"detail": str(error)}, status)

    app.include_router(_create_router(session), prefix=f"/{token}")
    return app


def _create_router(session: ReviewSession) -> APIRouter:
    router = APIRouter()

    def validate_index(index: int) -> int:
        if not 0 <= index < session.clip_count:
            raise HTTPException(404, f"There is no clip {index}.")
        return index

    valid_index = Depends(validate_index)

    @router.get("/")
    def get_page() -> Response:
        settings = {"segmented": session.searcher.is_segmented}
        return HTMLResponse("".join(render_page(session.title, settings, None)))

    @router.get("/summary")
    def get_summary() -> Json:
        return session.summarise_collection()

    @router.get("/indices")
    def list_indices(query: str = "", order: Order = "doubtful", directory: str = "") -> Response:
        """All of them, so that the page's order stays fixed while clips are reviewed."""
        return JSONResponse(session.list_indices(query, order, directory))

    @router.get("/clips")
    def read_clips(
        index: Annotated[list[int], Query(max_length=_MAX_CLIPS_PER_REQUEST)],
    ) -> Response:
        return Response(
            json.dumps(session.read_clips(list(map(validate_index, index)))),
            media_type="application/json",
        )

    @router.post("/clips/{index}")
    def save_decision(
        expected: Annotated[Decision, Body()],
        decision: Annotated[Decision, Body()],
        index: int = valid_index,
    ) -> Json:
        review_count = session.save_decision(index, expected, decision)
        return {"clip": session.read_clips([index])[0], "reviewCount": review_count}

    @router.get("/thumbnails/{index}")
    def get_thumbnail(index: int = valid_index) -> Response:
        content = session.read_thumbnail(index)
        return Response(
            content,
            200 if content else 404,
            {"Cache-Control": "private, max-age=3600"},
            "image/webp",
        )

    @router.get("/videos/{index}")
    def get_video(index: int = valid_index) -> Response:
        if os.path.isdir(path := session.locate_video(index)):
            raise HTTPException(415, "A directory of frames must be transcoded.")
        media_type = mimetypes.guess_type(path)[0] or ""
        media_type = media_type if media_type.startswith("video/") else "application/octet-stream"
        return FileResponse(path, media_type=media_type, filename=os.path.basename(path))

    @router.post("/previews/{index}")
    def create_preview(index: int = valid_index) -> None:
        session.transcode_clip(index)

    @router.get("/previews/{index}")
    def get_preview(index: int = valid_index) -> Response:
        return FileResponse(session.transcode_clip(index), media_type="video/mp4")

    return router
