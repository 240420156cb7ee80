import os
import subprocess
import sys
from io import BytesIO

import av
import pytest
import torch

from prep import MediaError, UsageError, VideoReader
from prep.video.decode import DECODERS
from tests.media import read_number, write_video


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("reader") / "a.mp4", 48, fps=24)


def numbers(frames):
    return [read_number(frame) for frame in frames]


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("mode", ["auto", "seek", "stream"])
def test_unsorted_repeated_negative_and_empty_requests(video, mode, decoder):
    with VideoReader(video, mode=mode, decoder=decoder) as reader:
        frames = reader.read_frames([40, 3, 3, -1, 13])
        assert numbers(frames) == [40, 3, 3, 47, 13]
        assert frames.equal(VideoReader(video)[[40, 3, 3, 47, 13]])
        assert reader.read_frames([]).shape == (0, 96, 128, 3)


def test_indexing_and_facts(video):
    reader = VideoReader(video)
    assert (len(reader), reader.fps, reader.duration, reader.width, reader.height) == (48, 24, 2, 128, 96)
    assert read_number(reader[-2]) == 46
    assert numbers(reader[30:10:-7]) == [30, 23, 16]
    assert numbers(reader[torch.tensor([5, 1])]) == [5, 1]
    assert numbers(reader) == list(range(48))
    assert numbers(reader.read_frames_at([0, 0.5, 1 / 24 - 0.001, 1 / 24, 1.999])) == [0, 12, 0, 1, 47]
    for outside in (
        lambda: reader[48],
        lambda: reader.read_frames([0, -49]),
        lambda: reader.read_frames_at([2]),
    ):
        with pytest.raises(IndexError, match=r"a\.mp4"):
            outside()


@pytest.mark.parametrize("decoder", DECODERS)
def test_bytes_and_file_objects(video, decoder):
    file = BytesIO(video.read_bytes())
    for source in (video.read_bytes(), file):
        with VideoReader(source, decoder=decoder) as reader:
            assert numbers(reader[[30, 2]]) == [30, 2]
    assert not file.closed


def test_format_and_size(video):
    frames = VideoReader(video, output_format="TCHW", size=48)[[7]]
    assert (frames.shape, frames.dtype) == ((1, 3, 48, 48), torch.uint8)
    assert read_number(frames[0].permute(1, 2, 0)) == 7
    assert VideoReader(video, size=(30, 50))[0].shape == (30, 50, 3)


def test_mistakes_are_named(video, tmp_path):
    with pytest.raises(UsageError, match=r"'fast'.*auto, seek, stream"):
        VideoReader(video, mode="fast")
    with pytest.raises(MediaError, match=r"gone\.mp4.*does not exist"):
        VideoReader(tmp_path / "gone.mp4")
    with VideoReader(video) as reader:
        pass
    with pytest.raises(UsageError, match="released"):
        reader[0]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4"])
def test_damage_spoils_the_frames_that_depend_on_it_and_no_others(tmp_path, codec, threads):
    options = {"g": "12", "bf": "0", "sc_threshold": "1000000000" if codec == "mpeg4" else "0"}
    path = write_video(tmp_path / "a.mp4", 36, size=(320, 240), codec=codec, options=options)
    with av.open(path) as container:
        at, size = [(packet.pos, packet.size) for packet in container.demux()][12]
    data = bytearray(path.read_bytes())
    # HEVC's decoder notices little but a damaged slice header.
    first = data.rindex(b"\x2a\x01", at, at + 16) + 2 if codec == "libx265" else at + size // 2
    data[first : at + size] = b"\xff" * (at + size - first)
    reader = VideoReader(bytes(data), threads=threads)
    assert numbers(reader[[5, 30]]) == [5, 30]
    with pytest.raises(MediaError, match="frame 17") as caught:
        reader[17]
    assert caught.value.reason == "damaged"


# The resident size will not do: it jumps by megabytes whenever the kernel hands the heap a huge page.
OPENS = """
import ctypes, gc, os, sys, prep

class Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Heap
for opens in (200, 1500):
    for _ in range(opens):
        with prep.VideoReader(sys.argv[1]) as reader:
            reader[1]
    gc.collect()
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo().counts
    print(mapped + in_use, len(os.listdir("/proc/self/fd")))
"""


def test_memory_and_descriptors_stay_flat_over_1500_opens(tmp_path):
    """PyAV itself loses about 160 bytes for each decoder that it opens."""
    path = write_video(tmp_path / "a.mp4", 3, size=(64, 48))
    counting_objects = os.environ | {"PYTHONMALLOC": "malloc"}
    printed = subprocess.check_output([sys.executable, "-c", OPENS, path], env=counting_objects)
    memory, descriptors, later_memory, later_descriptors = map(int, printed.split())
    assert later_memory - memory < 1500 * 1000
    assert later_descriptors <= descriptors
