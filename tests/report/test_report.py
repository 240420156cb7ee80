import base64
import subprocess
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from prep import build_dataset
from tests.built import SMALL, write_manifest
from tests.commands import prep_here as prep
from tests.media import read_number, write_video

MARKUP = '<script>document.write("<h6>")</script><img src=x> {{ 7 * 7 }} &amp;'


class Page(HTMLParser):
    """Each element as [tag, attributes, its first text]."""

    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, dict(attributes), None])

    def handle_data(self, data):
        if self.elements and self.elements[-1][2] is None:
            self.elements[-1][2] = data

    def texts(self, kind):
        return [text for tag, attributes, text in self.elements if kind in (tag, attributes.get("class"))]


def chromium(page, *flags):
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={page.parent}/profile",
    ]
    command += [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *flags,
        page.as_uri(),
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=90).stdout


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_video(folder / "<h6>.mp4", first=100)
    write_video(folder / "b.mp4", first=200)
    rows = [("<h6>.mp4", MARKUP), ("b.mp4", "A plain caption"), ("<h6>absent.mp4", "x")]
    build_dataset(write_manifest(folder / "m.csv", rows), folder / "out", **SMALL)
    prep("report", folder / "out", "-o", folder / "report.html")
    return folder / "report.html"


def test_a_browser_shows_the_dataset_and_users_text_stays_text(report):
    page = Page(chromium(report, "--dump-dom"))
    assert page.texts("caption") == [MARKUP, "A plain caption"]
    assert page.texts("source") == ["<h6>.mp4", "b.mp4"]
    assert "a plain caption" in page.texts("bdi")
    assert "missing" in page.texts("td")
    assert page.texts("script") == page.texts("h6") == []
    bars = [int(attributes["data-count"]) for _, attributes, _ in page.elements if "data-count" in attributes]
    assert sum(bars) == 2 * 8  # each sample, in each of the build's measures
    sources = [attributes["src"] for _, attributes, _ in page.elements if "src" in attributes][-2:]
    for first, source in zip((106, 206), sources, strict=True):
        strip = np.asarray(Image.open(BytesIO(base64.b64decode(source.partition(",")[2]))))
        assert [read_number(frame) for frame in np.array_split(strip, 4, axis=1)] == list(
            range(first, first + 48, 12)
        )


def test_a_browser_paints_the_filmstrips(report):
    chromium(report, "--window-size=1100,1400", f"--screenshot={report.parent}/page.png")
    pixels = np.asarray(Image.open(report.parent / "page.png").convert("RGB")).astype(int)
    assert (pixels[..., 1] > pixels[..., [0, 2]].max(axis=-1) + 40).sum() > 1000  # only the frames hold green


def test_the_page_stays_small_and_its_seed_draws_the_samples(report, tmp_path):
    rows = [(report.with_name("b.mp4"), f"caption {n}", n / 1000, 2) for n in range(300)] + [
        ("absent.mp4", "x")
    ] * 5000
    build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "out", shard_size=50, **SMALL)
    pages = []
    for seed in (1, 1, 2):
        prep("report", tmp_path / "out", "-o", tmp_path / "page.html", "--seed", seed)
        pages.append((tmp_path / "page.html").read_text())
    assert pages[0] == pages[1]
    assert Page(pages[0]).texts("caption") != Page(pages[2]).texts("caption")
    assert len(pages[0]) < 600_000
