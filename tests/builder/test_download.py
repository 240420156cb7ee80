import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from prep import build_dataset
from prep.media import download, kept
from prep.media.remote import http
from tests.built import SMALL, numbers, reasons, rejected, samples, write_manifest
from tests.servers import file_server, http_server


def test_each_kind_of_answer(videos, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0.01)
    video, asked = (videos / "1.mp4").read_bytes(), defaultdict(list)

    def get(handler):
        name = handler.path[1:]
        asked[name].append(time.monotonic())
        first = len(asked[name]) == 1
        if name in ("moved", "loop"):
            handler.answer(302, Location="/plain" if name == "moved" else "/loop")
        elif name in ("404", "503"):
            handler.answer(int(name))
        elif name == "429_once" and first:
            handler.answer(429, Retry_After=1)
        elif name == "cut" or (name == "cut_once" and first):
            handler.answer(200, video[:999], Content_Length=len(video))
        elif name in ("large", "large_unannounced"):
            handler.answer(200, bytes(2 << 20), Content_Length=2 << 20 if name == "large" else None)
        else:
            handler.answer(200, video)

    failing = {"404": "404", "503": "503", "loop": "redirects", "cut": "cut the transfer"}
    failing |= {"large": "--max-download", "large_unannounced": "--max-download"}
    names, out = [*failing, "plain", "moved", "429_once", "cut_once"], tmp_path / "out"
    with http_server(get) as url:
        source = write_manifest(tmp_path / "m.csv", [(f"{url}/{name}", name) for name in names])
        build_dataset(source, out, download=True, max_download=0.001, **SMALL)
    assert [numbers(sample) for sample in samples(out)] == [[106, 118, 130, 142]] * 4
    for line, cause in zip(rejected(out), failing.values(), strict=True):
        assert cause in line["message"].removeprefix(line["source"])
    assert (len(asked["404"]), len(asked["503"])) == (1, 4)
    assert asked["429_once"][1] - asked["429_once"][0] >= 1


def test_nothing_is_requested_without_the_flag_and_a_host_gets_few_connections(videos, tmp_path):
    open_now, seen, lock = [], [], threading.Lock()
    three_at_once = threading.Event()

    def get(handler):
        with lock:
            open_now.append(handler)
            seen.append(len(open_now))
            if len(open_now) == 3:
                three_at_once.set()
        three_at_once.wait(20)
        time.sleep(0.05)  # A fourth connection would show meanwhile.
        open_now.remove(handler)
        handler.answer(200, (videos / handler.path[1:]).read_bytes())

    with http_server(get) as url:
        rows = [(videos / "0.mp4", "local"), *((f"{url}/{n}.mp4", "remote") for n in range(1, 12))]
        source, out = write_manifest(tmp_path / "m.csv", rows), tmp_path / "out"
        assert build_dataset(source, out, **SMALL).dataset.counts.reasons == {"needs_download": 11}
        assert seen == []
        build_dataset(source, out, download=True, retry_rejected=True, connections=3, **SMALL)
    assert (len(seen), max(seen)) == (11, 3)
    assert [numbers(sample)[0] for sample in samples(out)] == list(range(6, 1200, 100))


def fetch(url, folder):
    downloader = download.Downloader(str(folder), connections=1, timeout=60, max_gb=1)
    try:
        return downloader.start(url).result()
    finally:
        downloader.close()


def test_a_transfer_that_stalls_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(http, "_STALL", 0.1)

    def get(handler):
        handler.answer(200, b"some", Content_Length=999)
        with suppress(ConnectionError):
            handler.rfile.read()  # This lasts until the client leaves.

    with http_server(get) as url:
        assert "stalled" in fetch(url, tmp_path).message


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%7Eb%2fc/./d%28.mp4?sig=x%2Fy%3D%3d&e=1%3A2+3&f=%7E", None),
        ("/a b/ё.mp4?q=100% {é}#t=3", "/a%20b/%D1%91.mp4?q=100%25%20%7B%C3%A9%7D"),
    ],
)
def test_a_url_is_sent_as_written_and_so_is_a_redirect(written, sent, tmp_path):
    asked = []

    def get(handler):
        asked.append(handler.path)
        if len(asked) == 1:
            location = (url + written).encode().decode("latin-1")
            handler.answer(302, Location=location, Content_Security_Policy="x" * 50_000)
        else:
            handler.answer(200, b"media")

    with http_server(get) as url:
        assert fetch(url + written, tmp_path) == b"media"
    assert asked == [sent or written] * 2


def test_only_a_large_body_touches_the_disk_and_a_cut_one_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0.01)
    large, asked = bytes(range(256)) * 4096, []

    def get(handler):
        asked.append(handler.path)
        body = large if handler.path == "/large" else b"small"
        handler.answer(200, body[:-9] if len(asked) == 2 else body, Content_Length=len(body))

    with http_server(get) as url:
        assert (fetch(f"{url}/small", tmp_path), list(tmp_path.iterdir())) == (b"small", [])
        file = Path(fetch(f"{url}/large", tmp_path))
    assert (file.read_bytes(), list(tmp_path.iterdir()), len(asked)) == (large, [file], 3)


def test_a_redirect_does_not_lead_to_a_metadata_address(tmp_path, monkeypatch):
    """A server of our own, under a name that is made to count as one, stands in for it."""
    monkeypatch.setattr(http, "is_metadata_address", "localhost".__eq__)
    with file_server({"a": b"secret"}) as (inner, served):
        target = f"{inner.replace('127.0.0.1', 'localhost')}/a"
        with http_server(lambda handler: handler.answer(302, Location=target)) as url:
            assert "metadata address" in fetch(url, tmp_path).message
    assert (served, list(tmp_path.iterdir())) == ([], [])


def test_media_whose_server_opts_out_of_training_is_rejected_until_the_flag_is_given(videos, tmp_path):
    refusing = [["noai"], ["noindex, NoImageAI"], ["nofollow", "noai"], ["clip-prep: noindex, noai"]]
    refusing += [["unavailable_after: Fri, 25 Jun 2100 15:00:00 GMT, noai"]]
    allowing = [[], ["noindex"], ["otherbot: noindex, noai"], ["noairport"]]

    def get(handler):
        video = (videos / "1.mp4").read_bytes()
        handler.send_response(200)
        for value in (refusing + allowing)[int(handler.path[1:])]:
            handler.send_header("X-Robots-Tag", value)
        handler.end_headers()
        with suppress(ConnectionError):
            handler.wfile.write(video)

    with http_server(get) as url:
        source, out = (
            write_manifest(tmp_path / "m.csv", [(f"{url}/{n}", "a") for n in range(9)]),
            tmp_path / "out",
        )
        build_dataset(source, out, download=True, **SMALL)
        assert reasons(out) == dict.fromkeys(range(5), "opted_out")
        build_dataset(source, out, download=True, retry_rejected=True, ignore_noai=True, **SMALL)
    assert (len(samples(out)), reasons(out)) == (9, {})


@pytest.mark.parametrize(("cut", "room_for_all"), [("scenes", True), ("window", False)])
def test_media_that_is_cut_is_fetched_once_while_there_is_room(
    cut, room_for_all, videos, tmp_path, monkeypatch
):
    names = [f"{number}.mp4" for number in range(3)]
    if not room_for_all:
        monkeypatch.setattr(kept, "_MOST", max((videos / name).stat().st_size for name in names))
    options = {"cut": cut} | ({"window": 2} if cut == "window" else {})
    with file_server(videos) as (url, served):
        source = write_manifest(tmp_path / "m.csv", [(f"{url}/{name}", "a") for name in names])
        build_dataset(source, tmp_path / "out", download=True, **options, **SMALL)
    assert sorted(Counter(name for name, _ in served).values()) == ([1, 1, 1] if room_for_all else [1, 2, 2])
    assert {(one["rows"][0], numbers(one)[0] // 100) for one in samples(tmp_path / "out")} == {
        (0, 0),
        (1, 1),
        (2, 2),
    }
