import pickle

import av
import pytest
import torch
from torchvision.datasets import samplers, video_utils

from prep import MediaError, VideoClips
from tests.media import psnr, read_number, write_video
from tests.references import ffmpeg

pytestmark = pytest.mark.filterwarnings("ignore:There aren't enough frames")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    shapes = [(30, 30), (3, 25), (50, 24)]
    return [str(write_video(folder / f"{n}.mp4", frames, fps=fps)) for n, (frames, fps) in enumerate(shapes)]


def numbers(clips, index):
    return [read_number(frame) for frame in clips.get_clip(index)[0]]


@pytest.mark.parametrize("arguments", [(5, 5), (4, 1), (4, 3, 6), (3, 2, 20), (6, 4, 60)])
def test_agrees_with_torchvision(paths, arguments):
    ours, theirs = VideoClips(paths, *arguments), video_utils.VideoClips(paths, *arguments)
    assert (ours.num_videos(), ours.num_clips(), len(ours)) == (3, theirs.num_clips(), len(theirs))
    assert [row.tolist() for row in ours.clips] == [row.tolist() for row in theirs.clips]
    assert ours.metadata["video_fps"] == theirs.metadata["video_fps"]
    for index in range(0, len(ours), 3):
        assert ours.get_clip_location(index) == theirs.get_clip_location(index)
        (video, audio, *rest), (expected, silence, *expected_rest) = (
            ours.get_clip(index),
            theirs.get_clip(index),
        )
        assert psnr(video, expected) > 40
        assert (audio.shape, rest) == (silence.shape, expected_rest)


def test_resampling_is_exact(tmp_path):
    clips = VideoClips([write_video(tmp_path / "a.mp4", 150, fps=25)], 1, 1, 6)
    assert numbers(clips, 30) == [125]


def test_resampling_follows_real_timestamps(tmp_path):
    uneven = write_video(tmp_path / "a.mp4", fps=10, ticks=[0, 1, 2, 3, 4, 5, 15, 16, 17, 18, 19])
    rounded = write_video(tmp_path / "a.mkv", 12, fps=30)
    assert numbers(VideoClips([uneven], 4, 4, 2), 0) == [0, 5, 5, 6]
    assert numbers(VideoClips([rounded], 6, 6, 15), 0) == [0, 2, 4, 6, 8, 10]


def test_clips_late_in_a_long_video(tmp_path):
    clips = VideoClips([write_video(tmp_path / "a.mp4", 600, fps=10)], 3, 1, 5)
    assert numbers(clips, 200) == [400, 402, 404]
    assert numbers(clips, -1) == [594, 596, 598]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unreadable_video_is_reported_and_has_no_clips(paths, tmp_path, workers):
    (broken := tmp_path / "broken.mp4").write_text("no video")
    with pytest.warns(UserWarning, match=r"1 of 4 videos.*broken\.mp4"):
        clips = VideoClips([*paths, broken], 5, 5, num_workers=workers)
    assert list(clips.unreadable) == [str(broken)]
    assert (clips.num_videos(), clips.num_clips(), clips.get_clip_location(-1)) == (4, 16, (2, 9))
    assert numbers(clips, -1) == [45, 46, 47, 48, 49]
    with pytest.raises(IndexError):
        clips.get_clip(16)


def test_metadata_subset_recomputing_and_pickling(paths, tmp_path):
    clips = VideoClips(paths, 4, 4, 12)
    torch.save(clips.metadata, tmp_path / "metadata.pt")
    theirs = video_utils.VideoClips(paths, 4, 4, 12)
    copies = [
        VideoClips([], 4, 4, 12, saved) for saved in (torch.load(tmp_path / "metadata.pt"), theirs.metadata)
    ]
    for copy in (*copies, pickle.loads(pickle.dumps(clips)), clips.subset([2])):
        assert numbers(copy, -1) == [40, 42, 44, 46]
    assert len(pickle.dumps(clips)) < len(pickle.dumps(theirs))
    clips.compute_clips(10, 20)
    assert (len(clips), numbers(clips, 1)) == (5, list(range(20, 30)))
    assert VideoClips(paths, 2, output_format="TCHW").get_clip(0)[0].shape == (2, 3, 96, 128)


def test_torchvisions_samplers_take_it(paths):
    clips = VideoClips(paths, 5, 5)
    assert list(samplers.UniformClipSampler(clips, 2)) == [0, 5, 6, 15]
    drawn = samplers.RandomClipSampler(clips, 3)
    assert sorted(clips.get_clip_location(index)[0] for index in drawn) == [0, 0, 0, 2, 2, 2]


def with_sound(tmp_path, name, codec):
    sound = "aevalsrc=sin(600*t*t)/2|sin(900*t)/2:d=3"
    ffmpeg("-i", write_video(tmp_path / "mute.mp4", 72), "-f", "lavfi", "-i", sound, "-c:v", "copy",
           "-c:a", codec, tmp_path / name)  # fmt: skip
    return str(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "aac"), ("a.mov", "pcm_s16le"), ("a.mp4", "libmp3lame")]
)
def test_audio_is_torchvisions(tmp_path, name, codec):
    path = with_sound(tmp_path, name, codec)
    for index in (0, 3, 5):
        _, audio, info, _ = VideoClips([path], 12, 12).get_clip(index)
        expected = video_utils.VideoClips([path], 12, 12).get_clip(index)[1]
        assert (audio.shape, info["audio_fps"]) == ((2, 22050), 44100)
        torch.testing.assert_close(audio, expected, atol=0.01, rtol=0)


def test_broken_audio_is_an_error(tmp_path):
    path = with_sound(tmp_path, "a.mp4", "aac")
    with av.open(path) as container, open(path, "r+b") as file:
        for packet in list(container.demux(audio=0))[50:55]:
            file.seek(packet.pos)
            file.write(b"\x55" * packet.size)
    clips = VideoClips([path], 12, 12)
    assert clips.get_clip(0)[1].shape == (2, 22050)
    with pytest.raises(MediaError, match=r"a\.mp4: the audio from 1\.000 s"):
        clips.get_clip(2)
