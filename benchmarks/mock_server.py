"""A mock of an OpenAI-compatible server on loopback, for the tests and `caption_server`."""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

Response = tuple[int, Any] | tuple[int, Any, dict[str, str]]  # status, JSON or bytes, headers


def build_reply(*texts: str | None, finish_reason: str = "stop", **fields: Any) -> Response:
    message, logprobs = fields.get("message", {}), fields.get("logprobs")
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": text} | message,
            "finish_reason": finish_reason,
            "logprobs": logprobs and {"content": [{"logprob": value} for value in logprobs]},
        }
        for index, text in enumerate(texts)
    ]
    return 200, {"choices": choices, "usage": {"prompt_tokens": 100, "completion_tokens": 7}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: "MockServer"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.authorization = self.headers["Authorization"]
        self.server.connections.add(self.connection)
        status, content, *headers = self.server.respond(body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(OSError):  # the client may have timed out
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **dict(*headers)}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments: Any) -> None:
        pass


class MockServer(ThreadingHTTPServer):
    """`respond` maps a request's body to its response. Leaving the context drops all connections."""

    request_queue_size, block_on_close = 256, False

    def __init__(self, respond: Callable[[bytes], Response], port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.respond, self.authorization = respond, ""
        self.connections: set[socket.socket] = set()
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def serve_with_latency(latency: float, slot_count: int) -> None:
    """Print the base URL, and serve until standard input closes."""
    slots = threading.Semaphore(slot_count)

    def respond(body: bytes) -> Response:
        with slots:
            time.sleep(latency)
        return build_reply("A man is talking.")

    with MockServer(respond) as server, suppress(EOFError):
        print(server.base_url, flush=True)
        input()


if __name__ == "__main__":
    serve_with_latency(0.2, 64)
