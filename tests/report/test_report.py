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
from tests.curate.planted import annotate, score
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


def test_a_browser_shows_the_filtered_worst_and_sorted_samples_the_copies_and_each_column(data):
    score(data, [0.5, 0.7, 0.1, float("nan"), 0.3, 0.0, 0.6, 0.4])
    annotate(data, "found", {"kind": "function"}, [MARKUP] * 8)
    prep("report", data, "--where", "label <> 'bird'", "--sort", '"aesthetic score" desc', "--samples", 5)
    page = Page(chromium(data / "report.html", "--dump-dom"))
    assert page.texts("caption") == ["one", "six", "three", "two", "zero", "zero again"]
    assert page.texts("script") == page.texts("h6") == []
    cards, bars = {}, {}
    for tag, attributes, text in page.elements:
        if attributes.get("class") == "cards":
            row = cards.setdefault(attributes.get("data-lowest", "copies"), [])
        elif "data-key" in attributes:
            row.append(int(attributes["data-key"][:9]))
        elif tag == "figcaption":
            counts = bars.setdefault(text.strip(), [])
        elif "data-count" in attributes:
            counts.append(int(attributes["data-count"]))
    assert (cards["score"], cards["copies"]) == ([2, 4, 7, 0], [1, 6])
    assert (bars["label"], bars["safe"], bars["found"]) == ([4, 3], [5, 1], [7])
    assert [sum(bars[name]) for name in ("Brightness", "score", "aesthetic score", "views")] == [7, 6, 6, 5]
    assert MARKUP in page.texts("value")


def test_a_report_on_no_sample_and_on_a_wrong_column_says_so(data):
    prep("report", data, "--where", "false")
    assert "only the 0 of 8 samples" in (data / "report.html").read_text()
    assert "label" in prep("report", data, "--sort", "lable", status=2)
