import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep import UsageError, build_dataset
from prep.curate.select import select_dataset
from prep.dataset.embeddings import embeddings
from prep.dataset.reader import Selection
from tests.built import snapshot, write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import TINY, annotate, embed, kept, rows, score
from tests.curate.test_columns import columns

APART = [0, 45, 90, 135, 180, 225, 270, 315]


def pairs(out):
    found = pq.read_table(out / "pairs.parquet").to_pylist()
    return sorted((int(one["key"][:9]), int(one["match"][:9]), one["by"]) for one in found)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top": 0.25, "by": '"aesthetic score"'}, [1, 6]),
        ({"top": 0.875, "by": '-"aesthetic score"'}, [0, 1, 2, 3, 5, 6, 7]),
        ({"top": 0.5, "by": "views", "where": "label = 'cat'"}, [0, 3]),
        ({"top": 0.01, "by": "taken"}, [7]),
        ({"top": 0.25, "by": "label"}, [1, 4]),
        ({"cap": 2, "per": "label"}, [0, 1, 2, 4, 5]),
        ({"cap": 1, "per": "label", "by": '"aesthetic score"'}, [1, 5, 6]),
        ({"cap": 99, "per": "label"}, list(range(8))),
        ({"keys": ["000000007_0000", "000000002_0000"]}, [2, 7]),
    ],
)
def test_a_step_keeps_the_right_samples(data, options, expected):
    assert kept(data, **options) == expected


@pytest.mark.parametrize(
    "content",
    [
        b"000000005_0000\n\n000000001_0000\n000000099_0000",
        "000000005_0000  0.3 a, b\r\n000000001_0000 0.2\r\n000000099_0000\r\n".encode("utf-16"),
        '\ufeffnote;Key\n"a\nb";000000005_0000\nc;000000001_0000\n \nd;000000099_0000\n'.encode(),
        None,
    ],
)
def test_keys_come_from_a_list_or_a_table(data, tmp_path, content):
    keys = ["000000005_0000", "000000001_0000", "000000099_0000"]
    file = tmp_path / "keys"
    file.write_bytes(content) if content else pq.write_table(pa.table({"a": keys[::-1], "key": keys}), file)
    assert "1 of the 3 keys" in prep("select", data, tmp_path / "new", "--keys", file)
    assert rows(tmp_path / "new") == [1, 5]


def test_a_dry_run_counts_each_step_as_the_real_one_does(data, tmp_path):
    flags = "--where", "row > 0", "--dedup", "--cap", 2, "--per", "label", "--top", 0.6, "--by", "views"
    counts = "3 of 8 samples; --where dropped 1; --dedup dropped 1; --cap dropped 1; --top dropped 2."
    before = snapshot(data)
    assert f"Would keep {counts}" in prep("select", data, tmp_path / "new", "--dry-run", *flags)
    assert not (tmp_path / "new").exists() and snapshot(data) == before
    assert f"Kept {counts}" in prep("select", data, tmp_path / "new", *flags)
    assert "1 by --cap, 2 by --top" in prep("inspect", tmp_path / "new")
    assert pairs(tmp_path / "new") == [(6, 1, "hash")]


def test_similar_drops_a_sample_only_for_a_kept_one(data, tmp_path):
    # 10 degrees are a match. 3 is like 2, which goes, and the hash of 6 is like that of 1, which goes.
    embed(data, [0, 8, 9, 17, 180, 185, 16, 90])
    result = select_dataset(data, tmp_path / "new", dedup=True, similar=0.984)
    assert rows(tmp_path / "new") == [0, 3, 4, 7]
    assert pairs(tmp_path / "new") == [
        (n, match, "embedding") for n, match in [(1, 0), (2, 0), (5, 4), (6, 3)]
    ]
    assert sorted(result.pairs["cosine"].to_pylist()) == pytest.approx(
        [0.9877, 0.9903, 0.9962, 0.9998], abs=2e-4
    )
    embed(data, [0, 8, 9, 17, 180, 185, 270, 90])
    assert kept(data, dedup=True, similar=0.984) == [0, 3, 4, 6, 7]


def test_not_in_matches_by_source_hash_and_the_same_model_s_embeddings(data, pictures, tmp_path):
    names = [(pictures / "2.png").as_uri(), pictures / "3-small.png", pictures / "10.png"]
    other = tmp_path / "test"
    build_dataset(write_manifest(tmp_path / "m.csv", [(name, "x") for name in names]), other, **TINY)
    assert kept(data, not_in=other) == [0, 1, 4, 5, 6, 7]

    embed(data, APART)
    embed(other, [20, 20, 226], model="another/model")
    flags = "--not-in", other, "--similar", 0.99
    assert "no complete embeddings from a/model" in prep("select", data, tmp_path / "new", *flags, status=2)
    embed(other, [20, 20, 316])
    prep("select", data, tmp_path / "new", *flags)
    assert pairs(tmp_path / "new") == [(2, 0, "source"), (3, 1, "hash"), (7, 2, "embedding")]
    assert "Would keep 0" in prep(
        "select", data, "--dry-run", "--not-in", data, *flags, "--dedup", "--split", "val"
    )


def test_annotations_are_carried_over_and_an_unfinished_one_stays_unfinished(data, tmp_path):
    embed(data, APART)
    score(data, [n / 8 for n in range(8)], shards=slice(2))
    (note,) = select_dataset(data, tmp_path / "all", where="row % 3 <> 0").notes
    assert "score is unfinished" in note and "2 samples" in note
    assert not select_dataset(data, tmp_path / "scored", where="row IN (1, 2, 4, 5)").notes
    assert columns(tmp_path / "scored", "score") == {"score": [1 / 8, 2 / 8, 4 / 8, 5 / 8]}
    assert list(snapshot(tmp_path / "all/annotations/score")) == ["000000.parquet"]
    ours, theirs = (
        [one.tolist() for block in embeddings(Selection(out))[1] for one in block]
        for out in (tmp_path / "all", data)
    )
    assert ours == [theirs[n] for n in (1, 2, 4, 5, 7)]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--top", 0.5), "--by"),
        (("--top", 30, "--by", "views"), "0.3"),
        (("--by", "views"), "--top"),
        (("--top", 0.5, "--by", "'views'"), "constant"),
        (("--dedup", "--by", "NULL::INT + views"), "no value"),
        (("--top", 0.5, "--by", "motion"), "same for every sample"),
        (("--where", " + ".join(["views"] * 5000) + " > 0"), "too long"),
        (("--cap", 3), "--per"),
        (("--similar", 0.9), "--dedup"),
        (("--dedup", "--similar", 95), "cosine"),
        (("--dedup", "--similar", 0.9), "prep embed"),
        (("--keys", "absent.txt"), "absent.txt"),
        (("--keys", __file__), "row 1"),
        (("--not-in", "absent"), "not a dataset"),
    ],
)
def test_wrong_options_are_explained_and_write_nothing(data, tmp_path, flags, named):
    printed = prep("select", data, tmp_path / "new", *flags, status=2)
    assert named in printed and len(printed) < 600
    assert not (tmp_path / "new").exists()


def test_python_names_a_wrong_keyword_and_takes_a_deep_condition(data):
    with pytest.raises(UsageError, match=r"'wher' \(did you mean 'where'"):
        select_dataset(data, wher="true")
    result = select_dataset(data, dry_run=True, where=" + ".join(["row"] * 600) + " > 600")
    assert repr(result) == "Would keep 6 of 8 samples; --where dropped 2."


def test_a_users_column_named_like_an_id_stays_reachable(pictures, tmp_path):
    rows = [(pictures / f"{n}.png", "x", n) for n in range(3)]
    manifest = write_manifest(tmp_path / "m.csv", rows, ("image", "caption", "media_id"))
    build_dataset(manifest, out := tmp_path / "out", **TINY)
    annotate(out, "cut_from", {"kind": "table"}, ["a", "b", "a"])
    assert kept(out, where="manifest_media_id > 0 AND cut_from_cut_from = 'a'") == [2]
    notes = " ".join(select_dataset(out, dry_run=True, where="media_id <> cut_from").notes)
    assert "manifest_media_id" in notes and "cut_from_cut_from" in notes


def test_a_copy_counts_its_tokens_as_a_build_does(pictures, tmp_path):
    texts = ["a", "a b", "a b c", "a b c d", "a b c d e", "a \u2603 b", "\u2603 " * 9]
    rows = [(pictures / f"{n}.png", text) for n, text in enumerate(texts)]
    flags = TINY | {"context_length": 6}
    built = build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "out", **flags).dataset.counts
    assert built.cut_captions and select_dataset(tmp_path / "out", tmp_path / "new").dataset.counts == built


def test_pictures_that_only_share_a_name_inside_their_tables_are_not_copies(pictures, tmp_path):
    for name, files in (("train", (0, 1, 2)), ("test", (3, 1, 0))):
        cells = [
            {"bytes": (pictures / f"{n}.png").read_bytes(), "path": f"{at}.png"} for at, n in enumerate(files)
        ]
        pq.write_table(pa.table({"image": cells, "caption": ["a"] * 3}), tmp_path / f"{name}.parquet")
        build_dataset(tmp_path / f"{name}.parquet", tmp_path / name, **TINY)
    assert kept(tmp_path / "train", not_in=tmp_path / "test") == [2]


def test_a_first_line_that_starts_with_a_key_is_no_header(data, tmp_path):
    (file := tmp_path / "keys.txt").write_text("000000001_0000,key\n000000003_0000,lock\n")
    assert kept(data, keys=file) == [1, 3]


def test_a_misspelt_column_of_a_large_dataset_is_refused_before_its_shards_are_read(data, monkeypatch):
    monkeypatch.setattr("prep.columns.table._QUICKLY_READ", 3)
    with pytest.raises(UsageError, match=r"The columns are key.* label"):
        kept(data, where="lable = 'bird'")
    assert not (data / "annotations").exists()
    assert kept(data, where="manifest_width = 6") == [5]
