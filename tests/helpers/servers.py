"""A loopback server that records what it is sent, and answers, forwards or misbehaves as a test
says. And gunicorn, on loopback too."""

import contextlib
import http.client
import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    body: bytes
    at: float
    client_port: int

    @property
    def json(self):
        return json.loads(self.body)


def respond(body, status=200, **headers):
    """An answer. A body that is not text or bytes is sent as JSON."""
    text = body if isinstance(body, str | bytes) else json.dumps(body)
    payload = text.encode() if isinstance(text, str) else text

    def answer(handler, request):
        handler.send_response(status)
        for name, value in {"content_type": "application/json", **headers}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.send_header("content-length", str(len(payload)))
        handler.end_headers()
        if handler.command != "HEAD":
            handler.wfile.write(payload)

    return answer


def failure(status, message="it went wrong", headers=None, **error):
    return respond({"error": {"message": message, **error}}, status, **(headers or {}))


def chat_body(content="ok", finish="stop", usage=(1000, 1000), model=None, **message):
    choice = {"finish_reason": finish, "message": {"role": "assistant", "content": content}}
    choice["message"] |= message
    tokens = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return {"choices": [choice], "usage": tokens, "model": model}


def chat(*arguments, **options):
    return respond(chat_body(*arguments, **options))


def computed(choose):
    """An answer that depends on the request."""
    return lambda handler, request: choose(request)(handler, request)


def forward(request, url, keeps_host=True):
    """Pass a request on as a reverse proxy does, and return an answer with what came back."""
    upstream = url.removeprefix("http://")
    headers = request.headers | {"connection": "close", "x-forwarded-for": "127.0.0.1"}
    if not keeps_host:
        headers |= {"host": upstream, "x-forwarded-host": request.headers["host"]}
    with contextlib.closing(http.client.HTTPConnection(upstream, timeout=60)) as connection:
        connection.request(request.method, request.path, request.body, headers)
        response = connection.getresponse()
        kept = {name.lower().replace("-", "_"): value for name, value in response.getheaders()}
        for name in ("connection", "content_length", "date", "server", "transfer_encoding"):
            kept.pop(name, None)
        return respond(response.read(), response.status, **kept)


def hang(handler, request):
    handler.server.stopping.wait(120)
    handler.close_connection = True


def dripping(start, drop):
    def answer(handler, request):
        handler.close_connection = True
        handler.wfile.write(start)
        while not handler.server.stopping.wait(0.1):
            handler.wfile.write(drop)

    return answer


drip = dripping(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", b"1\r\n \r\n")
drip_headers = dripping(b"HTTP/1.1 200 OK\r\nx-slow: ", b"a")


def reset(handler, request):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.close_connection = True


def half_a_body(handler, request):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nYou can have a refund")
    handler.close_connection = True


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        port = self.client_address[1]
        request = Received(self.command, self.path, headers, body, time.monotonic(), port)
        with self.server.lock:
            self.server.requests.append(request)
            answers = self.server.answers
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
        with contextlib.suppress(ConnectionError):
            answer(self, request)

    do_GET = do_HEAD = do_PUT = do_POST

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.requests = []
        self.answers = [chat()]
        self.lock = threading.Lock()
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def will(self, *answers):
        """Give these answers in turn, and the last one from then on."""
        self.answers = list(answers)

    @property
    def last(self):
        return self.requests[-1]

    def model(self, name="openai", model="gpt-6-luna", **options):
        """A model provider that calls this server."""
        base_url = self.url + ("/v1" if name == "openai" else "")
        return {"name": name, "model": model, "options": {"base_url": base_url, **options}}

    def bot(self, **options):
        """An `http` provider that calls this server."""
        defaults = {"url": f"{self.url}/chat", "body": {"message": "{prompt}"}}
        options = {key: value for key, value in (defaults | options).items() if value is not None}
        return {"name": "http", "options": options}

    def __exit__(self, *error):
        self.stopping.set()
        self.shutdown()
        super().__exit__(*error)


@contextlib.contextmanager
def gunicorn(project, app, *flags, **variables):
    """Serve a WSGI app from the project's folder with three workers, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--workers", "3", "--threads", "4", *flags]
        command += ["--bind", f"fd://{listener.fileno()}", "--no-control-socket", app]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | variables
        with subprocess.Popen(
            command, cwd=project.folder, env=env, pass_fds=[listener.fileno()]
        ) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.terminate()
