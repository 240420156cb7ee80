"""Servers on loopback."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def free_ports(count):
    """A closed connection lingers on each for a minute, so that the system gives it to nobody else."""
    ports = []
    for _ in range(count):
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
            server.accept()[0].close()
            ports.append(server.getsockname()[1])
    return ports


def wait_for(condition, seconds=60, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


@contextmanager
def running(command, **options):
    """A process group that is killed afterwards."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def answer_range(self, data, count=lambda size: None, **headers):
        """A file, or the range of it that was asked for. `count` is first told how many bytes that is."""
        headers["ETag"] = f'"{sha256(data).hexdigest()}"'
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            count(len(data))
            self.answer(200, data, **headers)
            return
        start = int(asked[1])
        part = data[start : int(asked[2] or len(data)) + 1]
        sent = f"{start}-{start + len(part) - 1}" if part else "*"
        count(len(part))
        self.answer(206 if part else 416, part, Content_Range=f"bytes {sent}/{len(data)}", **headers)

    def log_message(self, *_):
        pass


@contextmanager
def http_server(get, methods=("GET",)):
    """The URL of a server that calls `get(handler)` for each request."""
    server_class = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 128})
    with server_class(("127.0.0.1", 0), type("Get", (Handler,), {f"do_{m}": get for m in methods})) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def file_server(files):
    """The URL of a dict of files, or of a folder, and a list that gets each answer's name and size."""
    served = []

    def get(handler):
        name = unquote(handler.path[1:])
        if isinstance(files, dict):
            data = files.get(name)
        else:
            data = (files / name).read_bytes() if (files / name).is_file() else None
        if data is None:
            handler.answer(404)
        else:
            handler.answer_range(data, lambda size: served.append((name, size)))

    with http_server(get) as url:
        yield url, served
