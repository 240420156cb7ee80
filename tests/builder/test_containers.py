"""Every shape of container gives the shards of the loose files, however it is run."""

import os
import random
import shlex
from collections import Counter
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from prep import UsageError, build_dataset
from prep.builder import sweep
from prep.builder.assemble import Assembler
from prep.builder.fetching import ReadAhead
from prep.builder.held import HeldSamples
from prep.builder.plan.tasks import MediaTask
from tests.built import SMALL, numbers, reasons, rejected, samples, snapshot
from tests.commands import prep_here
from tests.hub import running_hub
from tests.manifest.reading import manifest, put
from tests.packing import SHAPES, packed, parquet, tarred, zipped
from tests.servers import file_server, http_server, wait_for

FLAGS = {"shard_size": 2, **SMALL}
WAYS = {"plain": FLAGS, "mixed": {"shuffle": 1, "cut": "window", "window": 1, **FLAGS}}


def shards(out):
    """Without the columns that tell a padded file from a plain one."""
    table = pq.read_table(out / "tables").drop_columns(["media_id", "media_bytes"])
    return snapshot(out / "shards"), table.to_pylist()


def write(folder, shape, clips):
    put(folder, packed(shape, clips))
    return folder


@pytest.fixture(scope="module")
def clips(videos):
    return {f"{n}.mp4": (videos / f"{n}.mp4").read_bytes() for n in range(6)}


@pytest.fixture(scope="module")
def padded(clips):
    """With noise in a last box, so that the files outweigh the small reads of their ends."""
    box = (400_008).to_bytes(4) + b"free"
    return {name: data + box + random.Random(name).randbytes(400_000) for name, data in clips.items()}


@pytest.fixture(scope="module")
def loose(clips, tmp_path_factory):
    source = write(tmp_path_factory.mktemp("loose"), "loose", clips) / "m.csv"
    for name, flags in WAYS.items():
        build_dataset(source, source.parent / name, **flags)
    assert [numbers(sample)[0] // 100 for sample in samples(source.parent / "plain")] == list(range(6))
    return {name: shards(source.parent / name) for name in ("plain", "mixed")}


@pytest.fixture
def streamed(monkeypatch):
    """How often each archive was started."""
    counts, members = Counter(), sweep.stream_members
    monkeypatch.setattr(
        sweep, "stream_members", lambda path: counts.update([os.path.basename(path)]) or members(path)
    )
    return counts


@pytest.mark.parametrize("shape", SHAPES)
def test_parts_and_a_dry_run(shape, clips, loose, tmp_path):
    source = write(tmp_path / "in", shape, clips)
    printed = prep_here("build", source, tmp_path / "out", "--dry-run")
    assert "6 exist" in printed and "about 6 samples" in printed
    for part in ("1/2", "2/2"):
        build_dataset(source, tmp_path / "out", part=part, **FLAGS)
    assert shards(tmp_path / "out") == loose["plain"]
    assert {path.suffix for path in (tmp_path / "out/plan").glob("*.*")} == {
        ".json",
        ".tasks",
        ".failures",
        ".rows",
    }


@pytest.mark.parametrize(
    ("shape", "name"), [("zip", "mixed"), ("tar.gz", "mixed"), ("parquet", "mixed"), ("parquet", "plain")]
)
def test_from_the_hub_each_byte_comes_once(shape, name, padded, loose, tmp_path):
    with running_hub() as hub:
        files = packed(shape, padded)
        hub.page, hub.busy["cdn"] = 2, 1
        build_dataset(hub.add("someone/clips", files, gated=True), tmp_path, **WAYS[name])
    assert shards(tmp_path) == loose[name]
    assert hub.served.total() < 1.2 * sum(map(len, files.values()))
    assert all(hub.served[name] - len(data) in (0, 1) for name, data in files.items() if name.endswith(".gz"))


@pytest.mark.parametrize(
    ("shape", "source", "root"),
    [
        ("zip in pieces", "m.csv", "v_partaa"),
        ("tar.gz", "m.csv", "v{0..1}.tar.gz"),
        ("tar", "m.csv", "v{0,1}.tar"),
        ("parquet", "data/train-{00000..00001}-of-00002.parquet", None),
    ],
)
def test_from_a_web_server(shape, source, root, clips, loose, tmp_path):
    with file_server(files := packed(shape, clips)) as (url, served):
        build_dataset(f"{url}/{source}", tmp_path, media_root=root and f"{url}/{root}", **FLAGS)
    assert shards(tmp_path) == loose["plain"]
    for name in (name for name in files if name.endswith((".csv", ".tar", ".gz"))):
        sent = sum(size for asked, size in served if asked == name)
        assert sent - len(files[name]) in (0, 1)  # to learn an archive's version takes one byte


@pytest.mark.parametrize("shape", ["zip in pieces", "tar.gz", "parquet"])
def test_from_a_bucket(shape, padded, loose, s3, calls, tmp_path):
    files = packed(shape, padded)
    s3.pipe({f"data/{shape}/{name}": data for name, data in files.items()})
    calls.clear()
    build_dataset(f"s3://data/{shape}", tmp_path, **FLAGS)
    assert shards(tmp_path) == loose["plain"]
    # Workers fetch a zip's members, and this process only its directory.
    assert sum(size for *_, size in calls) < (0.1 if "zip" in shape else 1.2) * sum(map(len, files.values()))


@pytest.mark.parametrize("name", ["train/0.tar", "0.tar.gz", "classes.zip", "classes.tar.gz"])
def test_archives_that_hold_their_own_captions(name, padded, tmp_path):
    members = {}
    for n in range(2):
        members[f"Class{n}/{n}.mp4"] = padded[f"{n}.mp4"]
        members |= {} if "classes" in name else {f"Class{n}/{n}.json": f'{{"label": "class{n}"}}'}
    data = (
        zipped(members) if name.endswith("zip") else tarred(members, "w:gz" if name.endswith("gz") else "w")
    )
    with running_hub() as hub:
        source = hub.add("someone/clips", {name: data, "assets/teaser.png": b""})
        build_dataset(source, tmp_path, caption_template="of {label}", **FLAGS)
    found = [(sample["captions"], numbers(sample)[0] // 100) for sample in samples(tmp_path)]
    assert found == [(["of class0"], 0), (["of class1"], 1)]
    assert name.endswith("gz") or hub.served[name] < 1.5 * len(data)


def test_a_stopped_sweep_resumes_without_the_archives_that_it_has_read(
    clips, loose, tmp_path, monkeypatch, streamed
):
    source, add = write(tmp_path / "in", "tar.gz", clips), Assembler.add

    def add_some(assembler, sample, outcome):
        if sample.position == 3:
            assembler.wait()
            raise KeyboardInterrupt
        return add(assembler, sample, outcome)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Assembler, "add", add_some)
        build_dataset(source, tmp_path / "out", workers=1, **FLAGS)
    assert build_dataset(source, tmp_path / "out", **FLAGS).built == 4
    assert streamed == {"v0.tar.gz": 1, "v1.tar.gz": 1}
    (tmp_path / "out/shards/000000.tar").unlink()
    assert build_dataset(source, tmp_path / "out", **FLAGS).built == 2
    assert shards(tmp_path / "out") == loose["plain"]


def test_a_sweep_that_stops_inside_an_archive_keeps_its_samples(
    clips, loose, tmp_path, monkeypatch, streamed
):
    source, put_held, built = write(tmp_path / "in", "tar.gz", clips), HeldSamples.put, []

    def hold(held, sample, *rest):
        put_held(held, sample, *rest)
        built.append(sample.source)
        if len(built) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(HeldSamples, "put", hold)
    with pytest.raises(KeyboardInterrupt):
        build_dataset(source, tmp_path / "out", workers=1, **FLAGS)
    build_dataset(source, tmp_path / "out", **FLAGS)
    assert sorted(built) == list(clips) and streamed.total() > 2
    assert shards(tmp_path / "out") == loose["plain"]


@pytest.mark.parametrize("shape", ["parquet", "tar.gz"])
def test_a_download_among_swept_media_is_cut_like_the_rest(shape, clips, tmp_path):
    """One row has only its URL, and is too large to travel in memory."""
    far = clips["1.mp4"] + (2 << 20).to_bytes(4) + b"free" + bytes((2 << 20) - 8)
    with file_server({"1.mp4": far}) as (url, served):
        cells = [{"bytes": clips["0.mp4"], "path": "0.mp4"}, {"bytes": None, "path": f"{url}/1.mp4"}]
        files = {"m.parquet": parquet([{"video": cell, "caption": "a"} for cell in cells])}
        if shape == "tar.gz":
            table = f"video,url,caption\n0.mp4,,a\n1.mp4,{url}/1.mp4,a\n"
            files = {"m.csv": table, "v.tar.gz": tarred({"0.mp4": clips["0.mp4"]})}
        build_dataset(
            put(tmp_path, files), out := tmp_path / "out", download=True, cut="window", window=1, **FLAGS
        )
    starts = [0, 24, 100, 124]
    assert [numbers(one) for one in samples(out)] == [[start + n for n in (3, 9, 15, 21)] for start in starts]
    assert (rejected(out), served) == ([], [("1.mp4", len(far))])


def test_reading_ahead_is_bounded_by_bytes():
    made, clip = [], bytes(20 << 20)
    tasks = (made.append(n) or MediaTask(n, [], clip) for n in range(20))
    with closing(ReadAhead([tasks])) as ahead:
        for task in ahead:
            wait_for(lambda taken=task.subject: len(made) >= min(taken + 4, 20), pause=0.001)
            assert len(made) <= task.subject + 4
    assert len(made) == 20


@pytest.mark.parametrize("shape", ["zip", "tar.gz", "parquet"])
def test_a_broken_container_costs_its_own_rows_until_it_is_fetched_again(shape, clips, tmp_path):
    source, out = write(tmp_path / "in", shape, clips), tmp_path / "out"
    file = max(path for path in source.rglob("*.*") if path.suffix != ".csv")
    whole = file.read_bytes()
    file.write_bytes(whole[:1000])
    assert build_dataset(source, out, **FLAGS).built == 3
    assert set(reasons(out).values()) == {"damaged" if shape == "parquet" else "truncated"}
    assert all(file.name in line["message"] for line in rejected(out))
    file.write_bytes(whole)
    # The rows of a Parquet file without its end were never known, so they are new.
    assert (
        build_dataset(
            source, out, **{"append" if shape == "parquet" else "retry_rejected": True}, **FLAGS
        ).built
        == 3
    )
    more = {"again.mp4": clips["1.mp4"], "more.mp4": clips["2.mp4"]}
    if shape == "parquet":
        put(
            source,
            {"data/test-00000-of-00001.parquet": packed(shape, more)["data/train-00000-of-00002.parquet"]},
        )
    else:
        write(source, shape, clips | more)
    assert build_dataset(source, out, append=True, **FLAGS).built == (1 if shape == "parquet" else 2)
    found = {sample["source"]: numbers(sample)[0] // 100 for sample in samples(out)}
    assert found.items() >= {(f"{n}.mp4", n) for n in range(6)} | {("again.mp4", 1)}


@pytest.mark.parametrize("shape", ["zip", "tar"])
def test_an_archive_that_is_repacked_before_a_resume_gives_no_other_clip(shape, clips, tmp_path):
    pack = zipped if shape == "zip" else lambda members: tarred(members, "w")
    alike = {name: data.ljust(50_000, b"\0") for name, data in list(clips.items())[:4]}
    source = tmp_path / "in"
    put(source, {"m.csv": packed(shape, alike)["m.csv"], f"v.{shape}": pack(alike)})
    build_dataset(source, out := tmp_path / "out", part="0/2", **FLAGS)
    put(source, {f"v.{shape}": pack(dict(reversed(alike.items())))})
    build_dataset(source, out, **FLAGS)
    assert reasons(out) == {2: "damaged", 3: "damaged"}
    build_dataset(source, out, retry_rejected=True, **FLAGS)
    found = {sample["source"]: numbers(sample)[0] // 100 for sample in samples(out)}
    assert found == {f"{n}.mp4": n for n in range(4)}


def test_names_limits_and_damage_in_archives(clips, tmp_path, streamed):
    a, b, c, d = (clips[f"{n}.mp4"] for n in range(4))
    flipped = bytearray(tarred({"flipped.mp4": a}))
    flipped[-6] ^= 1  # in the checksum, which is all that shows a change to a member
    large = bytes(2_000_000)
    files = {
        "1.tar.gz": tarred(
            {
                "x/two.mp4": a,
                "y/top.mp4": a,
                "id.jpg": a,
                "../../up.mp4": b,
                "large.mp4": large,
                "loose.mp4": a,
            }
        ),
        "2.tgz": tarred({"y/two.mp4": b, "./top.mp4": c, "z/id.mp4": d}),
        "3.tar.gz": bytes(flipped),
        "4.zip": zipped({"/tmp/root.mp4": c, "huge.mp4": large}),
        "loose.mp4": d,
    }
    built = {"y/two.mp4": 1, "top.mp4": 2, "id": 3, "up.mp4": 1, "root.mp4": 2, "loose.mp4": 3}
    refused = {
        "two.mp4": "malformed_row",
        "large.mp4": "too_large",
        "huge.mp4": "too_large",
        "flipped.mp4": "damaged",
    }
    table = "video,caption\n" + "".join(f"{name},text\n" for name in built | refused)
    source = put(tmp_path / "a/b", {"m.csv": table} | files)
    before = snapshot(tmp_path / "a")
    build_dataset(source, out := tmp_path / "out", max_download=0.001, **FLAGS)
    assert {sample["source"]: numbers(sample)[0] // 100 for sample in samples(out)} == built
    assert {line["source"]: line["reason"] for line in rejected(out)} == refused
    assert set(streamed.values()) == {1} and snapshot(tmp_path / "a") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "out"]


def test_parquet_cells_that_are_null_or_damaged(clips, tmp_path):
    cells = [(clips["0.mp4"], None), (None, "beside.mp4"), (None, None), (clips["2.mp4"], "2.mp4")]
    rows = [{"video": {"bytes": data, "path": path}, "text": "words"} for data, path in cells]
    data = bytearray(
        parquet(rows, row_group_size=3, compression="none", write_page_checksum=True, write_statistics=False)
    )
    data[data.index(clips["2.mp4"]) + 2000] ^= 1
    source = put(tmp_path, {"m.parquet": bytes(data), "beside.mp4": clips["1.mp4"]})
    build_dataset(source, out := tmp_path / "out", **FLAGS)
    assert [numbers(sample)[0] // 100 for sample in samples(out)] == [0, 1]
    assert reasons(out) == {2: "missing", 3: "damaged"}


def test_parquet_that_was_written_anew_gives_no_row_the_media_of_another(clips, tmp_path):
    def put_rows(*order):
        rows = [{"video": {"bytes": clips[f"{n}.mp4"], "path": f"{n}.mp4"}, "caption": str(n)} for n in order]
        return put(tmp_path, {"a.parquet": parquet(rows)})

    build_dataset(put_rows(0, 1, 2, 3), out := tmp_path / "out", **FLAGS)
    for file in [out / "dataset.json", *out.glob("*/000001.*")]:
        file.unlink()
    build_dataset(put_rows(4, 1, 2, 0, 3), out, append=True, **FLAGS)
    assert reasons(out) == {3: "damaged"}
    build_dataset(tmp_path / "a.parquet", out, retry_rejected=True, **FLAGS)
    found = sorted((one["captions"], numbers(one)[0] // 100) for one in samples(out))
    assert found == [([str(n)], n) for n in range(5)]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("0.tar", ""), ("0.tar", "*.tar"), ("0.tar.gz", ""), ("c.zip", ""), ("c.tar.gz", "")],
)
def test_rows_inside_archives_are_not_appended_again_after_a_move(name, pattern, clips, tmp_path):
    def build(folder, clip=None):
        members = {"cat/a.mp4": clips.get(clip)} | ({"cat/a.json": '{"label": "cat"}'} if "0" in name else {})
        if clip:
            data = zipped(members) if "zip" in name else tarred(members, "w:gz" if "gz" in name else "w")
            put(tmp_path / folder, {name: data})
        build_dataset(
            tmp_path / folder / pattern, tmp_path / "out", append=True, caption_template="{label}", **FLAGS
        )
        return [numbers(one)[0] // 100 for one in samples(tmp_path / "out")]

    assert build("first", "0.mp4") == [0]
    assert build("other", "1.mp4") == [0, 1]
    (tmp_path / "first").rename(tmp_path / "moved")
    assert build("moved") == [0, 1]


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        (["0.tar"], "1.tar.gz"),
        (["0.tar"], "train/1.tar"),
        (["a/0.mp4", "b/0.mp4"], "c.zip"),
        (["c.zip"], "a/0.mp4"),
    ],
)
def test_rows_that_a_folder_has_beside_those_that_are_read_stop_the_build(read, unread, clips, tmp_path):
    members = {"c/1.mp4": clips["0.mp4"], "c/1.json": '{"label": "c"}'}
    kinds = {
        "tar": tarred(members, "w"),
        "gz": tarred(members),
        "zip": zipped(members),
        "mp4": clips["0.mp4"],
    }
    put(tmp_path / "in", {name: kinds[name.rpartition(".")[2]] for name in [*read, unread]})
    source, options = tmp_path / "in", {"caption_template": "{label}"}
    with pytest.raises(UsageError, match=f"in/{unread.removesuffix('/0.mp4')} holds") as refusal:
        list(manifest(source, **options).rows())
    if "--layout classes" in str(refusal.value):
        options["layout"] = "classes"
    else:
        source = shlex.split(str(refusal.value))[-1]
    assert len(list(manifest(source, **options).rows())) == len(read)


def test_the_signature_of_a_parquet_url_names_no_sample(clips, tmp_path):
    data = parquet([{"video": clips["0.mp4"], "caption": "a"}])
    with http_server(lambda handler: handler.answer_range(data), ("GET", "HEAD")) as url:
        build_dataset(f"{url}/m.parquet?signature=a/b", tmp_path, **FLAGS)
        assert build_dataset(f"{url}/m.parquet?signature=c", tmp_path, append=True, **FLAGS).built == 0
    assert [sample["source"] for sample in samples(tmp_path)] == ["m.parquet#1"]


def test_a_folder_that_lacks_one_of_a_split_s_files_says_so(clips, tmp_path):
    files = packed("parquet", clips)
    put(source := tmp_path / "in", files)
    assert "Warning" not in prep_here("build", source, tmp_path / "out", "--dry-run")
    (source / min(files)).unlink()
    assert "1 of the 2 files" in prep_here("build", source, tmp_path / "out", "--dry-run")


def test_parquet_of_another_dataset_is_appended_though_its_names_and_captions_are_the_same(clips, tmp_path):
    def files(*order):
        rows = [{"video": clips[f"{n}.mp4"], "caption": "cat"} for n in order]
        return {"data/train.parquet": parquet(rows)}

    def append(source):
        build_dataset(source, tmp_path, append=True, **FLAGS)
        return [numbers(one)[0] // 100 for one in samples(tmp_path)]

    with running_hub() as hub:
        assert append(hub.add("someone/first", files(0, 1))) == [0, 1]
        assert append(hub.add("someone/second", files(2, 3))) == [0, 1, 2, 3]
        assert append(hub.add("someone/mirror", files(2, 3))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "mode"), [("v.tar", "w:gz"), ("v.tar.bz2", "w:bz2"), ("v.tar.xz", "w:xz"), ("v.tgz", "w")]
)
@pytest.mark.parametrize("has_table", [True, False])
def test_a_tar_is_read_whatever_compressed_it(name, mode, has_table, clips, tmp_path, streamed):
    members = {"0.mp4": clips["0.mp4"], "0.txt": "zero", "1.mp4": clips["1.mp4"], "1.txt": "one"}
    files = {"m.csv": "video,caption\n0.mp4,zero\n1.mp4,one\n"} if has_table else {}
    put(tmp_path / "in", files | {name: tarred(members, mode)})
    build_dataset(tmp_path / "in" / next(iter(files), ""), out := tmp_path / "out", **FLAGS)
    assert [(one["captions"], numbers(one)[0] // 100) for one in samples(out)] == [
        (["zero"], 0),
        (["one"], 1),
    ]
    assert streamed == {name: 1}


@pytest.mark.parametrize("name", ["v.zip", "v.tar.gz"])
def test_accents_in_a_member_s_name_are_composed_or_not(name, clips, tmp_path):
    members = {"e\u0301te\u0301/cafe\u0301.mp4": clips["0.mp4"], "\u00e5.mp4": clips["1.mp4"]}
    members |= {"\u00f1.mp4": clips["2.mp4"], "n\u0303.mp4": clips["3.mp4"]}
    table = "video,caption\n\u00e9t\u00e9/caf\u00e9.mp4,a\na\u030a.mp4,b\n\u00f1.mp4,c\nn\u0303.mp4,d\n"
    put(tmp_path, {"m.csv": table, name: (zipped if "zip" in name else tarred)(members)})
    build_dataset(tmp_path / "m.csv", out := tmp_path / "out", **FLAGS)
    assert [numbers(one)[0] // 100 for one in samples(out)] == [0, 1, 2, 3]


@pytest.mark.parametrize("source", ["m.csv", "", "v.rar"])
def test_an_archive_of_a_kind_that_is_not_read_is_named(source, tmp_path):
    put(
        tmp_path / "in",
        {"v.rar": b"Rar!\x1a\7\0"} | ({source: "video,caption\na.mp4,a\n"} if "csv" in source else {}),
    )
    printed = prep_here(
        "build", tmp_path / "in" / source, tmp_path / "out", status=1 if "csv" in source else 2
    )
    assert "v.rar is an archive of a kind that prep does not read: unpack it" in printed
