import shutil
from functools import cache
from io import BytesIO

import av
import numpy as np
import pytest

from prep import build_dataset
from tests.built import samples, write_manifest
from tests.media import write_video

# The seventh clip is a copy of the first, two clips share a caption, and one has no label.
ROWS = [
    (0, "the red dog runs", "dog"),
    (0, "a dog", "dog"),
    (1, "the green cat sleeps", "cat"),
    (2, "a blue boat sinks", "boat"),
    (2, "boat", "boat"),
    (2, "the boat runs", "boat"),
    (3, "a dog", "dog"),
    (4, "the cat runs", "cat"),
    (5, "red", ""),
    (6, "the dog sleeps", "dog"),
]


@pytest.fixture(scope="session")
def seven_clips(tmp_path_factory):
    """Seven samples of four frames, in three shards. Tests that write use `out`, which is a copy."""
    folder = tmp_path_factory.mktemp("seven")
    videos = [write_video(folder / f"{n}.mp4", 24, fps=6, first=n % 6 * 9973) for n in range(7)]
    rows = [(videos[n], caption, label) for n, caption, label in ROWS]
    source = write_manifest(folder / "m.csv", rows, ("video", "caption", "label"))
    build_dataset(source, folder / "out", frames=4, size=48, storage="uint8", shard_size=3)
    return folder / "out"


@pytest.fixture(scope="session")
def stored_clips(seven_clips):
    """Six samples of 1 to 20 frames, in `mp4` storage and not square, with the frames that FFmpeg decodes."""
    folder = seven_clips.parent
    rows = [(folder / f"{n}.mp4", "a", 0.5, 0.5 + count / 6) for n, count in enumerate([1, 3, 4, 8, 12, 20])]
    source = write_manifest(folder / "spans.csv", rows)
    build_dataset(source, out := folder / "mp4", frames=4, size=48, storage="mp4", resize="keep")
    clips = []
    for sample in samples(out):
        with av.open(BytesIO(sample["members"]["mp4"])) as file:
            clips.append(np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]))
    assert [clip.shape[:3] for clip in clips] == [(count, 48, 64) for count in (1, 3, 4, 8, 12, 20)]
    return out, clips


@pytest.fixture
def out(seven_clips, tmp_path):
    return shutil.copytree(seven_clips, tmp_path / "out")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of a kind."""
    from tests.annotate.tiny import save_model

    folder = tmp_path_factory.mktemp("models")
    return cache(lambda kind: save_model(kind, folder / kind))


@pytest.fixture
def no_decoding(monkeypatch):
    """Call it to fail the test when frames are read from then on."""
    pictures = "prep.dataset.payloads.uint8.ArrayPayload.pictures"
    return lambda: monkeypatch.setattr(pictures, lambda *_: pytest.fail("frames were decoded"))
