"""The same build from a server on loopback that takes 200 ms to answer, and from the disk."""

import math
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.commands import build, copies, write_manifest
from benchmarks.harness import Bench


class _Slow(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        time.sleep(0.2)
        with self.send_head() as file:
            self.connection.sendfile(file)

    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def run(bench: Bench) -> None:
    rows, local = [(clip, "a caption") for clip in bench.videos], bench.scratch / "local.csv"
    count = math.ceil(2 * bench.seconds / build(copies(local, rows, 2)).seconds)
    copies(local, rows, count)
    with _Server(("127.0.0.1", 0), partial(_Slow, directory=bench.clips)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        urls = [(f"{url}/{clip.name}?{copy}", caption) for copy in range(count) for clip, caption in rows]
        remote = write_manifest(bench.scratch / "remote.csv", urls)
        contenders = {
            "prep --download": partial(build, remote, "--download"),
            "prep, local": partial(build, local),
        }
        bench.race("Downloads, to local files", contenders, items=len(urls), unit="clips", target=0.85)
        server.shutdown()
