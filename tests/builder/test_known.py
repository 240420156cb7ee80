"""Append and repair know media by its bytes."""

import io
import os
import shutil
from collections import Counter

import pytest
import xxhash
from PIL import Image

import prep
from prep import PrepError, build_dataset
from prep.builder.context import Context
from prep.media.identity import media_id
from tests.built import numbers, put, reasons, rejected, samples, snapshot, write_manifest
from tests.media import paint
from tests.packing import parquet, tarred, zipped
from tests.servers import http_server

FLAGS = {"size": 48, "workers": 1}


def picture(number):
    """All have one length, so that a file's size tells nothing."""
    Image.fromarray(paint(number, 48, 48)).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def batch(folder, kind, shown, name="set"):
    """Files called 0.bmp, 1.bmp and so on that show these numbers, all with one caption."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    files = {f"{place}.bmp": picture(number) for place, number in enumerate(shown)}
    if kind == "parquet":
        return put(
            folder, f"{name}.parquet", parquet([{"image": data, "caption": "a"} for data in files.values()])
        )
    if kind != "loose":
        files = {f"{name}.{kind}": zipped(files) if kind == "zip" else tarred(files, f"w:{kind[4:]}")}
    for file, data in files.items():
        os.utime(put(folder, file, data), (0, 0))
    return write_manifest(folder / "m.csv", [(f"{place}.bmp", "a") for place in range(len(shown))])


def shown(out):
    return [numbers(sample)[0] for sample in samples(out)]


@pytest.fixture
def read(monkeypatch):
    """The names of the media that an append read to compare it."""
    names, ask = [], Context.ask
    monkeypatch.setattr(
        Context,
        "ask",
        lambda self, recipe, tasks: (
            names.extend(task.items[0].source for task in tasks()) or ask(self, recipe, tasks)
        ),
    )
    return names


def test_the_id_is_a_digest_of_all_bytes_or_of_a_large_file_s_size_and_blocks(tmp_path):
    build_dataset(batch(tmp_path / "in", "zip", [1, 2, 1]), tmp_path / "out", **FLAGS)
    table = prep.open(tmp_path / "out").table.to_pydict()
    assert table["media_id"] == [xxhash.xxh3_128_hexdigest(picture(number)) for number in (1, 2, 1)]
    assert table["media_bytes"] == [len(picture(1))] * 3

    def of(size, at):
        with (tmp_path / "large").open("w+b") as file:
            file.truncate(size)
            os.pwrite(file.fileno(), b"x", at)
            return media_id(file)

    edge, large = 64 << 20, 1 << 33
    changes = [
        (edge, 5_000_001),
        (edge, 5_000_002),
        (large, 0),
        (large, large - 1),
        (large + 1, 0),
        (large, 1 << 20),
    ]
    assert len({of(*change) for change in changes}) == 6


@pytest.mark.parametrize("kind", ["loose", "zip", "tar", "tar.gz", "parquet"])
def test_an_append_takes_other_media_of_the_same_names_and_no_media_twice(tmp_path, kind, read):
    def append(*arguments):
        read.clear()
        build_dataset(batch(*arguments), out, append=True, **FLAGS)
        return shown(out)

    build_dataset(batch(tmp_path / "a", kind, [1, 2]), out := tmp_path / "out", **FLAGS)
    assert append(tmp_path / "a", kind, [3, 4]) == [1, 2, 3, 4]
    assert append(tmp_path / "b", kind, [5, 3, 1], "renamed") == [1, 2, 3, 4, 5]
    assert len(read) == 3
    read.clear()
    before, source = snapshot(out), next((tmp_path / "b").glob("m.csv" if kind != "parquet" else "*"))
    result = build_dataset(source, out, append=True, **FLAGS)
    assert (read, result.built, snapshot(out)) == ([], 0, before)
    assert "3 rows of" in result.notes[0]


def test_rows_stay_known_when_their_files_are_renamed_and_then_deleted(tmp_path, read):
    source, out = batch(tmp_path / "in", "loose", [1, 2, 3]), tmp_path / "out"
    build_dataset(source, out, limit=2, **FLAGS)
    (tmp_path / "in/0.bmp").rename(tmp_path / "in/first.bmp")
    rows = [("first.bmp", "a"), ("1.bmp", "a")]
    assert build_dataset(write_manifest(source, rows), out, append=True, **FLAGS).built == 0
    for name, _ in rows:
        (tmp_path / "in" / name).unlink()
    build_dataset(
        write_manifest(source, [*rows, ("2.bmp", "new"), ("never.bmp", "a")]), out, append=True, **FLAGS
    )
    assert (shown(out), [line["source"] for line in rejected(out)], read) == (
        [1, 2, 3],
        ["never.bmp"],
        ["first.bmp"],
    )


@pytest.mark.parametrize("content", [b"", b"no picture"])
def test_a_bad_file_is_rejected_once_and_a_good_one_of_its_name_is_taken(tmp_path, content):
    source, out = batch(tmp_path / "in", "loose", [1, 2]), tmp_path / "out"
    for data, expected in ((content, [1]), (content, [1]), (picture(3), [1, 3])):
        put(tmp_path / "in", "1.bmp", data)
        build_dataset(source, out, append=True, **FLAGS)
        assert (shown(out), len(rejected(out))) == (expected, 1)


def test_a_selection_knows_the_media_of_the_samples_that_it_dropped(tmp_path):
    build_dataset(batch(tmp_path / "a", "loose", [1, 2, 3]), tmp_path / "all", **FLAGS)
    prep.open(tmp_path / "all").select(out := tmp_path / "some", where="row != 1")
    shutil.rmtree(tmp_path / "all")
    build_dataset(batch(tmp_path / "a", "loose", [2, 4, 1]), out, append=True, **FLAGS)
    assert shown(out) == [1, 3, 4]


def test_a_url_is_downloaded_once_and_its_copy_at_another_is_known(tmp_path):
    asked = Counter()

    def answer(handler):
        asked[handler.path] += 1
        handler.answer(200, picture(int(handler.path[-1])))

    with http_server(answer) as url:
        for names in (["1", "2"], ["1", "2", "mirror/2", "3"], ["3", "mirror/2", "1"]):
            source = write_manifest(
                tmp_path / "m.csv", [(f"{url}/{name}", "a") for name in names], ("url", "caption")
            )
            build_dataset(source, tmp_path / "out", append=True, download=True, **FLAGS)
    assert (shown(tmp_path / "out"), set(asked.values())) == ([1, 2, 3], {1})
    assert prep.open(tmp_path / "out").info.recipe.frames == 1


def test_a_retry_does_not_take_a_later_batch_s_file_for_a_missing_one(tmp_path):
    source, out = batch(tmp_path / "in", "loose", [1]), tmp_path / "out"
    build_dataset(write_manifest(source, [("0.bmp", "one"), ("1.bmp", "a fox")]), out, **FLAGS)
    batch(tmp_path / "in", "loose", [2, 3])
    build_dataset(source, out, append=True, retry_rejected=True, **FLAGS)
    assert (shown(out), reasons(out)) == ([1, 2, 3], {1: "missing"})


@pytest.mark.parametrize("kind", ["loose", "tar.gz"])
@pytest.mark.parametrize("gone", [["shards"], ["indexes", "tables"], ["shards", "receipts"]])
def test_a_repair_takes_only_the_same_media(tmp_path, kind, gone):
    source, out = batch(tmp_path / "in", kind, [1, 2, 3]), tmp_path / "out"
    build_dataset(source, out, **FLAGS)
    before = snapshot(out / "shards")
    for folder in gone:
        next(out.glob(f"{folder}/000000.*")).unlink()
    batch(tmp_path / "in", kind, [1, 7, 3])
    with pytest.raises(PrepError, match=r"1 of its samples.*1\.bmp.*is not the media"):
        build_dataset(source, out, **FLAGS)
    build_dataset(batch(tmp_path / "in", kind, [1, 2, 3]), out, **FLAGS)
    assert snapshot(out / "shards") == before


def test_a_shard_that_is_given_up_gets_no_other_picture(tmp_path):
    source, out = batch(tmp_path / "in", "loose", [1, 2, 3]), tmp_path / "out"
    build_dataset(source, out, **FLAGS)
    for file in out.glob("[sit]*/000000.*"):
        file.unlink()
    build_dataset(batch(tmp_path / "in", "loose", [1, 7, 3]), out, **FLAGS)
    assert (shown(out), reasons(out)) == ([1, 3], {1: "missing"})


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "parquet"])
def test_rows_over_the_download_limit_are_retried_under_a_larger_one(tmp_path, kind):
    build_dataset(batch(tmp_path / "a", "loose", [1]), out := tmp_path / "out", **FLAGS)
    source = batch(tmp_path / "b", kind, [2])
    build_dataset(source, out, append=True, max_download=1e-6, **FLAGS)
    assert reasons(out) == {1: "too_large"}
    build_dataset(source, out, retry_rejected=True, **FLAGS)
    assert (shown(out), reasons(out)) == ([1, 2], {})
