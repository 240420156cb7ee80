"""A video is on one side of a split, and stays out after --not-in, whatever is selected or appended."""

import hashlib
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep import UsageError, build_dataset
from prep.builder.fence import Fence
from prep.curate.merge import merge_datasets
from prep.curate.select import select_dataset
from prep.dataset.reader import Selection
from tests.built import write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import TINY
from tests.curate.test_columns import columns
from tests.media import write_video

HALF = {"val_share": 0.5}
COUNT = 10


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """`N.mp4`, and the same bytes as `again/N.mp4`."""
    folder = tmp_path_factory.mktemp("sides")
    for n in range(2 * COUNT):
        write_video(folder / f"{n}.mp4", 8, fps=2, size=(64, 48), first=50 * n)
    shutil.copytree(folder, folder / "again")
    return folder


@pytest.fixture
def build(media, tmp_path):
    """Each caption is its video's number."""

    def build(name, sources, start=0, **flags):
        rows = [
            (source, str(source).rpartition("/")[2].partition(".")[0], start, start + 1) for source in sources
        ]
        manifest = write_manifest(tmp_path / "m.csv", rows)
        build_dataset(
            manifest, tmp_path / name, media_root=media, **TINY | {"shard_size": 8, "size": 16} | flags
        )
        return tmp_path / name

    return build


def files(numbers, form="{}.mp4"):
    return [form.format(n) for n in numbers]


def videos(out):
    return sorted(map(int, columns(out, "caption")["caption"]))


def draws_val(name):
    return hashlib.blake2b(f"0 {name}".encode(), digest_size=4).digest()[3] < 128


def sides(out, **flags):
    found = [out.with_name(f"{out.name}-{side}") for side in ("train", "val")]
    for side, new in zip(("train", "val"), found, strict=True):
        select_dataset(out, new, split=side, **HALF | flags)
    return found


def retable(out, **changed):
    """Give the build's tables other columns. None takes one away."""
    info, first = json.loads((out / "dataset.json").read_text()), 0
    for shard in info["shards"]:
        table = pq.read_table(path := out / "tables" / shard["name"].replace("tar", "parquet"))
        for name, cells in changed.items():
            table = table.drop_columns([name] * (name in table.column_names))
            if cells:
                table = table.append_column(name, pa.array(cells[first : first + len(table)], pa.string()))
        pq.write_table(table, path)
        shard["table_sha256"], first = hashlib.sha256(path.read_bytes()).hexdigest(), first + len(table)
    (out / "dataset.json").write_text(json.dumps(info))
    return out


def as_released(out):
    """Releases stored no ids and no fence."""
    info = json.loads((out / "dataset.json").read_text())
    info["selection"].pop("fence", None)
    (out / "dataset.json").write_text(json.dumps(info))
    for name in ("videos.parquet", "barred.npy", "looks.npy"):
        (out / "plan" / name).unlink(missing_ok=True)
    return retable(out, media_id=None)


def test_the_bytes_draw_the_side_and_an_append_brings_each_video_to_its_own(build):
    out = build("out", [*files(range(COUNT)), *files(range(COUNT), "again/{}.mp4")])
    train, val = sides(out)
    ids = columns(out, "media_id")["media_id"]
    assert videos(val) == sorted(2 * [n for n in range(COUNT) if draws_val(ids[n])])
    select_dataset(train, view := out.with_name("view"), view=True, where="row % 2 = 0")
    select_dataset(view, out.with_name("less"))
    for name in ("less", val.name, "out"):
        build(name, files(range(2 * COUNT), "again/{}.mp4"), start=1, append=True)
    ids = columns(out, "media_id")["media_id"][2 * COUNT :]
    assert set(videos(val)) == {n for n in range(2 * COUNT) if draws_val(ids[n])}
    assert set(videos(out.with_name("less"))) == set(range(2 * COUNT)) - set(videos(val))


@pytest.mark.parametrize("view", [False, True])
def test_clips_that_a_third_joins_stay_on_their_side_without_it(build, view):
    """Files N and N + 5 are cut from one video, which only the second row of file N says."""
    out = build("out", [*files(range(5)), *files(range(5), "again/{}.mp4"), *files(range(5, 10))])
    retable(out, cut_from=[None] * 5 + 2 * [f"video {n}" for n in range(5)])
    ids = columns(out, "media_id")["media_id"]
    expected = [n + 5 for n in range(5) if draws_val(ids[n])]
    assert expected != [n + 5 for n in range(5) if draws_val(f"video {n}")]
    select_dataset(out, later := out.with_name("later"), view=view, where="row >= 10")
    select_dataset(later, last := out.with_name("last"), view=view)
    assert videos(sides(last)[1]) == expected

    select_dataset(out, clean := out.with_name("clean"), not_in=build("test", ["1.mp4"], start=2))
    assert set(videos(clean)) == set(range(10)) - {1, 6}
    fence = Fence.of(Selection(clean))
    assert [fence.admits("0" * 32, f"video {n}", "new.mp4", "/") for n in (0, 1)] == [True, False]


def test_an_append_keeps_out_what_not_in_did_once_the_test_set_is_gone(build):
    test = build("test", files([1, 11], "again/{}.mp4"), start=2)
    select_dataset(build("out", files(range(3))), view := test.with_name("view"), not_in=test, view=True)
    prep("rewrite", view, test.with_name("train"), "--context-length", 77)
    shutil.rmtree(test)
    assert videos(build("train", files([1, 2, 11, 12]), start=1, append=True)) == [0, 2, 2, 12]


def test_split_by_joins_by_a_value_and_refuses_an_append(build):
    out = build("out", files(range(COUNT)))
    train, val = sides(out, split_by="nullif(caption::INT // 2, 0)")
    ids = columns(out, "media_id")["media_id"]
    assert videos(val) == [n for n in range(COUNT) if draws_val(n // 2 or ids[n])]
    with pytest.raises(UsageError, match=r"--split-by .* `prep merge`"):
        build(train.name, ["12.mp4"], append=True)
    select_dataset(out, out.with_name("clean"), not_in=build("test", ["13.mp4"]), split_by="caption[-1]")
    assert 3 not in videos(out.with_name("clean"))
    assert "constant" in prep("select", out, "--dry-run", "--split", "val", "--split-by", "'a'", status=2)


def test_a_merged_side_stays_fenced_and_both_sides_together_do_not(build):
    train, val = sides(build("out", files(range(COUNT))))
    stray = videos(val)[0]
    parts = [train, build("extra", [f"again/{stray}.mp4", "19.mp4"], start=2)]
    with pytest.raises(UsageError, match=f"has 1 samples .* such as again/{stray}.mp4"):
        merge_datasets(parts, train.with_name("more"))
    merge_datasets(parts, train.with_name("more"), allow_leaks=True)
    merge_datasets([val, train], train.with_name("both"))
    assert videos(sides(train.with_name("both"))[1]) == videos(val)
    assert videos(build("both", files(range(COUNT)), start=1, append=True)) == sorted(2 * [*range(COUNT)])
    assert videos(build("more", files(range(COUNT)), start=1, append=True)) == sorted(
        [*2 * videos(train), stray, 19]
    )


def test_released_samples_keep_the_sides_of_their_names_and_new_ones_join_them(build, media):
    spelled = [(media / f"{n}.mp4").as_uri() for n in range(COUNT)]
    built = build("built", files(range(COUNT)))
    select_dataset(built, out := built.with_name("out"))  # A build would notice its changed tables.
    as_released(out)
    expected = [n for n in range(COUNT) if draws_val(f"{n}.mp4")]
    train, val = map(as_released, sides(out))
    assert videos(val) == expected

    for name in (train.name, val.name, "out"):
        build(name, spelled, start=1, append=True)
    assert videos(val) == sorted(2 * expected) and len(videos(train) + videos(val)) == 2 * COUNT
    select_dataset(out, new := out.with_name("new"), where=f"row >= {COUNT}")
    shutil.rmtree(out)
    assert videos(sides(new)[1]) == expected
    with pytest.raises(UsageError, match=r"only .*out, which is gone"):
        build(train.name, ["12.mp4"], append=True)


def test_not_in_works_between_released_and_new_datasets(build):
    old, new = as_released(build("old", files([0, 1]))), build("new", ["./1.mp4", "2.mp4"], start=2)
    for ours, theirs, left in ((old, new, 0), (new, old, 2)):
        select_dataset(ours, clean := ours.with_name(f"clean-{left}"), not_in=theirs)
        assert videos(clean) == [left]
    as_released(new.with_name("clean-2"))
    assert videos(build("clean-2", files([0, 1, 3]), start=1, append=True)) == [2, 3]


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("abc_000110_000120.mp4", "abc_010110_010120.mp4", True),
        ("VID_240101_120000.mp4", "VID_240102_120000.mp4", False),
        ("VID_190101_193000.mp4", "VID_311219_080000.mp4", False),
    ],
)
def test_a_span_in_a_released_name_is_told_from_a_camera_s_date(
    build, media, tmp_path, first, second, joined
):
    for n, name in enumerate((first, second)):
        as_released(build(f"{n}", [shutil.copy(media / f"{9 * n}.mp4", tmp_path / name)]))
    result = select_dataset(tmp_path / "0", not_in=tmp_path / "1", dry_run=True)
    assert result.pairs["by"].to_pylist() == ["source"] * joined


@pytest.mark.parametrize("view", [False, True])
def test_an_append_brings_no_dropped_copy_of_the_other_side(pictures, tmp_path, view):
    def append(out, caption):
        rows = [(f"{n}{form}.png", f"{n} {caption}") for n in range(COUNT) for form in ("", "-small")]
        manifest = write_manifest(tmp_path / "m.csv", rows)
        build_dataset(manifest, out, media_root=pictures, append=True, **TINY)
        return [caption.split()[0] for caption in columns(out, "caption")["caption"]]

    append(tmp_path / "out", "first")
    select_dataset(tmp_path / "out", tmp_path / "unique", dedup=True, view=view)
    train, val = (append(side, "second") for side in sides(tmp_path / "unique"))
    assert not {*train} & {*val} and len(train + val) == 3 * COUNT


@pytest.fixture
def stills(pictures, tmp_path):
    """Builds or appends these pictures, and gives the names of all that are there."""

    def stills(name, sources=(), **flags):
        if sources:
            manifest = write_manifest(tmp_path / "m.csv", [(one, f"{one} {name}") for one in sources])
            build_dataset(manifest, tmp_path / name, media_root=pictures, append=True, **TINY | flags)
        return columns(tmp_path / name, "source")["source"]

    return stills


def shown(sources):
    return {int(source.removesuffix(".png").removesuffix("-small")) for source in sources}


def test_a_smaller_copy_is_never_on_the_other_side_after_a_split_or_an_append(stills, tmp_path):
    both = files(range(6), "{}.png") + files(range(6), "{}-small.png")
    sources = stills("out", both + files(range(6, 12), "{}.png"))
    ids = columns(tmp_path / "out", "media_id")["media_id"]
    drawn = [source for source, media in zip(sources, ids, strict=True) if draws_val(media)]
    assert shown(drawn) & shown({*sources} - {*drawn})
    sides(tmp_path / "out")
    assert stills("out-val") == drawn
    assert stills("out-train") == [source for source in sources if not shown([source]) & shown(drawn)]
    copies = len(sources) - len(drawn) - len(stills("out-train"))
    assert f"copies of val dropped {copies}." in prep(
        "select", tmp_path / "out", "--dry-run", "--split", "train", "--val-share", 0.5
    )

    later = [*both, *files(range(6, 12), "{}-small.png"), "12.png"]
    train, val = (stills(f"out-{side}", later) for side in ("train", "val"))
    assert shown(train) ^ shown(val) == set(range(13))
    assert all(val.count(source) == 2 for source in drawn if source in both)


@pytest.mark.parametrize("recipe", [{}, {"resize": "pad", "size": 96}])
def test_neither_an_append_nor_a_merge_brings_in_a_copy_of_a_test_picture(stills, tmp_path, recipe):
    stills("test", ["1.png", "2.png"], **recipe), stills("out", ["0.png"])
    select_dataset(tmp_path / "out", tmp_path / "train", not_in=tmp_path / "test")
    stills("more", new := ["1-small.png", "3.png"])
    with pytest.raises(UsageError, match="such as 1-small"):
        merge_datasets([tmp_path / "train", tmp_path / "more"], tmp_path / "merged")
    assert stills("train", new) == ["0.png", "3.png"]


def test_a_plain_selection_of_a_release_grows_without_its_parent(stills, tmp_path):
    stills("out", ["0.png"])
    select_dataset(tmp_path / "out", tmp_path / "less", where="true")
    as_released(tmp_path / "less"), shutil.rmtree(tmp_path / "out")
    assert stills("less", ["1.png"]) == ["0.png", "1.png"]


def test_a_side_keeps_out_copies_of_the_other_once_their_parent_is_gone(stills, tmp_path):
    stills("out", files(range(12), "{}.png"))
    sides(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    select_dataset(tmp_path / "out-train", tmp_path / "again", where="true")
    later = [*files(range(12), "{}-small.png"), "12.png"]
    val = stills("out-val", later)
    for name in ("out-train", "again"):
        assert shown(stills(name, later)) ^ shown(val) == set(range(13))
