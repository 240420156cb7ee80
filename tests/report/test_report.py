import base64
import json
import shlex
from io import BytesIO

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import prep as library
from prep import build_dataset
from prep.dataset.annotations import Annotation
from prep.dataset.caption_lists import CAPTION, CAPTIONS
from prep.dataset.reader import Selection
from scripts.benchmarks.tables import repeat_first_shard
from tests.built import SMALL, write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import TINY, annotate, rows, score
from tests.media import read_number, write_video
from tests.report.browser import chromium

MARKUP = """</script></template><script>document.write("<h6>")</script><img src=x> {{ 7 * 7 }} &amp; '$(id)"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def show(tab, out, *flags, width=1400):
    prep("report", out, *flags)
    tab.open(out / "report.html", width)
    assert tab.ask("[document.querySelector('h6'), document.documentElement.scrollWidth <= innerWidth]") == [
        None,
        True,
    ]
    assert tab.complaints == []


def chart(tab, title):
    return f".chart:nth-child({tab.each('.chart b').index(title) + 1})"


def keys(tab, selector):
    return [int(key[:9]) for key in tab.each(f"{selector} .card", "one.dataset.key")]


def selected(tab, new):
    """The rows that the page's command keeps."""
    words = shlex.split(tab.each("#result code")[0])
    prep(*words[1:3], new, *words[4:])
    return rows(new)


def test_clips_show_their_frames_and_users_text_stays_text(tab, tmp_path):
    write_video(tmp_path / "<h6>.mp4", first=100)
    write_video(tmp_path / "b.mp4", first=200)
    table = [("<h6>.mp4", MARKUP), ("b.mp4", "A plain caption"), ("b.mp4", MARKUP), ("<h6>absent.mp4", "x")]
    build_dataset(write_manifest(tmp_path / "m.csv", table), tmp_path / "out", **SMALL)
    show(tab, tmp_path / "out")
    assert tab.each("#samples .caption") == [MARKUP, "A plain caption", MARKUP]
    assert tab.each("#samples .source") == ["<h6>.mp4", "b.mp4"]
    assert "a plain caption" in tab.each(".tokens bdi") and "missing" in tab.each("td")
    assert tab.each("#repeated p") == [f"2 clips {MARKUP}"]
    for first, source in zip((106, 206), tab.each("#samples img", "one.src"), strict=True):
        strip = np.asarray(Image.open(BytesIO(base64.b64decode(source.partition(",")[2]))))
        assert list(map(read_number, np.array_split(strip, 4, axis=1))) == list(range(first, first + 48, 12))
    pixels = np.asarray(Image.open(BytesIO(tab.screenshot())).convert("RGB")).astype(int)
    assert (pixels[..., 1] > pixels[..., [0, 2]].max(axis=-1) + 40).sum() > 1000  # only the frames hold green


@pytest.mark.parametrize("width", [1400, 380])
def test_dragged_thresholds_give_the_command_that_keeps_what_the_page_counts(tab, data, tmp_path, width):
    score(data, np.float32([0.5, 0.7, 0.1, np.nan, 0.3, 0.0, 0.9, 0.8]))
    annotate(data, "found", {"kind": "function"}, [MARKUP, "plain"] * 4)
    show(
        tab,
        data,
        "--where",
        "label <> 'bird'",
        "--sort",
        '"aesthetic score" desc',
        "--samples",
        5,
        width=width,
    )
    assert tab.each("#samples .caption") == ["one", "six", "three", "two", "zero", "zero again"]
    assert keys(tab, "[data-group]") == [1, 6]
    assert not {"motion", "duration (seconds)", "frame rate", "aspect (width / height)"} & {
        *tab.each(".chart b")
    }
    assert keys(tab, "#drops")[:4] == [2, 4, 0, 1]

    tab.drag(f"{chart(tab, 'score')} input", 0.01, 0.5)  # to the fourth of six values
    assert tab.each("#kept") == ["3 of 7 pictures stay (42.9%)"]
    assert (keys(tab, "#drops"), keys(tab, "#stays")) == ([0, 4, 2], [1, 7, 6])
    assert selected(tab, tmp_path / "high") == [1, 6, 7]

    tab.drag(f"{chart(tab, 'found')} input")
    assert tab.each("#kept") == ["2 of 7 pictures stay (28.6%)"]
    assert selected(tab, tmp_path / "plain") == [1, 7]

    tab.drag("#reset")
    tab.each(
        f"{chart(tab, 'taken')} select", "(one.selectedIndex = 1, one.dispatchEvent(new Event('input')))"
    )
    tab.drag(f"{chart(tab, 'taken')} input", 0.99, 0.34)
    assert tab.each("#kept") == ["2 of 7 pictures stay (28.6%)"]
    assert selected(tab, tmp_path / "early") == [0, 1]
    tab.drag("#result .command button")
    assert tab.ask("getSelection().toString()") == tab.each("#result code")[0]
    assert tab.complaints == []


def test_a_view_shows_each_caption_s_score_its_test_matches_and_a_comparison(tab, data, pictures, tmp_path):
    reader = Selection(data)
    for shard in reader.shards:
        texts = [(row.caption, "zero again")[: row.captions] for row in reader.table(shard)]
        scored = [[("caption", text, len(text) / 100) for text in reversed(own)] for own in texts]
        columns = {"score": [0.5] * len(texts), CAPTIONS: pa.array(scored, pa.list_(CAPTION))}
        table = pa.table({"key": [row.key for row in reader.table(shard)], **columns})
        Annotation(reader.store, "score").write(shard, {"kind": "score", "model": "a/clip"}, table)
    prep("select", data, tmp_path / "view", "--view", "--where", "row in (0, 2, 3)")
    tests = [(pictures / name, f"test {name}") for name in ("3-small.png", "5.png")]
    build_dataset(write_manifest(tmp_path / "m.csv", tests), tmp_path / "test", **TINY)
    random = {"recall@1": 0.2, "interval": [0.19, 0.21]}
    results = [
        {"name": MARKUP, "samples": 9, "recall@1": recall, "interval": [recall - 0.01, recall + 0.01]}
        | {"random": random, "threshold": threshold}
        for threshold, recall in ((1, 0.22), (0.5, 0.29), (0.7, 0.25))
    ]
    (tmp_path / "c.json").write_text(json.dumps({"selections": results}))
    show(tab, tmp_path / "view", "--not-in", tmp_path / "test", "--compare", tmp_path / "c.json", width=380)

    assert tab.each("#samples p:has(.score)") == [
        "0.040 zero",
        "0.100 zero again",
        "0.030 two",
        "0.050 three",
    ]
    assert tab.each("#leaks .caption") == ["three", "test 3-small.png"]
    assert (tab.each(".name"), tab.each(".results b")) == ([MARKUP] * 3, ["22.0%", "29.0%", "25.0%"])
    x, y = np.transpose(tab.each("#sweep .own circle", "[one.cx.baseVal.value, one.cy.baseVal.value]"))
    assert np.corrcoef([x, [0.5, 0.7, 1]])[0, 1] > 0.999 and np.corrcoef([y, [29, 25, 22]])[0, 1] < -0.999


def test_the_page_stops_growing_and_its_seed_draws_the_samples(pictures, tmp_path):
    table = [(pictures / f"{n}.png", f"caption {n}") for n in range(20)] + [("absent.png", "x")] * 500
    build_dataset(write_manifest(tmp_path / "m.csv", table), out := tmp_path / "out", size=16, workers=1)
    pages = []
    for shards, seed in ((200, 1), (200, 1), (200, 2), (400, 1)):
        repeat_first_shard(out, shards)
        library.open(out).report(samples=2, seed=seed)
        pages.append((out / "report.html").read_text())
    assert (
        pages[0] == pages[1]
        and pages[0].partition('id="samples"')[2] != pages[2].partition('id="samples"')[2]
    )
    assert len(pages[3]) < 1.1 * len(pages[0])


def test_uncaptioned_samples_and_no_samples_are_reported(tab, pictures, tmp_path):
    files = [{"image": str(pictures / f"{n}.png")} for n in range(2)]
    build_dataset(files, tmp_path / "out", uncaptioned=True, **TINY)
    show(tab, tmp_path / "out")
    assert tab.each("#samples .card p:first-of-type") == ["No caption"] * 2 and not tab.each("#repeated")
    show(tab, tmp_path / "out", "--where", "false")
    assert "only the 0 of 2 samples" in tab.each("#where")[0]


def test_wrong_options_are_explained(data, tmp_path):
    assert "label" in prep("report", data, "--sort", "lable", status=2)
    assert "absent.json" in prep("report", data, "--compare", tmp_path / "absent.json", status=2)
    (tmp_path / "c.json").write_text('{"selections": [{"name": "a", "samples": 1, "interval": [0, 1]}]}')
    assert "selections.0.recall@1" in prep("report", data, "--compare", tmp_path / "c.json", status=2)
    with pytest.raises(library.UsageError, match="did you mean 'where'"):
        library.open(data).report(wher="true")
