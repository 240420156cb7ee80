import os
import random
import struct
import subprocess
import tracemalloc
import zipfile
import zlib
from contextlib import closing

import pyarrow as pa
import pytest

from prep import MediaError, UsageError
from prep.media.members import Archives
from prep.media.parquet import CellReader
from prep.media.store import Store
from prep.media.stream import SoughtMember, stream_members
from tests.manifest.reading import manifest, put
from tests.packing import in_pieces, parquet, tarred, zipped


def contents(source, **options):
    """The bytes of each row's media, or why there are none."""

    def content(row):
        if hasattr(row, "reason"):
            return row.reason
        try:
            with row.media.open() as media:
                return media if isinstance(media, bytes) else Store(media).read("")
        except MediaError as error:
            return error.reason

    return [content(row) for row in manifest(source, **options).rows()]


def table(*names):
    return {"m.csv": "video,caption\n" + "".join(f"{name},text\n" for name in names)}


def test_which_file_a_name_means(tmp_path):
    one = {"x/a.mp4": "xa", "x/b.mp4": "xb", "loose.mp4": "packed", "x/id.jpg": "thumbnail", "x/id.mkv": "id"}
    one |= {"__MACOSX/x/._a.mp4": "junk", "copy.mp4": "same", "top.mp4": "top", "twice.mp4": "1"}
    two = {"y\\b.mp4": "yb", "copy.mp4": "same", "y/top.mp4": "deep", "twice.mp4": "2", "клип.mp4": "ru"}
    wanted = {
        "a.mp4": b"xa",
        "./x/b.mp4": b"xb",
        "y/b.mp4": b"yb",
        "b.mp4": "malformed_row",
        "twice.mp4": "malformed_row",
        "loose.mp4": b"loose",
        "loose": b"loose",
        "id": b"id",
        "copy.mp4": b"same",
        "top.mp4": b"top",
        "more/two/клип.mp4": b"ru",
        "z/a.mp4": "missing",
        "a.webm": "missing",
    }
    files = {"one.zip": zipped(one), "more/two.zip": zipped(two), "loose.mp4": "loose"}
    source = put(tmp_path, table(*wanted) | files)
    assert contents(source) == list(wanted.values())
    assert "x/b.mp4 in one.zip" in (message := list(manifest(source).rows())[3].message)
    assert "y/b.mp4 in more/two.zip" in message


@pytest.mark.parametrize(
    ("root", "found"),
    [
        ("a1.zip", "1-"),
        ("a*.zip", "12"),
        ("a{1,2}.zip", "12"),
        ("", "12"),
        ("b.zip.001", "-b"),
        ("c.tar", "t-"),
    ],
)
def test_the_media_root_is_an_archive_or_a_glob(tmp_path, root, found):
    files = {"a1.zip": zipped({"1.mp4": "1"}), "a2.zip": zipped({"2.mp4": "2"})}
    if root:
        files |= in_pieces(zipped({"2.mp4": "b"}), ["b.zip.001", "b.zip.002"]) | {
            "c.tar": tarred({"1.mp4": "t"}, "w")
        }
    put(tmp_path / "media", files)
    source = put(tmp_path / "tables", table("1.mp4", "2.mp4"))
    expected = ["missing" if letter == "-" else letter.encode() for letter in found]
    assert contents(source, media_root=str(tmp_path / "media" / root)) == expected
    with pytest.raises(UsageError, match="matches nothing"):
        manifest(source, media_root=str(tmp_path / "*.tgz"))


def test_a_usual_picture_wins_over_a_rare_one(tmp_path):
    files = {"m.csv": "image,caption\na,text\n", "v.zip": zipped({"a.cr2": "raw", "a.jpg": "photo"})}
    assert contents(put(tmp_path, files)) == [b"photo"]


def test_only_the_folders_that_the_media_root_names_hold_loose_files(tmp_path):
    files = {
        "v.zip": zipped({"a.mp4": "packed"}),
        "other/a.mp4": "other",
        "set1/b.mp4": "b",
        "set2/c.mp4": "c",
    }
    source = put(tmp_path, table("a", "b.mp4", "c") | files)
    assert contents(source, media_root=str(tmp_path / "v.zip")) == [b"packed", "missing", "missing"]
    assert contents(source, media_root=str(tmp_path / "set*")) == ["missing", b"b", b"c"]


def test_zip64_long_extras_and_a_comment_in_tiny_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(tmp_path / "whole", "w") as archive:
        archive.comment = b"words " * 200
        for name, extra in [("a.mp4", b""), ("b.mp4", struct.pack("<HH", 0x9999, 300) + bytes(300))]:
            (info := zipfile.ZipInfo(name)).extra = extra
            archive.writestr(info, name * 50)
    assert b"PK\6\6" in (data := (tmp_path / "whole").read_bytes())
    names = [f"v_part{first}{second}" for first in "ab" for second in "abcdefghijklmnopqrstuvwxyz"][:30]
    assert contents(put(tmp_path, table("a.mp4", "b.mp4") | in_pieces(data, names))) == [
        b"a.mp4" * 50,
        b"b.mp4" * 50,
    ]
    (tmp_path / names[7]).unlink()
    assert contents(tmp_path / "m.csv") == ["truncated"] * 2


def test_zips_as_other_programs_write_them(tmp_path, monkeypatch):
    def unflagged(written, extra=b""):
        (info := zipfile.ZipInfo("x" * len(written))).extra = extra
        return zipped({info: written}).replace(info.filename.encode(), written)

    old, new = "кот.mp4".encode("cp866"), "кот.mp4".encode()
    files = {
        "bzip2.zip": zipped({"b.mp4": "b" * 99}, zipfile.ZIP_BZIP2),
        "lzma.zip": zipped({"l.mp4": "l" * 99}, zipfile.ZIP_LZMA),
        "installer.zip": b"MZ" * 99 + zipped({"i.mp4": "i"}),
        "utf8.zip": unflagged("é.mp4".encode()),
        "dos.zip": unflagged("ü.mp4".encode("cp437")),
        "field.zip": unflagged(old, struct.pack("<HHBI", 0x7075, 5 + len(new), 1, zlib.crc32(old)) + new),
    }
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    wide = zipped({"w.mp4": "w"})
    files["wide.zip"] = wide[:-18] + b"\xff" * 16 + wide[-2:]  # each field says to look in the zip64 record
    wanted = {"b.mp4": b"b" * 99, "l.mp4": b"l" * 99, "i.mp4": b"i", "w.mp4": b"w", "кот.mp4": old}
    wanted |= {"é.mp4": "é.mp4".encode(), "ü.mp4": b"\x81.mp4"}
    assert contents(put(tmp_path, table(*wanted) | files)) == list(wanted.values())


def peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_zip_s_entries_are_not_held(tmp_path):
    put(tmp_path, {"v.zip": zipped({f"{n}.jpg": "" for n in range(3000)}, zipfile.ZIP_STORED)})
    archives = Archives(str(tmp_path))
    assert not archives.streams
    found, most = peak(lambda: archives.find(SoughtMember("2999.jpg", "")))
    assert (found.name, most < 3000 * 150) == ("2999.jpg", True)


@pytest.mark.parametrize("packing", ["gz", "xz"])
def test_a_streamed_member_is_held_once(packing, tmp_path):
    (file := tmp_path / "v.tar").write_bytes(tarred({"a.mp4": bytes(32 << 20)}, f"w:{packing}"))
    sizes, most = peak(lambda: [len(read()) for _, read in stream_members(str(file))])
    assert (sizes, most < 52 << 20) == ([32 << 20], True)


@pytest.mark.parametrize("form", ["gnu", "posix"])
@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_sparse_members_and_links_have_their_bytes(form, ending, tmp_path):
    (loose := tmp_path / "loose/x").mkdir(parents=True)
    with open(loose / "a.mp4", "wb") as file:
        for hole in range(9):  # more than one header has room for
            file.seek(hole << 16)
            file.write(b"part %d" % hole)
        file.truncate(1 << 20)
    (loose / "b.mp4").write_bytes(b"plain")
    os.link(loose / "b.mp4", loose / "c.mp4")
    for link, target in {"0.mp4": "../x/d.mp4", "d.mp4": "b.mp4", "e.mp4": "a.mp4"}.items():
        (loose / link).symlink_to(target)
    files = {file.name: file.read_bytes() for file in loose.iterdir()}
    (loose / "loop.mp4").symlink_to("loop.mp4")
    source = put(tmp_path / "packed", table(*files, "loop.mp4"))
    archive = source.with_name(f"v.{ending}")
    options = ["--sparse", "--hole-detection=raw", "--sort=name", f"--format={form}"]
    subprocess.run(["tar", "-caf", archive, *options, "-C", loose.parent, "./x"], check=True)
    assert archive.stat().st_size < 1 << 19
    if ending == "tar":
        assert contents(source) == [*files.values(), "missing"]
    else:
        assert {os.path.basename(one.name): read() for one, read in stream_members(str(archive))} == files


def test_a_directory_is_read_once_and_a_member_with_one_request(tmp_path, monkeypatch):
    files = {f"{n}.mp4": str(n) for n in range(50)}
    source, reads, read = put(tmp_path, table(*files) | {"v.zip": zipped(files)}), [], Store.read_range
    monkeypatch.setattr(Store, "read_range", lambda *arguments: reads.append(arguments) or read(*arguments))
    assert contents(source) == [text.encode() for text in files.values()]
    assert len(reads) <= 4 + 50


def patched(data, offset, value, form="<I"):
    """With one field of the first entry in the zip's directory changed."""
    struct.pack_into(form, data := bytearray(data), data.index(b"PK\1\2") + offset, value)
    return bytes(data)


@pytest.mark.parametrize(
    ("spoil", "reason", "keeps_the_next"),
    [
        (lambda data: data[:-30], "truncated", False),
        (lambda data: b"", "truncated", False),
        (lambda data: data[:20] + data[30:], "damaged", True),
        (lambda data: patched(data, 0, 0), "damaged", False),
        (lambda data: patched(data, 8, 1, "<H"), "unsupported", True),  # encrypted
        (lambda data: patched(data, 10, 98, "<H"), "unsupported", True),  # PPMd
        (lambda data: patched(data, 10, 12, "<H"), "damaged", True),  # not bzip2
        (lambda data: patched(data, 34, 1, "<H"), "unsupported", False),  # in a second volume
        (lambda data: patched(data, 16, 0), "damaged", True),  # the checksum
        (lambda data: data[:40] + b"\xff\xff" + data[42:], "damaged", True),
    ],
)
def test_a_broken_zip_costs_its_own_rows(tmp_path, spoil, reason, keeps_the_next):
    files = {
        "bad.zip": spoil(zipped({"a.mp4": bytes(range(256)), "b.mp4": "b"})),
        "good.zip": zipped({"c.mp4": "c"}),
    }
    source = put(tmp_path, table("a.mp4", "b.mp4", "c.mp4") | files)
    assert contents(source) == [reason, b"b" if keeps_the_next else reason, b"c"]


def test_a_member_that_understates_its_size_is_not_inflated(tmp_path):
    source = put(
        tmp_path, table("a.mp4") | {"v.zip": patched(zipped({"a.mp4": bytes(30 << 20)}), 24, 100_000)}
    )
    found, most = peak(lambda: contents(source))
    assert (found, most < 5 << 20) == (["damaged"], True)


def test_a_folder_with_several_tables_names_them(tmp_path):
    files = {"train_7k.csv": table("a.mp4")["m.csv"], "train_9k.csv": table("a.mp4", "b.mp4")["m.csv"]}
    files |= {"test_1k.csv": table("c.mp4")["m.csv"], "stats.json": "{}", "v.zip": zipped({"c.mp4": "c"})}
    put(tmp_path, files)
    with pytest.raises(UsageError, match=r"3 tables: test_1k\.csv; train_7k\.csv; train_9k\.csv"):
        manifest(tmp_path)
    assert contents(tmp_path, split="test") == [b"c"]
    assert len(contents(tmp_path / "train_*.csv")) == 3
    with pytest.raises(UsageError, match=r"--media-root .*v\.zip.*--caption-template"):
        manifest(tmp_path / "v.zip")


def test_parquet_shards_splits_and_a_damaged_shard(tmp_path):
    def shard(*texts):
        return parquet([{"jpg": b"bytes", "url": "http://127.0.0.1:1/a.jpg", "txt": text} for text in texts])

    files = {f"data/train-0000{n}-of-00003.parquet": shard(f"t{n}") for n in range(3)}
    files["data/train-00000-of-00003.parquet"] = shard("lost")[:-9]
    put(tmp_path, files | {"data/validation-00000-of-00001-0123456789abcdef.parquet": shard("v", "w")})

    def captions(source, **options):
        return [getattr(row, "caption", None) or row.reason for row in manifest(source, **options).rows()]

    assert captions(tmp_path) == ["damaged", "t1", "t2", "v", "w"]
    assert captions(tmp_path, split="val") == captions(tmp_path / "data/val*") == ["v", "w"]
    assert 'media = "jpg"' in manifest(tmp_path).layout_text()
    with pytest.raises(UsageError, match=r"no column 'words'.*'jpg', 'url', 'txt'"):
        manifest(tmp_path, caption_column="words")


def test_a_thumbnail_in_a_cell_does_not_replace_the_video_that_is_named(tmp_path):
    rows = [{"video": "a.mp4", "image": b"thumbnail", "caption": "text"}]
    assert contents(put(tmp_path, {"m.parquet": parquet(rows), "a.mp4": "video"})) == [b"video"]


@pytest.mark.parametrize("given", [False, True])
def test_a_picture_in_a_cell_beside_the_path_of_a_video_needs_a_choice(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)

    def source(path):
        rows = [{"path": path, "image": b"\x89PNG", "caption": "text"}]
        return rows if given else put(tmp_path, {"m.parquet": parquet(rows)})

    def chosen(path, **options):
        (row,) = manifest(source(path), **options).rows()
        return "cell" if row.media.member else row.source

    assert chosen("a.jpg") == chosen("a.mp4", media_column="image") == "cell"
    assert chosen("a.mp4", media_column="path") == "a.mp4"
    with pytest.raises(
        UsageError, match=r"pictures in 'image' and names of videos in 'path'.*--media-column"
    ):
        chosen("a.mp4")


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "tar.bz2", "tar.xz", "parquet"])
def test_damage_anywhere_gives_a_reason_and_never_other_bytes(tmp_path, kind):
    files = {f"{n}.mp4": random.Random(n).randbytes(20) * 5 for n in range(3)}
    rows = [{"video": {"bytes": data, "path": name}, "caption": "text"} for name, data in files.items()]
    whole = {
        "zip": zipped(files),
        **{f"tar.{packing}": tarred(files, f"w:{packing}") for packing in ("gz", "bz2", "xz")},
        "parquet": parquet(rows, write_page_checksum=True),
    }[kind]
    source, file = put(tmp_path, table(*files)), tmp_path / f"v.{kind}"

    def read():
        if "tar" in kind:
            return [read() for _, read in stream_members(str(file))]
        if kind == "zip":
            return contents(source)
        with closing(CellReader()) as cells:
            found = (row.media for row in manifest(file).rows() if hasattr(row, "media"))
            return [cells.read(*media) for media in found if media.member]

    refused = 0
    for at in range(0, len(whole), max(len(whole) // 150, 1)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            file.write_bytes(data)
            try:
                found = read()
            except (MediaError, UsageError):
                found = []
            assert {one for one in found if isinstance(one, bytes)} <= set(files.values()), at
            refused += found != list(files.values())
    assert refused > 150
    file.write_bytes(whole)
    assert read() == list(files.values())


def test_a_cell_without_bytes_names_a_file_or_a_member(tmp_path):
    kinds = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "text": pa.string()})
    rows = pa.Table.from_pylist(
        [{"image": {"path": name}, "text": "words"} for name in ("a.jpg", "b.jpg")], kinds
    )
    put(tmp_path, {"data/train.parquet": parquet(rows), "a.jpg": "a", "images.zip": zipped({"b.jpg": "b"})})
    assert contents(tmp_path) == [b"a", b"b"]


@pytest.mark.parametrize(("extension", "is_zipped"), [("", False), ("", True), (".mp4", True)])
def test_a_split_does_not_take_the_media_of_another(extension, is_zipped, tmp_path):
    for split, files in {"test": {"0.mp4": "a", "1.mp4": "b"}, "train": {"0.mp4": "c"}}.items():
        media = {"v.zip": zipped(files)} if is_zipped else files
        put(tmp_path / split, table(f"0{extension}", f"1{extension}") | media)
    assert contents(tmp_path) == [b"a", b"b", b"c", "missing"]


def test_an_error_about_the_media_column_lists_those_that_hold_bytes(tmp_path):
    source = put(tmp_path, {"a.parquet": parquet([{"before": b"1", "after": {"bytes": b"2"}, "text": "x"}])})
    for column in (None, "aftr"):
        with pytest.raises(UsageError, match="its columns are 'text', 'before', 'after'"):
            manifest(source, media_column=column)
