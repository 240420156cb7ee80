"""Real builds of numbered videos and images, with what the FFmpeg command decodes from them."""

import functools

import av
import numpy as np
import torch
from PIL import Image

import prep
from tests.built import samples, write_manifest
from tests.media import paint, read_number, write_video
from tests.references import ffmpeg_frames

SIZE, FPS = 64, 24
# In stored order: a span of a video with sound, an upright video, one of three stored frames, and a still.
SOURCES = [("sound.mkv", 1, 5), ("upright.mp4", "", ""), ("short.mp4", "", ""), ("0.png", "", "")]
EVERYTHING = {"frames": 4, "crop": 48, "scale": (0.4, 1.0), "flip": True, "seed": 2}


def chirp(seconds):
    """The sound of sound.mkv. It is silent in its third second, and elsewhere no part is like another."""
    return 0.5 * np.sin(400 * seconds + 90 * seconds**2) * ((seconds < 2) | (seconds >= 3))


def add_chirp(silent, path):
    with av.open(silent) as source, av.open(path, "w") as file:
        video = file.add_stream_from_template(source.streams.video[0])
        audio = file.add_stream("flac", 16000, layout="mono")
        samples = chirp(np.arange(6 * 16000) / 16000).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        for packet in source.demux():
            if packet.size:
                packet.stream = video
                file.mux(packet)
        file.mux([*audio.encode(frame), *audio.encode()])


def build_all(folder):
    silent = write_video(folder / "silent.mp4", 6 * FPS)
    add_chirp(silent, folder / "sound.mkv")
    write_video(folder / "upright.mp4", 2 * FPS, size=(96, 144))
    write_video(folder / "short.mp4", 9)
    for number in range(3):
        Image.fromarray(paint(1000 + number, 100, 80)).save(folder / f"{number}.png")

    rows = [(name, f"clip {n}", *span, n, f"00{n}", n / 2 or "") for n, (name, *span) in enumerate(SOURCES)]
    rows.append((SOURCES[1][0], "its second caption", "", "", 9, "009", ""))
    header = ("video", "caption", "start", "end", "label", "code", "aesthetic score")
    videos = write_manifest(folder / "videos.csv", rows, header)
    rows = [(f"{n}.png", f"image {n}", 10 + n, n) for n in range(3)]
    images = write_manifest(folder / "images.csv", rows, ("image", "caption", "label", "code"))
    small = {"context_length": 12, "shard_size": 2, "workers": 1}
    kept = small | {"resize": "keep", "size": SIZE}
    prep.build_dataset(videos, folder / "clips", storage="mp4", audio=True, **kept)
    prep.build_dataset(videos, folder / "jpegs", frames=6, **kept)
    prep.build_dataset(images, folder / "images", size=56, storage="uint8", **small)
    return folder


@functools.cache
def stored_clips(out):
    """By key: each sample's description, with `frames` as uint8 `[N, 3, H, W]`."""
    found = {}
    for sample in samples(out):
        (file := out.with_name(f"{sample['key']}.mp4")).write_bytes(sample["members"]["mp4"])
        frames = np.stack(ffmpeg_frames(file, range(len(sample["timestamps"]))))
        found[sample["key"]] = sample | {"frames": torch.from_numpy(frames).permute(0, 3, 1, 2)}
    return found


def pictures(pixel_values):
    """Channels first, and uint8 again."""
    return torch.as_tensor(prep.Normalize().inverse(pixel_values)).movedim(-1, -3)


def shown(pixel_values):
    """The number that each of a clip's whole, central frames shows."""
    return [read_number(frame) for frame in prep.Normalize().inverse(pixel_values)]


def epochs(loader, count):
    """Every sample of the first epochs, as an item."""
    for epoch in range(count):
        loader.set_epoch(epoch)
        for batch in loader:
            yield from ({name: batch[name][n] for name in batch} for n in range(len(batch["keys"])))


def assert_same(one, other):
    assert one.keys() == other.keys()
    for name, value in one.items():
        if torch.is_tensor(value) or name == "all_input_ids":
            torch.testing.assert_close(value, other[name], rtol=0, atol=0, equal_nan=True, check_device=False)
        else:
            assert value == other[name]
