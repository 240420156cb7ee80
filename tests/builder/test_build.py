import hashlib
import json
import os
import shutil
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from prep import PrepError, UsageError, build_dataset
from prep.recipe import CLIP_MEAN, CLIP_STD
from tests.built import (
    SMALL,
    accounted_rows,
    frames,
    numbers,
    reasons,
    rejected,
    samples,
    snapshot,
    write_manifest,
)
from tests.media import paint, psnr, write_video
from tests.references import corpus_videos, ffmpeg


def test_each_sample_holds_its_own_frames_and_captions(unbroken):
    built = {sample["rows"][0]: sample for sample in samples(unbroken)}
    assert sorted(built) == list(range(36))
    for row, sample in built.items():
        first = (0, 24, 12)[row // 12]
        assert sample["frame_indices"] == [first + 3, first + 9, first + 15, first + 21]
        assert numbers(sample) == [100 * (row % 12) + index for index in sample["frame_indices"]]
        assert sample["timestamps"] == pytest.approx([index / 24 for index in sample["frame_indices"]])
        assert (sample["width"], sample["height"], sample["fps"]) == (128, 96, 24.0)
        assert sample["members"]["txt"].decode() == sample["captions"][0]
    assert (built[3]["rows"], built[3]["captions"]) == ([3, 37], ["video 3 from 0", "another caption"])
    tokens = np.load(BytesIO(built[3]["members"]["tokens.npy"]))
    assert (tokens.shape, tokens.dtype) == ((2, 77), np.int32)
    assert reasons(unbroken) == {36: "missing", 38: "empty_caption"}


def test_dataset_json_describes_the_shards(unbroken):
    info = json.loads((unbroken / "dataset.json").read_text())
    assert (info["format_version"], info["decoder"], info["counts"]["rows"]) == (3, "pyav", 39)
    assert [shard["samples"] for shard in info["shards"]] == [4] * 9  # the tenth held only the missing file
    for shard in info["shards"]:
        data = (unbroken / "shards" / shard["name"]).read_bytes()
        assert (shard["bytes"], shard["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())


@pytest.mark.parametrize("workers", [2, 5])
def test_the_worker_count_changes_no_byte(manifest, unbroken, tmp_path, workers):
    build_dataset(manifest, tmp_path, shard_size=4, workers=workers, **SMALL)
    assert snapshot(tmp_path) == snapshot(unbroken)


def test_shuffling_mixes_the_same_samples_by_its_seed(manifest, unbroken, tmp_path):
    for name, seed, workers in (("a", 1, 1), ("b", 1, 3), ("c", 2, 2)):
        build_dataset(manifest, tmp_path / name, shard_size=4, shuffle=seed, workers=workers, **SMALL)
    a, c, plain = samples(tmp_path / "a"), samples(tmp_path / "c"), samples(unbroken)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert plain != a != c
    assert sorted(a, key=lambda sample: sample["key"]) == sorted(plain, key=lambda sample: sample["key"])


def test_the_three_storages_hold_the_same_picture(videos, tmp_path):
    source, stored = write_manifest(tmp_path / "m.csv", [(videos / "1.mp4", "one")]), {}
    for storage in ("uint8", "float16", "jpeg"):
        build_dataset(source, tmp_path / storage, storage=storage)
        stored[storage] = frames(samples(tmp_path / storage)[0])
    assert stored["uint8"].shape == (8, 224, 224, 3)
    pixels = torch.from_numpy(stored["uint8"]).permute(0, 3, 1, 2) / 255
    assert np.array_equal(stored["float16"], functional.normalize(pixels, CLIP_MEAN, CLIP_STD).half())
    Image.fromarray(stored["uint8"][0]).save(by_pillow := BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
    assert psnr(stored["jpeg"][0], Image.open(by_pillow)) > 45


def test_bad_rows_are_rejected_and_the_build_goes_on(videos, tmp_path):
    good = videos / "1.mp4"
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    (tmp_path / "folder.mp4").mkdir()
    os.mkfifo(tmp_path / "pipe.mp4")
    ffmpeg("-f", "lavfi", "-i", "sine=d=1", tmp_path / "sound.m4a")
    ffmpeg("-i", good, "-c", "copy", "-movflags", "faststart", tmp_path / "whole.mp4")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "whole.mp4").read_bytes()[: good.stat().st_size // 2])
    (tmp_path / "no_index.mp4").write_bytes(good.read_bytes()[:4000])
    cases = [
        (("absent.mp4", "a"), "missing"),
        (("empty.mp4", "a"), "empty_file"),
        (("page.mp4", "a"), "not_media"),
        (("folder.mp4", "a"), "unreadable"),
        (("pipe.mp4", "a"), "unreadable"),
        (("sound.m4a", "a"), "no_video"),
        (("cut.mp4", "a"), "truncated"),
        (("no_index.mp4", "a"), "truncated"),
        ((good, "  "), "empty_caption"),
        ((good, "a", 5, 6), "span_outside"),
        ((good, "a", 1, 9), "span_outside"),
        ((good, "a", 1.5, 1), "bad_span"),
        ((good, "a" * 70_000), "too_large"),
        (("http://127.0.0.1:1/a.mp4", "a"), "needs_download"),
    ]
    rows = [row for row, _ in cases] + [(good, "overshoots a little", 1, 2.2)]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", **SMALL)
    assert reasons(out) == {row: reason for row, (_, reason) in enumerate(cases)}
    for line in rejected(out):
        assert list(line) == ["row", "source", "start", "end", "reason", "message"]
        assert line["source"] in line["message"] or "m.csv" in line["message"]
    assert "--download" in rejected(out)[-1]["message"]
    [sample] = samples(out)
    assert (sample["end"], numbers(sample)) == (2.0, [127, 133, 139, 145])


def test_stills_have_one_frame_alone_and_repeat_among_videos(videos, tmp_path):
    (folder := tmp_path / "in").mkdir()
    Image.fromarray(paint(77)).save(folder / "still.png")
    (folder / "still.txt").write_text("a still")
    build_dataset(folder, tmp_path / "alone", size=64)
    [sample] = samples(tmp_path / "alone")
    assert (set(sample["members"]), numbers(sample)) == ({"jpg", "tokens.npy", "txt", "json"}, [77])
    shutil.copy(videos / "0.mp4", folder / "video.mp4")
    (folder / "video.txt").write_text("a video")
    build_dataset(folder, tmp_path / "mixed", size=64)
    assert [numbers(sample) for sample in samples(tmp_path / "mixed")] == [[77] * 8, list(range(3, 48, 6))]


def test_a_folder_that_holds_something_else_is_left_alone(manifest, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UsageError, match=r"notes\.txt"):
            build_dataset(manifest, out)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize("rows", [3, 1500])
def test_finding_no_media_says_where_it_looked_and_a_corrected_command_works(videos, tmp_path, rows):
    source = write_manifest(tmp_path / "m.csv", [("1.mp4", f"caption {n}") for n in range(rows)])
    with pytest.raises(PrepError, match=f"under {tmp_path}; --media-root"):
        build_dataset(source, tmp_path / "out", **SMALL)
    assert build_dataset(source, tmp_path / "out", media_root=videos, **SMALL).dataset.counts.captions == rows


@pytest.mark.parametrize(("tight", "enough"), [(1, 2), (0.03, 0.06)])
def test_the_rejection_budget_stops_a_build_that_a_larger_one_finishes(
    manifest, unbroken, tmp_path, tight, enough
):
    with pytest.raises(PrepError, match="--max-rejected"):
        build_dataset(manifest, tmp_path, shard_size=4, max_rejected=tight, **SMALL)
    assert not (tmp_path / "dataset.json").exists()
    build_dataset(manifest, tmp_path, shard_size=4, max_rejected=enough, **SMALL)
    assert snapshot(tmp_path) == snapshot(unbroken)


def test_each_filter_has_its_own_reason(tmp_path):
    shapes = {"long": {"frames": 96}, "small": {"size": (64, 48)}, "wide": {"size": (256, 96)}}
    for name, shape in (shapes | {"slow": {"fps": 12, "frames": 12}, "good": {}}).items():
        write_video(tmp_path / f"{name}.mp4", **shape)
    rows = [(f"{name}.mp4", "long enough") for name in [*shapes, "slow", "good"]] + [("good.mp4", "no")]
    filters = {"max_duration": 3, "min_resolution": 96, "max_aspect": 2, "min_fps": 20, "min_caption": 3}
    build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "out", **SMALL, **filters)
    names = {0: "duration", 1: "resolution", 2: "aspect", 3: "fps", 5: "caption"}
    assert reasons(tmp_path / "out") == {row: f"filter_{name}" for row, name in names.items()}


def test_every_real_file_builds(corpus, tmp_path):
    files = sorted({*corpus_videos(corpus), *corpus.glob("formats/*"), *corpus.glob("clips/*")})
    build_dataset(
        write_manifest(tmp_path / "m.csv", [(file, "a") for file in files]), out := tmp_path / "out"
    )
    assert rejected(out) == []
    assert accounted_rows(out) == list(range(len(files)))
    assert {frames(sample).shape for sample in samples(out)} == {(8, 224, 224, 3)}


@pytest.mark.parametrize("decoder", ["torchcodec", "vali"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_other_decoders_build_the_same_frames(manifest, unbroken, tmp_path, decoder, device):
    if device == "cuda" and decoder == "vali":
        pytest.importorskip("python_vali")
    result = build_dataset(manifest, tmp_path, decoder=decoder, device=device, shard_size=4, **SMALL)
    assert (result.dataset.decoder, result.dataset.device) == (decoder, device)
    assert list(map(numbers, samples(tmp_path))) == list(map(numbers, samples(unbroken)))
