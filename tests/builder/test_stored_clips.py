"""Whole spans as H.264, and frames that keep their aspect."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import webdataset
from PIL import Image
from torchvision.transforms import InterpolationMode, Resize

from prep import DatasetError, Recipe, UsageError, build_dataset
from prep.dataset.payloads import payload_for
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.text.pretrained import load_pretrained
from prep.values import Span, Yuv
from prep.video.extract import extract_clips
from tests.built import frames, reasons, rejected, samples, snapshot, write_manifest
from tests.commands import prep_here
from tests.media import paint, psnr, read_number, write_video
from tests.references import ffmpeg, ffmpeg_frames

SETTINGS = {"storage": "mp4", "resize": "keep", "size": 64, "audio": True, "shard_size": 4}
# By caption: the row, and the source's frames that the clip must hold.
ROWS = {
    "whole": (("a.mp4",), range(0, 120, 3)),
    "span": (("a.mp4", 1.02, 2.02), range(24, 48, 3)),
    "ntsc": (("ntsc.mkv",), [n * 30000 // 8008 for n in range(17)]),
    "slow": (("slow.mp4", 0.3, 1.5), range(1, 8)),
    "pause": (("pause.mp4",), [0, 3, 6, 9, 11, 11, 11, 11, 12, 15, 18, 21]),
    "still": (("still.png",), [0]),
    "late sound": (("late.mkv", 0.5, 3), range(12, 72, 3)),
    "surround": (("surround.ts", 1.5, 3), range(35, 71, 3)),  # AAC's first block comes before the picture
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    video = write_video(folder / "a.mp4", 120)
    write_video(folder / "ntsc.mkv", 62, fps="30000/1001", size=(96, 160))
    write_video(folder / "slow.mp4", 10, fps=5)
    write_video(folder / "pause.mp4", ticks=[*range(12), *range(24, 36)])
    Image.fromarray(paint(0)).save(folder / "still.png")
    # In both, a beep starts at second 2 of the video.
    beep = "aevalsrc='sin(2000*t)*gte(t,{})/2':d=4:c={}"
    inputs = "-i", video, "-f", "lavfi"
    ffmpeg(
        *inputs,
        "-itsoffset",
        1,
        "-i",
        beep.format(1, "mono"),
        "-c:v",
        "copy",
        "-c:a",
        "flac",
        folder / "late.mkv",
    )
    ffmpeg(*inputs, "-i", beep.format(2, "5.1"), "-c:v", "copy", "-c:a", "aac", folder / "surround.ts")
    return write_manifest(folder / "m.csv", [(row[0], name, *row[1:]) for name, (row, _) in ROWS.items()])


@pytest.fixture(scope="module")
def out(source):
    build_dataset(source, source.with_name("out"), workers=1, **SETTINGS)
    return source.with_name("out")


def clip_file(sample, folder):
    (file := folder / f"{sample['key']}.mp4").write_bytes(sample["members"]["mp4"])
    return file


def probe(file):
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_entries", "frame=pts_time"]
    return json.loads(subprocess.check_output([*command, "-select_streams", "v", file]))


def test_each_stored_frame_is_the_sources_at_its_stated_time(source, out, tmp_path):
    built = {sample["captions"][0]: sample for sample in samples(out)}
    assert {name: one["frame_indices"] for name, one in built.items()} == {
        name: list(indices) for name, (_, indices) in ROWS.items()
    }
    for name, sample in built.items():
        file, indices = clip_file(sample, tmp_path), sample["frame_indices"]
        found, stored = probe(file), ffmpeg_frames(file, range(len(indices)))
        assert [read_number(frame) for frame in stored] == indices, name
        shown = ffmpeg_frames(source.with_name(sample["source"]), indices)
        assert psnr(stored, [frame.resize(stored[0].size, Image.BICUBIC) for frame in shown]) > 25, name
        [stream], times = found["streams"], [float(frame["pts_time"]) for frame in found["frames"]]
        assert (stream["codec_name"], stream["pix_fmt"]) == ("h264", "yuv420p")
        assert (stream["width"], stream["height"]) == ((64, 106) if name == "ntsc" else (86, 64))
        expected = [0, *np.arange(6) / 5 + 0.1] if name == "slow" else np.arange(len(indices)) / 8
        assert times == pytest.approx(expected, abs=1e-4), name
    assert built["span"]["timestamps"] == pytest.approx(np.arange(24, 48, 3) / 24)


def test_any_frames_decode_as_in_torchcodec_from_few_packets(out, monkeypatch):
    from torchcodec.decoders import VideoDecoder

    from prep.dataset.payloads import mp4

    fed, needed = [], mp4._needed
    monkeypatch.setattr(mp4, "_needed", lambda *given: fed.append(needed(*given)) or fed[-1])
    reader = Selection(out)
    sample = reader.sample(0)
    whole = reader.payload.decode(sample)
    assert psnr(whole, VideoDecoder(bytes(sample.member("mp4")), dimension_order="NHWC")[:]) > 40
    for frame in range(40):
        assert np.array_equal(reader.payload.decode(sample, [frame])[0], whole[frame])
        assert len(fed[-1]) <= 6
    assert np.array_equal(reader.payload.decode(sample, [2, 2, 18, 39]), whole[[2, 2, 18, 39]])


@pytest.mark.parametrize(
    "change", [lambda data: data[:-300], lambda data: b"", lambda data: data[:900] + bytes(900) + data[1800:]]
)
def test_a_bad_clip_is_named(out, change):
    reader = Selection(out)
    sample = reader.sample(0)
    with pytest.raises(DatasetError, match=r"000000\.tar is damaged: sample 000000000_0000 has a bad clip"):
        reader.payload.decode(sample._replace(members={"mp4": change(bytes(sample.member("mp4")))}), [1, 39])


def test_sound_stays_with_its_frames(out, tmp_path):
    reader = Selection(out)
    assert reader.payload.sound(reader.sample(0), 16000) is None
    for (number, sample), beep in zip(list(enumerate(samples(out)))[-2:], (2, 2 + 1024 / 44100), strict=True):
        decoded = ffmpeg("-i", clip_file(sample, tmp_path), "-ac", 1, "-ar", 16000, "-f", "f32le", "-")
        for sound in (np.frombuffer(decoded, np.float32), reader.payload.sound(reader.sample(number), 16000)):
            assert sample["start"] + np.argmax(np.abs(sound) > 0.1) / 16000 == pytest.approx(beep, abs=0.005)
            assert len(sound) / 16000 == pytest.approx(3 - sample["start"], abs=0.03)


def test_workers_and_a_resume_change_no_byte(source, out, tmp_path):
    build_dataset(source, tmp_path, workers=3, part="1/2", **SETTINGS)
    build_dataset(source, tmp_path, workers=2, **SETTINGS)
    assert snapshot(tmp_path) == snapshot(out)


def test_the_commands_and_other_readers_take_it(out, tmp_path, monkeypatch):
    import datasets

    assert json.loads(prep_here("inspect", out, "--json"))["format_version"] == 3
    assert "8 a second" in prep_here("inspect", out)
    prep_here("select", out, tmp_path / "new", "--where", "duration > 0", "--dedup")
    assert "intact" in prep_here("verify", tmp_path / "new")
    assert Selection(tmp_path / "new").info.format_version == 3
    prep_here("report", tmp_path / "new")

    tars, expected = (
        sorted(map(str, out.glob("shards/*.tar"))),
        [one["members"]["mp4"] for one in samples(out)],
    )
    assert [item["mp4"] for item in webdataset.WebDataset(tars, shardshuffle=False)] == expected
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    items = datasets.load_dataset("webdataset", data_files=tars, split="train", cache_dir=tmp_path / "cache")
    assert (len(items), read_number(items[1]["mp4"][2].permute(1, 2, 0))) == (len(ROWS), 30)


def test_a_span_past_the_limit_is_rejected_with_the_remedy(tmp_path):
    write_video(
        tmp_path / "long.mp4",
        size=(48, 48),
        fps=25,
        ticks=range(0, 2402 * 2, 2),
        options={"preset": "ultrafast"},
    )
    source = write_manifest(tmp_path / "m.csv", [("long.mp4", "all"), ("long.mp4", "a part", 0, 1)])
    build_dataset(source, tmp_path / "out", storage="mp4", store_fps=30, size=32)
    assert reasons(tmp_path / "out") == {0: "too_large"}
    assert (
        "2,402 frames, and the limit is 2,400: cut it with --cut" in rejected(tmp_path / "out")[0]["message"]
    )


def test_jpeg_frames_keep_their_aspect(source, tmp_path):
    shutil.copy(source.with_name("ntsc.mkv"), tmp_path)
    Image.fromarray(paint(7, 2000, 100)).save(tmp_path / "wide.png")
    parts = [
        write_video(tmp_path / "a.ts", ticks=range(10, 22)),
        write_video(tmp_path / "b.ts", size=(96, 96), ticks=range(22, 34)),
    ]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    rows = [(name, "a") for name in ("ntsc.mkv", "wide.png", "both.ts")]
    build_dataset(
        write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", resize="keep", size=64, frames=2
    )
    reader, built = Selection(out), samples(out)
    assert [frames(sample).shape[1:3] for sample in built] == [(106, 64), (64, 512), (64, 85)]
    shown = ffmpeg_frames(tmp_path / "ntsc.mkv", built[0]["frame_indices"])
    assert psnr(frames(built[0]), list(map(Resize(64, InterpolationMode.BICUBIC), shown))) > 28
    assert psnr(reader.payload.decode(reader.sample(0)), frames(built[0])) > 45
    assert reader.info.format_version == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"audio": True}, "audio has no effect"),
        ({"store_fps": 4}, "set storage to 'mp4'"),
        ({"resize": "keep", "storage": "uint8"}, "'jpeg' or 'mp4'"),
        ({"storage": "mp4", "size": 65}, "even"),
        ({"storage": "mp4", "sampling": "random"}, "the loader chooses"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Recipe(**settings)


def test_the_shipped_recipes():
    clips, siglip = (load_pretrained(Recipe.load(name))[0] for name in ("clips", "siglip"))
    assert (clips.storage, clips.resize, clips.size) == ("mp4", "keep", 256)
    assert (siglip.resize, siglip.mean, siglip.context_length) == ("stretch", (0.5,) * 3, 64)


def test_every_real_format_is_stored(corpus, tmp_path):
    late = {"mpeg2_ts.ts": 1.2, "no_initial_keyframe.ts": 2.6}  # their pictures start after their sound
    rows = [(file, "a", 0, late.get(file.name, 0.5)) for file in sorted(corpus.glob("formats/*"))]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "out", **SETTINGS | {"shard_size": 99})
    reader = Selection(tmp_path / "out")
    assert (rejected(tmp_path / "out"), len(reader)) == ([], len(rows))
    for sample in reader.samples(reader.shards[0], range(len(rows))):
        about, (count, height, width, _) = sample.description(), reader.payload.decode(sample).shape
        assert count == len(about["timestamps"])
        assert width / height == pytest.approx(about["width"] / about["height"], rel=0.02)


@pytest.mark.parametrize("decoder", ["pyav", "torchcodec"])
@pytest.mark.parametrize(
    ("matrix", "levels", "direct"),
    [("bt709", "tv", True), ("smpte170m", "tv", True), ("bt709", "pc", False), ("bt2020nc", "tv", False)],
)
def test_colours_survive_with_and_without_the_way_through_rgb(tmp_path, matrix, levels, direct, decoder):
    colours = [(200, 40, 90), (20, 180, 60)]
    for number, colour in enumerate(colours):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{number}.png")
    graph = f"scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={levels},format=yuv420p"
    tags = "-colorspace", matrix, "-color_range", levels
    ffmpeg("-r", 4, "-i", tmp_path / "%d.png", "-vf", graph, *tags, "-crf", 1, tmp_path / "a.mkv")
    recipe = Recipe(storage="mp4", size=64)
    [(_, clip)] = extract_clips(tmp_path / "a.mkv", [Span()], recipe, decoder=decoder)
    assert isinstance(clip.footage[0], Yuv) == direct
    payload = payload_for(recipe)
    (tmp_path / "b.mp4").write_bytes((members := payload.encode(clip))["mp4"])
    for pixels in (
        ffmpeg_frames(tmp_path / "b.mp4", [0, 1]),
        payload.decode(Sample("", "", b"", members)),
        clip.pixels[::4],
    ):
        assert np.abs(np.array(pixels).mean(axis=(1, 2)) - colours).max() <= 4


def encoded(file, span, **settings):
    recipe = Recipe(storage="mp4", size=64, **settings)
    [(_, clip)] = extract_clips(file, [span], recipe)
    return payload_for(recipe).encode(clip)["mp4"]


def test_torchcodec_finds_a_stored_frame_by_its_time(source):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(encoded(source.with_name("a.mp4"), Span(0, 1)), dimension_order="NHWC")
    assert (decoder.metadata.end_stream_seconds, decoder.metadata.average_fps) == (1, 8)
    assert [decoder.get_frame_played_at(time).pts_seconds for time in (0, 0.3, 0.95)] == [0, 0.25, 0.875]


@pytest.mark.parametrize(("span", "seconds"), [(Span(), 3.1), (Span(0.05, 1), 0.95)])
def test_the_last_frame_of_a_slow_source_stays_until_the_span_ends(tmp_path, span, seconds):
    first, second = (Image.fromarray(paint(number)) for number in range(2))
    first.save(tmp_path / "a.webp", save_all=True, append_images=[second], duration=[100, 3000])
    (tmp_path / "b.mp4").write_bytes(encoded(tmp_path / "a.webp", span))
    assert float(probe(tmp_path / "b.mp4")["streams"][0]["duration"]) == pytest.approx(seconds, abs=0.002)


def beep_starts(clip, folder):
    (folder / "clip.mp4").write_bytes(clip)
    sound = np.frombuffer(ffmpeg("-i", folder / "clip.mp4", "-ar", 8000, "-f", "f32le", "-"), np.float32)
    loud = np.flatnonzero(np.abs(sound) > 0.1) / 8000
    return loud[np.diff(loud, prepend=-1) > 0.3].tolist()


def test_sound_that_was_recorded_on_a_faster_clock_does_not_drift(source, tmp_path):
    beep = "aevalsrc='sin(2000*t)*gte(t,4)/2':d=5,asetpts=PTS*0.95"
    inputs = "-i", source.with_name("a.mp4"), "-f", "lavfi", "-i", beep
    ffmpeg(*inputs, "-c:v", "copy", "-c:a", "pcm_s16le", tmp_path / "a.mkv")
    clip = encoded(tmp_path / "a.mkv", Span(), audio=True)
    assert beep_starts(clip, tmp_path) == pytest.approx([3.8], abs=0.05)


@pytest.mark.parametrize(("span", "beeps"), [(Span(), [2, 7]), (Span(4, 8), [3]), (Span(6.5, 9), [0.5])])
def test_sound_goes_on_where_the_clock_of_joined_recordings_restarts(source, tmp_path, span, beeps):
    beep = "aevalsrc='sin(2000*t)*between(t,2,2.2)/2':d=5"
    inputs = "-i", source.with_name("a.mp4"), "-f", "lavfi", "-i", beep
    part = ffmpeg(*inputs, "-f", "mpegts", "-mpegts_flags", "initial_discontinuity", "-")
    (tmp_path / "a.ts").write_bytes(2 * part)
    clip = encoded(tmp_path / "a.ts", span, audio=True)
    assert beep_starts(clip, tmp_path) == pytest.approx(beeps, abs=0.03)


def test_torchcodec_finds_the_frames_of_an_uneven_slow_source_by_their_time(tmp_path):
    from torchcodec.decoders import VideoDecoder

    first, *rest = (Image.fromarray(paint(number)) for number in range(5))
    first.save(tmp_path / "a.webp", save_all=True, append_images=rest, duration=[100, 2000, 100, 100, 700])
    decoder = VideoDecoder(encoded(tmp_path / "a.webp", Span()), dimension_order="NHWC")
    found = [decoder.get_frame_played_at(time).pts_seconds for time in (0.05, 2, 2.15, 2.25, 2.95)]
    assert found == pytest.approx([0, 0.1, 2.1, 2.2, 2.3])


def test_sound_starts_with_the_first_frame_that_decodes(source, tmp_path):
    inputs = "-i", source.with_name("a.mp4"), "-f", "lavfi", "-i", "aevalsrc='sin(2000*t)*gte(t,2)/2':d=5"
    ffmpeg(*inputs, "-c:v", "libx264", "-g", 24, "-sc_threshold", 0, "-c:a", "pcm_s16le", tmp_path / "a.avi")
    # The copy begins half a second before its first keyframe, which is at second 1.
    ffmpeg("-i", tmp_path / "a.avi", "-ss", 0.5, "-c", "copy", "-copyinkf", tmp_path / "cut.avi")
    clip = encoded(tmp_path / "cut.avi", Span(), audio=True)
    assert beep_starts(clip, tmp_path) == pytest.approx([1], abs=0.05)
    assert read_number(ffmpeg_frames(tmp_path / "clip.mp4", [0])[0]) == 24
