"""The index that a scan makes of packets, and the packets that it must not trust."""

import av
import numpy as np
import pytest

from prep import VideoReader
from prep.video.index.frame_index import UntrustedIndex
from prep.video.index.scan import build_index, demux, scan_packets
from tests.media import read_number, write_video
from tests.references import ffmpeg


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    options = {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}
    return write_video(tmp_path_factory.mktemp("scan") / "a.mkv", 160, fps=10, size=(48, 48), options=options)


def index_of(path, change=lambda packets: None, until=None):
    with av.open(path) as container:
        stream = container.streams.video[0]
        change(packets := list(demux(stream)))
        return build_index(stream, scan_packets(stream, iter(packets), None, until))


def test_a_scan_that_stops_early_leaves_out_no_frame_before_its_end(video):
    for until in (1, 1.1, 1.2, 1.3):  # one for each place in a group of B-frames
        index = index_of(video, until=until)
        assert until * 10 < len(index) < 160
        assert [*index.ticks, index.end] == list(range(0, 100 * len(index) + 1, 100))


def test_two_packets_with_one_time_are_not_trusted(video):
    with pytest.raises(UntrustedIndex):
        index_of(video, lambda packets: setattr(packets[50], "pts", packets[49].pts))


def test_a_clock_that_restarts_is_not_trusted(video):
    def restart(packets):
        for packet in packets[80:]:
            packet.pts -= 8050

    with pytest.raises(UntrustedIndex):
        index_of(video, restart)


def test_damage_that_the_demuxer_reports_is_kept(video):
    index = index_of(video, lambda packets: setattr(packets[7], "is_corrupt", True))
    assert np.flatnonzero(index.damaged).tolist() == [7]


def test_frames_that_an_edit_list_hides_are_decoded_but_not_counted(video, tmp_path, fallbacks):
    ffmpeg("-i", video, "-c", "copy", whole := tmp_path / "whole.mp4")
    ffmpeg("-ss", 4.5, "-i", whole, "-c", "copy", path := tmp_path / "a.mp4")
    with VideoReader(path) as reader:
        assert (len(reader), read_number(reader[0]), read_number(reader[-1])) == (115, 45, 159)
    assert not fallbacks
