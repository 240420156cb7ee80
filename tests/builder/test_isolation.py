import os
import random
import shutil
import sys
from pathlib import Path

from PIL import Image

from prep import build_dataset
from tests.built import (
    SMALL,
    SMALL_FLAGS,
    accounted_rows,
    frames,
    numbers,
    reasons,
    rejected,
    samples,
    write_manifest,
)
from tests.commands import prep
from tests.media import paint, psnr, write_video
from tests.mutation import mangled
from tests.references import clip_crop, ffmpeg, pictures_in_order
from tests.servers import http_server

# Python imports this in each new process. It gives the workers a decoder that fails on files of some names.
FAULTY_DECODER = """
import ctypes, os, signal, sys, time
if "prep.engines.server" in sys.orig_argv:
    from prep.builder import task
    faults = {
        "hang": lambda: time.sleep(1000),
        "crash": lambda: ctypes.string_at(0),
        "greed": lambda: bytearray(3 << 30),
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    def extract(media, *arguments, real=task.extract_clips, **options):
        faults.get(os.path.basename(media.media)[:-4], int)()
        return real(media, *arguments, **options)
    task.extract_clips = extract
"""
# What Windows lacks.
WITHOUT_POSIX = """
import os, socket, sys
sys.modules["fcntl"] = sys.modules["resource"] = None
del os.fork, os.pread, os.pwrite, os.killpg, os.getuid, os.sched_getaffinity, socket.send_fds, socket.recv_fds
"""


def build_with_faults(videos, folder, names, customize, *flags):
    """The file that hangs comes in an append of its own, so that no sound file meets a short limit."""
    (folder / "sitecustomize.py").write_text(customize)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    for number, name in enumerate([*names, "hang"]):
        shutil.copy(videos / f"{number}.mp4", folder / f"{name}.mp4")
    for some, more in ((names, ()), ([*names, "hang"], ("--append", "--timeout", 0.5))):
        source = write_manifest(folder / "m.csv", [(f"{name}.mp4", name) for name in some])
        prep("build", source, folder / "out", *SMALL_FLAGS, *flags, *more, env=environment)
    return source, folder / "out"


def test_without_posix_workers_are_spawned_and_a_failing_one_costs_one_file(videos, tmp_path):
    names = ["a", "crash", "b"]
    source, out = build_with_faults(videos, tmp_path, names, WITHOUT_POSIX + FAULTY_DECODER, "--workers", 2)
    assert reasons(out) == {1: "crashed", 3: "timeout"}
    assert "Segmentation fault" in rejected(out)[0]["message"]
    build_dataset(source, tmp_path / "forked", **SMALL)
    assert samples(out) == samples(tmp_path / "forked")[::2]


def test_a_failing_decoder_costs_one_file_until_a_retry(videos, tmp_path):
    names = ["a", "crash", "b", "greed", "c", "killed", "d"]
    source, out = build_with_faults(videos, tmp_path, names, FAULTY_DECODER, "--max-memory", 2)
    assert reasons(out) == {1: "crashed", 3: "out_of_memory", 5: "out_of_memory", 7: "timeout"}
    assert [numbers(sample)[0] for sample in samples(out)] == [6, 206, 406, 606]
    assert build_dataset(source, out, retry_rejected=True, **SMALL).built == 4
    assert reasons(out) == {}


def test_media_cannot_name_other_files_or_urls(videos, tmp_path):
    requests = []
    ffmpeg("-i", shutil.copy(videos / "1.mp4", tmp_path / "real.mp4"), "-c", "copy", tmp_path / "real.ts")
    with http_server(lambda handler: (requests.append(handler.path), handler.answer(404))) as url:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        lists = {
            "concat.mp4": "ffconcat version 1.0\nfile real.mp4\n",
            "local.m3u8": playlist.format("real.ts"),
            "remote.m3u8": playlist.format(f"{url}/a.ts"),
        }
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
        rows = [(name, "a") for name in [*lists, "concat:real.ts|real.ts", "real.mp4"]]
        build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "out", **SMALL)
    assert [sample["source"] for sample in samples(tmp_path / "out")] == ["real.mp4"]
    assert requests == []


def test_a_huge_picture_is_refused_within_little_memory(videos, tmp_path):
    Image.new("1", (16000, 16000)).save(tmp_path / "huge.png")
    ffmpeg("-f", "lavfi", "-i", "color=s=9000x9000:d=0.04", "-c:v", "mjpeg", tmp_path / "huge.avi")
    rows = [("huge.png", "a"), ("huge.avi", "a"), (videos / "1.mp4", "a")]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "out", max_memory=0.5, **SMALL)
    assert reasons(tmp_path / "out") == {0: "too_large", 1: "too_large"}


ABOUT_CONTENT = ("damaged", "truncated", "not_media", "no_video", "unsupported", "too_large", "empty_file")


def test_mutated_media_is_built_or_rejected_with_a_cause(tmp_path):
    codecs = {"mp4": "libx264", "mkv": "libx264", "ts": "mpeg2video", "webm": "libvpx-vp9", "avi": "mpeg4"}
    originals = [write_video(tmp_path / f"a.{kind}", 24, codec=codec) for kind, codec in codecs.items()]
    originals.append(
        write_video(tmp_path / "a.mov", 24, codec="libx265", options={"x265-params": "log-level=none"})
    )
    for kind in ("jpg", "png", "webp", "avif", "gif"):
        Image.fromarray(paint(1)).save(tmp_path / f"a.{kind}")
        originals.append(tmp_path / f"a.{kind}")
    rows = [(original.name, "intact") for original in originals]
    for seed, original in enumerate(originals * 30):
        rows.append((f"{seed}{original.suffix}", "a"))
        (tmp_path / rows[-1][0]).write_bytes(mangled(original.read_bytes(), random.Random(seed), 300))
    printed = prep(
        "build",
        write_manifest(tmp_path / "m.csv", rows),
        out := tmp_path / "out",
        *SMALL_FLAGS,
        "--storage",
        "uint8",
    )
    assert printed.startswith("Built")
    assert accounted_rows(out) == list(range(len(rows)))
    assert {"damaged", "truncated"} <= set(reasons(out).values()) <= set(ABOUT_CONTENT)
    built = samples(out)
    intact = {Path(one["source"]).suffix: one for one in built if one["captions"] == ["intact"]}
    assert len(intact) == len(originals)
    # Damage that no codec reports can change a picture, but only as it does for any player.
    videos = [one for one in built if Path(one["source"]).suffix[1:] in [*codecs, "mov"]]
    assert len(videos) > 40
    for one in videos:
        shown = list(pictures_in_order(tmp_path / one["source"]))
        expected = [clip_crop(shown[index].to_image(), 64) for index in one["frame_indices"]]
        assert min(map(psnr, frames(one), expected)) > 26, one["source"]  # the next frame gives under 18
