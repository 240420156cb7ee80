import pytest

from prep import build_dataset
from tests.built import SMALL, write_manifest
from tests.media import write_video


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Twelve videos of two seconds. The frames of N.mp4 show 100 * N and up."""
    folder = tmp_path_factory.mktemp("videos")
    for number in range(12):
        write_video(folder / f"{number}.mp4", first=100 * number)
    return folder


@pytest.fixture(scope="session")
def manifest(videos):
    """Three spans of each video, far apart in the file, a second caption, and two bad rows."""
    spans = [(0, 1), (1, 2), (0.5, 1.5)]
    rows = [(f"{n}.mp4", f"video {n} from {span[0]}", *span) for span in spans for n in range(12)]
    rows += [("absent.mp4", "not there"), ("3.mp4", "another caption", 0, 1), ("4.mp4", "")]
    return write_manifest(videos / "spans.csv", rows)


@pytest.fixture(scope="session")
def unbroken(manifest, tmp_path_factory):
    """`manifest`, built by one worker in one go."""
    out = tmp_path_factory.mktemp("unbroken")
    build_dataset(manifest, out, shard_size=4, workers=1, **SMALL)
    return out
