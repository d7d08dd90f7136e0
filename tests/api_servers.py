"""OpenAI-compatible servers on loopback: one that fails as it is told to, and a real vLLM."""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.projects import _ENVIRONMENT


@dataclass
class Answer:
    body: object = b""
    """Bytes are sent as they are, and anything else as JSON."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    fault: str | None = None
    """`hang`, `drip`, `drop` (no answer at all) or `cut` (half of the body)."""


def completion(text, finish_reason="stop", tokens=(10, 5), **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    usage = tokens and dict(zip(("prompt_tokens", "completion_tokens", "total_tokens"), tokens, strict=False))
    return Answer({"choices": [choice], "usage": usage})


def error(status, message="Something is wrong.", code=None, headers=None):
    return Answer({"error": {"message": message, "code": code}}, status, headers or {})


@dataclass
class Seen:
    body: dict
    authorization: str
    at: float


class FaultyServer(ThreadingHTTPServer):
    """Gives the answers in `script` in turn, and then `usual`, which by default repeats the last message."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = []
        self.seen = []
        self.usual = lambda body: completion(body["messages"][-1]["content"])
        self.key = None
        self.in_flight = self.most_in_flight = self.connections = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def get_request(self):
        with self.lock:
            self.connections += 1
            return super().get_request()

    def close_request(self, request):
        super().close_request(request)
        with self.lock:
            self.connections -= 1

    def drain(self):
        """Waits until it has read all that was sent. A client that stops leaves requests on their way."""
        deadline = time.monotonic() + 60
        while True:
            with self.lock:
                if not (self.connections or select.select([self.socket], [], [], 0)[0]):
                    return
            assert time.monotonic() < deadline, "a client left a connection open"
            time.sleep(0.01)

    def answer(self, body, authorization):
        with self.lock:
            self.seen.append(Seen(body, authorization, time.monotonic()))
            if self.key and authorization != f"Bearer {self.key}":
                return error(401, f"Incorrect API key provided: {authorization}", "invalid_api_key")
            if self.script:
                return self.script.pop(0)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return self.usual(body)
        finally:
            with self.lock:
                self.in_flight -= 1


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client gave up
            super().handle()

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        sent = self.rfile.read(length)
        if len(sent) < length:
            return
        answer = self.server.answer(json.loads(sent), self.headers["Authorization"])
        if answer.fault == "hang":
            self.server.closing.wait()
        if answer.fault in ("hang", "drop"):
            return
        data = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        length = {"drip": 10**6, "cut": 2 * len(data) + 2}.get(answer.fault, len(data))
        self.send_response(answer.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": length, **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
        while answer.fault == "drip" and not self.server.closing.wait(0.01):
            self.wfile.write(b" ")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def vllm_server(model, key_variable, log):
    """Yields the URL of `vllm serve`, and meanwhile keeps its key in `key_variable`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    key = secrets.token_hex(16)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.folder())]
    command += ["--served-model-name", model.name, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--enforce-eager", "--max-model-len", "512"]
    # On the CPU, a seeded request whose prompt is read in two steps kills vLLM.
    command += ["--no-enable-chunked-prefill"]
    environment = _ENVIRONMENT | {"VLLM_API_KEY": key, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while not _is_healthy(port):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"vllm serve did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.5)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(key_variable, key)
            yield f"http://127.0.0.1:{port}/v1"
    finally:
        # The whole group, and twice: the engine's own process can outlive the server's.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(server.pid, number)
                server.wait(20)


def _is_healthy(port):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
