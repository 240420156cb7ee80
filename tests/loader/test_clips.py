"""Frames, timestamps and sound from stored clips."""

import gc
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import prep
from prep.dataset.reader import Selection
from tests.dataset.synthetic import write_dataset
from tests.loader.clips import FPS, assert_same, chirp, epochs, pictures, shown, stored_clips
from tests.media import psnr

SPAN, UPRIGHT, SHORT, STILL = (f"{row:09d}_0000" for row in range(4))


def numbers(item):
    return (item["timestamps"] * FPS).round().long().tolist()


def drawn(loader, count):
    found = defaultdict(list)
    for item in epochs(loader, count):
        found[item["keys"]].append(numbers(item))
    return found


@pytest.mark.parametrize("options", [{}, {"fps": 4}, {"frames": 20}])
@pytest.mark.parametrize("name", ["clips", "jpegs"])
def test_each_frame_is_the_sources_at_its_timestamp(built, name, options):
    options = options | ({"fps": 8} if name == "jpegs" and "frames" in options else {})
    (batch,) = prep.Loader(built / name, 4, evaluate=True, **options)
    assert batch["timestamps"].shape == batch["pixel_values"].shape[:2]
    for row in range(3):
        assert shown(batch["pixel_values"][row]) == (batch["timestamps"][row] * FPS).round().tolist()
    assert set(shown(batch["pixel_values"][3])) == {1000}


def test_training_takes_any_frame_of_each_segment_and_short_clips_repeat(clips):
    found = drawn(prep.Loader(clips, 4, frames=4), 50)
    for segment, frames in enumerate(zip(*found[SPAN], strict=True)):
        assert set(frames) == set(range(24 + 24 * segment, 48 + 24 * segment, 3))
    assert set(map(tuple, found[SHORT])) == {(0, 3, 3, 6)}
    assert set(map(tuple, found[STILL])) == {(0, 0, 0, 0)}


def test_a_window_keeps_its_rate_starts_anywhere_and_holds_a_short_clips_last_frame(clips):
    found = drawn(prep.Loader(clips, 4, frames=4, fps=2), 25)
    assert {tuple(np.diff(frames)) for frames in found[SPAN] + found[UPRIGHT]} == {(12, 12, 12)}
    assert {frames[0] for frames in found[UPRIGHT]} == {0, 3, 6, 9}
    assert set(map(tuple, found[SHORT])) == {(0, 6, 6, 6)}


@pytest.mark.parametrize(
    ("scale", "central"),
    [(None, v2.CenterCrop(45)), ((0.1, 0.2), v2.Compose([v2.CenterCrop(64), v2.Resize(45)]))],
)
def test_evaluation_takes_uniform_frames_and_torchvisions_central_crop(clips, scale, central):
    options = {"evaluate": True, "frames": 4, "crop": 45, "scale": scale, "flip": True}
    items = list(epochs(prep.Loader(clips, 4, **options), 1))
    assert numbers(items[0]) == [36, 60, 84, 108]
    assert numbers(prep.Dataset(clips, fps=8, **options)[0]) == [66, 69, 72, 75]
    for item in items:
        stored = stored_clips(clips)[item["keys"]]
        frames = stored["frames"][[stored["timestamps"].index(time) for time in item["timestamps"].tolist()]]
        assert psnr(pictures(item["pixel_values"]), central(frames)) > 35


def test_a_plain_crop_reaches_the_whole_of_a_wide_frame(clips):
    dataset, whole, lefts = (
        prep.Dataset(clips, frames=1),
        stored_clips(clips)[STILL]["frames"][0].float(),
        set(),
    )
    for epoch in range(100):
        dataset.set_epoch(epoch)
        errors = (whole.unfold(2, 64, 1) - pictures(dataset[3]["pixel_values"])[0, :, :, None]).abs()
        lefts.add(int(errors.mean((0, 1, 3)).argmin()))
    assert lefts == set(range(80 - 64 + 1))


def test_every_batch_has_the_timestamps_of_its_frames(built):
    options = {"evaluate": True, "frames": 2}
    (batch,), dataset = prep.Loader(built / "jpegs", 4, **options), prep.Dataset(built / "jpegs", **options)
    assert numbers(batch)[:2] == [shown(clip) for clip in batch["pixel_values"][:2]]
    for collate in (None, prep.collate):
        assert_same(*DataLoader(dataset, 4, collate_fn=collate), batch)


@pytest.mark.parametrize(
    ("options", "length"), [({}, 8000), ({"fps": 4}, 2000), ({"audio_seconds": 0.3}, 2400)]
)
def test_each_frame_has_the_sound_that_starts_with_it(clips, options, length):
    kinds = set()
    for item in epochs(prep.Loader(clips, 4, frames=4, audio=8000, **options), 6):
        audio, mask = item["audio"].numpy(), item["audio_mask"].numpy()
        assert audio.shape == mask.shape == (4, length)
        seconds = item["timestamps"].numpy()[:, None] + np.arange(length) / 8000
        inside = (seconds < 5 - 1e-6) & (item["keys"] == SPAN)
        np.testing.assert_array_equal(mask, inside)
        assert not audio[~mask].any()
        # One sample early or late would be off by 0.03.
        assert np.abs(audio - chirp(seconds) * inside).mean() < 0.012
        kinds |= set(zip(mask.ravel().tolist(), (np.abs(audio) < 1e-4).ravel().tolist(), strict=True))
    assert kinds == {(True, True), (True, False), (False, True)}  # silence, sound and padding


def test_evaluation_gets_every_caption(clips):
    (batch,) = prep.Loader(clips, 4, evaluate=True, all_captions=True)
    assert batch["all_captions"] == [["clip 0"], ["clip 1", "its second caption"], ["clip 2"], ["clip 3"]]
    for captions, ids in zip(batch["all_captions"], batch["all_input_ids"], strict=True):
        assert torch.equal(ids, prep.Processor(prep.Recipe(context_length=12))(captions)["input_ids"])


def test_a_rank_with_nothing_left_gets_every_name_with_no_rows(clips):
    options = {"audio": 8000, "columns": ["label", "code"], "all_captions": True, "frames": 2}
    (batch,) = prep.Loader(clips, 1, evaluate=True, rank=4, world_size=5, **options)
    assert {len(value) for value in batch.values()} == {0}
    assert (batch["audio"].shape, batch["label"].dtype) == ((0, 2, 8000), torch.int64)


def copies(clips, out, count, **changes):
    reader = Selection(clips)
    members = {name: bytes(data) for name, data in reader.sample(0).members.items()}
    members |= {name: change(members[name]) for name, change in changes.items()}
    write_dataset(out, [members] * count, reader.recipe.replace(shard_size=50))
    return out


def zeroed(data):
    start = data.index(b"mdat") + 4
    return data[:start] + bytes(6000) + data[start + 6000 :]


@pytest.mark.parametrize(
    "changes",
    [{"mp4": lambda data: data[: len(data) // 2]}, {"mp4": zeroed}, {"json": lambda data: data[:-9]}],
    ids=["cut", "zeroed", "description"],
)
@pytest.mark.parametrize("read", [lambda out: prep.Loader(out, 1, num_workers=1), prep.Dataset, prep.stream])
def test_a_damaged_clip_is_named(clips, tmp_path, changes, read):
    with pytest.raises(prep.DatasetError, match=r"000000\.tar is damaged: sample 000000000_0000 has a bad"):
        list(read(copies(clips, tmp_path, 1, **changes)))


def test_memory_stays_flat_over_an_epoch_without_the_garbage_collector(clips, tmp_path):
    batches = iter(
        prep.Loader(copies(clips, tmp_path, 80), 2, frames=2, scale=(0.5, 1), transform=v2.Identity())
    )
    next(batches)
    gc.disable()
    tracemalloc.start()
    try:
        held = [tracemalloc.get_traced_memory()[0] for _ in batches]
    finally:
        tracemalloc.stop()
        gc.enable()
    # A leak grows with every batch, whereas the median passes over what the process allocates only once.
    assert np.median(np.diff(held)) < len(Selection(clips).sample(0).packed) / 15


def test_a_worker_that_is_forked_after_sound_was_read_can_collect_the_garbage(clips):
    dataset = prep.Dataset(clips, audio=8000, frames=1, evaluate=True)
    gc.disable()
    try:
        wanted = dataset[0]["audio"]
        collecting = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: gc.collect(0)}
        item = next(iter(DataLoader(dataset, None, num_workers=1, timeout=60, **collecting)))
    finally:
        gc.enable()
    assert torch.equal(item["audio"], wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 0}, "fps is 0"),
        ({"frames": 1001}, "frames is 1001"),
        ({"crop": 65}, "crop is 65"),
        ({"scale": 0.5}, r"scale is 0.5; .* as \(0.5, 1.0\)"),
        ({"scale": (1, 0.5)}, r"scale is \(1, 0.5\)"),
        ({"audio": True}, "audio is True"),
        ({"audio_seconds": 1}, "needs a sample rate"),
        ({"audio": 8000, "audio_seconds": 61}, "at most 60"),
        ({"columns": [1]}, "list of names"),
        ({"columns": ["keys"]}, "something else of that name"),
        ({"columns": ["lable"]}, "no column 'lable' .* brightness, .*label, code"),
        ({"transform": "flip"}, "transform is 'flip'"),
        ({"decode_on_device": True}, "needs jpeg storage"),
    ],
)
def test_mistakes_are_named(clips, options, message):
    with pytest.raises(prep.UsageError, match=message):
        prep.Loader(clips, 1, **options)


def test_sound_that_was_not_stored_is_refused(images):
    with pytest.raises(prep.UsageError, match=r"no sound was stored in .*images: build with"):
        prep.Loader(images, 1, audio=16000)
