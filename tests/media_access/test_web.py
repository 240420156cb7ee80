import gzip
import io
import os
import random
import shutil
import tarfile
import threading
import time
import zipfile
from contextlib import closing
from email.utils import formatdate
from ipaddress import ip_network

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.builder.runner import TaskSettings
from prep.builder.task import run_task
from prep.dataset.annotations import Annotation
from prep.dataset.reader import Selection
from prep.errors import MediaError, UsageError
from prep.media import store
from prep.media.download import Downloader
from prep.media.files import read_blocks
from prep.media.ref import MediaRef
from prep.media.remote import file as remote_file
from prep.media.remote import http
from prep.media.remote.web import WebFileSystem
from prep.media.store import Store
from prep.media.tar import TarMember
from prep.recipe import Recipe
from prep.text.pretrained import load_pretrained
from tests.commands import prep_here
from tests.servers import file_server, http_server

MEMBER = tarfile.TarInfo("a.mp4")
MEMBER.size = 300_000 - 512
DATA = MEMBER.tobuf() + random.Random(0).randbytes(MEMBER.size)


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def opened(url):
    with Store(url).open("") as file:
        file.seek(200_000)
        end = file.read()
        file.seek(0)
        return file.read(200_000) + end


READS = {
    "read": lambda url: Store(url).read(""),
    "chunks": lambda url: b"".join(Store(url).chunks("", 70_000)),
    "ranges": lambda url: b"".join(Store(url).read_range("", at, 200_000) for at in (0, 200_000, 400_000)),
    "fetch": lambda url: Store(url).fetch(""),
    "open": opened,
    "manifest": lambda url: b"".join(read_blocks(url)),
    "member": lambda url: DATA[:512] + TarMember(512, MEMBER.size, MEMBER.name).read(url),
}


def misbehave(handler, kind, number):
    if kind == "busy" and number % 3 < 2:
        handler.answer((429, 503)[number % 3])
    elif kind == "hangs up" and number % 2 == 0:
        handler.close_connection = True
    elif kind == "cuts off" and number % 3 < 2:
        write = handler.wfile.write
        handler.wfile.write = lambda data: write(data[:20_000])
        handler.answer_range(DATA)
    elif kind == "no ranges":
        handler.answer(200, DATA)
    elif kind == "no ranges, cuts off once":
        handler.answer(200, DATA[: None if number else 50_000], Content_Length=len(DATA))
    elif kind == "no length":
        handler.answer(200, DATA, Content_Length=None)
    elif kind == "compresses":
        handler.answer_range(gzip.compress(DATA, 1), Content_Encoding="gzip")
    elif kind == "redirects" and handler.path != "/b?s=%2f%7E":
        handler.answer(302, Location="/b?s=%2f%7E", X_Long="x" * 20_000)
    else:
        handler.answer_range(DATA)


@pytest.mark.parametrize(
    "kind",
    [
        *("busy", "hangs up", "cuts off", "no ranges", "no ranges, cuts off once"),
        *("no length", "compresses", "redirects"),
    ],
)
def test_every_way_of_reading_gives_the_bytes(kind):
    asked = []

    def get(handler):
        asked.append(handler.path)
        misbehave(handler, kind, len(asked) - 1)

    with http_server(get) as url:
        for name, read in READS.items():
            asked.clear()
            assert read(f"{url}/a") == DATA, name


@pytest.mark.parametrize(("status", "attempts"), [(401, 1), (403, 1), (429, 6), (503, 6), (522, 6)])
def test_a_refusal_is_not_a_missing_file(status, attempts):
    asked = []
    with http_server(lambda handler: (asked.append(1), handler.answer(status))) as url:
        listing = [lambda url: Store(url).sizes()] * (status > 403)  # many servers forbid every listing
        for read in [*READS.values(), lambda url: Store(url).exists(""), *listing]:
            asked.clear()
            with pytest.raises((OSError, UsageError), match=f"the server answered {status}"):
                read(f"{url}/a")
            assert len(asked) == attempts
        with pytest.raises(MediaError, match=str(status)) as raised, MediaRef(f"{url}/a").open():
            pass
    assert raised.value.reason == "unreadable"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("a", "aws-chunked"), ("a", "UTF-8"), ("a.csv.gz", "gzip"), ("a.tgz?sig=1", "gzip")],
)
def test_an_encoding_that_is_no_compression_in_transit_leaves_bytes_and_ranges_alone(name, encoding):
    stored, sent = gzip.compress(DATA), []
    with http_server(lambda one: one.answer_range(stored, sent.append, Content_Encoding=encoding)) as url:
        assert (Store(f"{url}/{name}").read_range("", 1000, 10), sent) == (stored[1000:1010], [10])
        assert Store(f"{url}/{name}").read("") == opened(f"{url}/{name}") == stored


def downloaded(url, folder):
    with closing(Downloader(folder, connections=1, timeout=60, max_gb=1)) as downloader:
        return downloader.start(url).result()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"http_proxy": "http://PROXY"}, b"by proxy"),
        ({"http_proxy": "PROXY"}, b"by proxy"),
        ({"ALL_PROXY": "PROXY"}, b"by proxy"),
        ({"https_proxy": "PROXY"}, b"direct"),
        ({"ALL_PROXY": "PROXY", "no_proxy": "127.0.0.1"}, b"direct"),
    ],
)
def test_a_proxy_in_the_environment(variables, expected, tmp_path, monkeypatch, no_proxies):
    with (
        http_server(lambda handler: handler.answer(200, b"direct")) as url,
        http_server(lambda handler: handler.answer(200, b"by proxy")) as proxy,
    ):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.replace("PROXY", proxy.removeprefix("http://")))
        assert Store(url).read("a") == downloaded(url, tmp_path) == expected


def test_logins_go_only_where_they_belong(tmp_path, monkeypatch, no_proxies):
    def echo(handler):
        handler.answer(
            200, f"{handler.headers['Authorization']}|{handler.headers['Proxy-Authorization']}".encode()
        )

    (tmp_path / "netrc").write_text("machine 127.0.0.1 login a password b\ndefault login c password d\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with http_server(echo) as url:
        assert downloaded(url, tmp_path) == b"Basic YTpi|None"
        assert downloaded(url.replace("127.0.0.1", "localhost"), tmp_path) == b"None|None"
        monkeypatch.setenv("http_proxy", url)
        with_token = WebFileSystem(headers={"Authorization": "Bearer token"})
        assert with_token.cat_file(f"{url}/a") == b"Bearer token|Basic YTpi"
        monkeypatch.setenv("http_proxy", url.replace("http", "socks5"))
        assert "name an HTTP proxy" in downloaded(url, tmp_path).message


def test_a_broken_transfer_goes_on_from_where_it_was():
    asked, taken = [], threading.Event()

    def get(handler):
        asked.append(handler.headers["Range"])
        if len(asked) > 1:
            handler.answer_range(DATA)
        else:
            handler.answer(200, DATA[:1000], Content_Length=len(DATA))
            taken.wait(60)

    with http_server(get) as url:
        first = next(chunks := Store(url).chunks("a", 1000))
        taken.set()
        assert first + b"".join(chunks) == DATA
    assert asked == [None, "bytes=1000-"]


def test_a_missing_file_and_an_empty_one():
    with file_server({"empty": b""}) as (url, _):
        store = Store(url)
        assert (store.exists("empty"), store.exists("absent")) == (True, False)
        assert (store.read("empty"), store.fetch("empty"), store.open("empty").read()) == (b"", b"", b"")
        with pytest.raises(FileNotFoundError, match=f"{url}/absent"):
            store.open("absent")


def test_the_pause_that_a_server_asks_for_is_kept(pauses, monkeypatch, request):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    request.addfinalizer(lambda: (monkeypatch.undo(), time.tzset()))
    headers = [{"Retry_After": 7}, {"Retry_After": formatdate(time.time() + 100, usegmt=True)}]
    headers += [{"Retry_After": time.asctime(time.gmtime(time.time() + 300))}]
    headers += [{"RateLimit": '"api";r=0;t=55'}, {"Retry_After": "soon"}, {"Retry_After": 86400}]
    with (
        http_server(lambda handler: handler.answer(429, **headers.pop(0))) as url,
        pytest.raises(OSError, match="429 Too Many Requests, and to wait 86,400 s"),
    ):
        Store(url).read("a")
    assert pauses == [7, pytest.approx(100, abs=30), pytest.approx(300, abs=30), 55, 4]


def test_a_far_range_of_a_server_without_ranges_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(remote_file, "_MOST_SKIPPED", 1000)
    with (
        http_server(lambda handler: handler.answer(200, DATA)) as url,
        pytest.raises(OSError, match="ignores Range"),
    ):
        Store(url).read_range("a", 2000, 10)


def test_two_versions_of_a_file_are_never_joined():
    files = {"a": DATA}
    with file_server(files) as (url, _), Store(url).open("a") as file:
        files["a"] = DATA[::-1]
        with pytest.raises(OSError, match="changed on the server"):
            file.read()


def test_any_seeks_and_reads_give_what_a_local_file_gives():
    draw, local = random.Random(1), io.BytesIO(DATA)
    with file_server({"a": DATA}) as (url, served), Store(url).open("a") as file:
        for _ in range(300):
            at, size = draw.randrange(len(DATA) + 99), draw.choice([0, 1, 500, 40_000])
            assert (file.seek(at), file.read(size), file.readline(), file.tell()) == (
                (local.seek(at), local.read(size), local.readline(), local.tell())
            )
    assert sum(size for _, size in served) == len(DATA)


def test_each_byte_is_fetched_about_once():
    blobs = [random.Random(number).randbytes(1_000_000) for number in range(8)]
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        for number, blob in enumerate(blobs):
            archive.writestr(str(number), blob)
    pq.write_table(pa.table({"blob": blobs}), table := io.BytesIO(), row_group_size=1)
    with file_server({"zip": zipped.getvalue(), "parquet": table.getvalue()}) as (url, served):
        with Store(url).open("zip") as file:
            assert b"".join(iter(lambda: file.read(8192), b"")) == zipped.getvalue()
        assert (sum(size for _, size in served), len(served)) == (len(zipped.getvalue()), 5)
        served.clear()
        with Store(url).open("zip") as file, zipfile.ZipFile(file) as archive:
            assert [archive.read("5"), archive.read("2")] == [blobs[5], blobs[2]]
        with Store(url).open("parquet") as file:
            assert pq.ParquetFile(file).read_row_group(3)["blob"].to_pylist() == [blobs[3]]
        assert sum(size for _, size in served) < 3_200_000
        assert len(served) <= 10


def test_which_addresses_are_the_cloud_s_own():
    refused = [
        "169.254.169.254",
        "169.254.170.2",
        "2852039166",
        "0xa9.254.1.1",
        "::ffff:169.254.169.254",
        "fd00:ec2::254",
        "100.100.100.200",
    ]
    assert all(map(http.is_metadata_address, refused))
    assert not any(map(http.is_metadata_address, ["127.0.0.1", "10.0.0.1", "::1", "example.org"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_such_an_address_is_not_asked_under_any_name(host, monkeypatch):
    """Our own server stands in for it."""
    monkeypatch.setattr(http, "_METADATA", [ip_network("127.0.0.1")])
    with file_server({"a": DATA}) as (url, served), pytest.raises(OSError, match="metadata address"):
        Store(url.replace("127.0.0.1", host)).read("a")
    assert served == []


@pytest.mark.parametrize("decoder", ["pyav", "torchcodec"])
def test_large_media_is_decoded_in_place_and_a_failing_server_is_not_damage(decoder, clips, monkeypatch):
    monkeypatch.setattr(store, "_WHOLE", 0)
    monkeypatch.setattr(store, "_FIRST_OF_MEDIA", 500)
    monkeypatch.setattr(remote_file, "_SMALLEST", 500)
    monkeypatch.setattr(remote_file, "_LARGEST", 500)
    video, answers = (clips / "videos/1/a b#1.mp4").read_bytes(), []

    def get(handler):
        handler.answer_range(video) if answers and answers.pop() else handler.answer(403)

    def build(url):
        task = MediaTask(MediaRef(url), [PlannedSample("a", None, None, [0], ["a"], ["{}"])])
        [(_, result)] = run_task(task, TaskSettings(recipe, tokenizer, decoder, "cpu"), lambda: None)
        return result

    recipe, tokenizer = load_pretrained(Recipe(size=64, frames=4))
    with http_server(get) as url:
        answers[:] = [True] * 1000
        assert build(url).packed == build(str(clips / "videos/1/a b#1.mp4")).packed
        for answered in range(1000 - len(answers)):
            answers[:] = [True] * answered
            error = build(url)
            assert (error.reason, "403" in error.message) == ("unreadable", True), (answered, error)


def test_a_tokenizer_is_read_from_a_busy_server(local):
    asked = []

    def get(handler):
        asked.append(file := local / handler.path[1:])
        if asked.count(file) == 1:
            handler.answer(503)
        else:
            handler.answer_range(file.read_bytes()) if file.exists() else handler.answer(404)

    with http_server(get) as url:
        there, here = (load_pretrained(Recipe(tokenizer=str(one)))[1] for one in (url, local))
    assert there.fingerprint == here.fingerprint


@pytest.mark.parametrize("status", [202, 204, 302])
def test_a_page_that_stands_in_for_a_file_is_not_its_content(status):
    with http_server(lambda handler: handler.answer(status, b"wait" * (status != 204))) as url:
        for read in READS.values():
            with pytest.raises((OSError, UsageError), match=f"the server answered {status}"):
                read(f"{url}/a")


def test_ten_redirects_are_followed(tmp_path):
    def get(handler):
        left = int(handler.path[1:])
        handler.answer(302, Location=f"/{left - 1}") if left else handler.answer(200, b"media")

    with (
        http_server(get) as url,
        closing(Downloader(tmp_path, connections=1, timeout=9, max_gb=1)) as downloader,
    ):
        assert Store(f"{url}/10").read("") == downloader.start(f"{url}/10").result() == b"media"
        assert "more than 10" in downloader.start(f"{url}/11").result().message


def test_a_web_server_is_never_written_to(clips, local, tmp_path):
    written = []

    def serve(handler):
        file = local / handler.path[1:]
        if handler.command == "PUT":
            written.append(handler.path)
            handler.answer(200)
        else:
            handler.answer_range(file.read_bytes()) if file.is_file() else handler.answer(404)

    with http_server(serve, ("GET", "PUT")) as url:
        assert "can only be read" in prep_here("report", url, status=1)
        assert "can only be read" in prep_here("build", clips / "clips.csv", f"{url}/new", status=1)
    assert written == []


def test_a_dataset_is_read_where_absent_names_are_forbidden(local, tmp_path):
    """A public bucket that may not be listed answers so."""

    def get(handler):
        file = local / handler.path[1:]
        handler.answer_range(file.read_bytes()) if file.is_file() else handler.answer(403)

    with http_server(get) as url:
        assert "intact: 8 samples" in prep_here("verify", url)
        printed = prep_here("select", url, tmp_path / "new", "--where", '"row" < 3')
    assert "Kept 3 of 8" in printed


def test_annotations_are_found_where_a_listing_has_no_sizes(local, tmp_path):
    shutil.copytree(local, tmp_path / "out")
    shards, origin = Selection(local).shards, {"kind": "embedding", "model": "m"}
    for shard in shards:
        Annotation(Store(tmp_path / "out"), "e").write(shard, origin, pa.table({"key": ["a", "b"]}))

    def get(handler):
        if (file := tmp_path / handler.path[1:]).is_dir():
            links = "".join(f'<a href="{one.name}">a file</a>' for one in file.iterdir())
            handler.answer(200, links.encode())
        else:
            handler.answer_range(file.read_bytes())

    with http_server(get) as url:
        assert Annotation(Store(f"{url}/out"), "e").origin(shards) == origin
