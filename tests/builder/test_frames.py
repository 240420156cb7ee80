"""Content, and not names, decides between one frame a sample and several."""

import io

import pytest
from PIL import Image

import prep
from prep import UsageError, build_dataset
from tests.built import numbers, put, reasons, samples, snapshot, write_manifest
from tests.media import paint
from tests.packing import parquet, tarred

FLAGS = {"size": 48, "workers": 1}


def image(kind, count=1):
    first, *rest = (Image.fromarray(paint(number, 48, 48)) for number in range(count))
    more = {"save_all": True, "append_images": rest, "duration": 100} if rest else {}
    first.save(file := io.BytesIO(), kind, **more)
    return file.getvalue()


def build(folder, files, container="loose", **flags):
    source = write_manifest(folder / "m.csv", [(name, "a") for name in files], ("path", "caption"))
    if container == "parquet":
        cells = [{"bytes": data, "path": name} for name, data in files.items()]
        source = put(folder, "m.parquet", parquet([{"image": cell, "caption": "a"} for cell in cells]))
    for name, data in {"loose": files, "tar.gz": {"m.tar.gz": tarred(files)}}.get(container, {}).items():
        put(folder, name, data)
    build_dataset(source, folder / "out", **FLAGS | flags)
    return [numbers(sample) for sample in samples(folder / "out")]


def test_photos_get_one_frame_whatever_they_are_called(tmp_path):
    files = {
        "a.jpg": image("JPEG"),
        "b": image("JPEG"),
        "c.mp4": image("PNG"),
        "d.gif": image("GIF"),
        "e.x": image("WEBP"),
    }
    assert build(tmp_path, files) == [[0]] * 5


@pytest.mark.parametrize(
    ("name", "kind", "container"),
    [
        ("a.webp", "WEBP", "loose"),
        ("a.png", "PNG", "loose"),
        ("a.jpg", "GIF", "loose"),
        ("a.webp", "WEBP", "tar.gz"),
        ("a.webp", "WEBP", "parquet"),
    ],
)
def test_an_animation_gets_several_frames(tmp_path, name, kind, container):
    files = {name: image(kind, 8), "b.jpg": image("JPEG")}
    assert build(tmp_path, files, container) == [list(range(8)), [0] * 8]


def test_a_stray_animation_is_rejected_until_one_frame_is_asked_for(tmp_path):
    files = {f"{number}.jpg": image("JPEG") for number in range(40)} | {"a.webp": image("WEBP", 3)}
    assert (build(tmp_path, files), reasons(tmp_path / "out")) == ([[0]] * 40, {40: "needs_frames"})
    assert build(tmp_path, files, frames=1, retry_rejected=True)[40:] == [[1]]


def test_one_video_among_photos_decides(tmp_path, videos):
    files = {f"{number}.jpg": image("JPEG") for number in range(40)} | {
        "a.mp4": (videos / "0.mp4").read_bytes()
    }
    assert len(set(build(tmp_path, files)[-1])) == 8


def test_videos_are_not_appended_to_photos_unless_one_frame_is_asked_for(tmp_path, videos):
    build(tmp_path, {"a.jpg": image("JPEG")})
    before, video = snapshot(tmp_path / "out"), {"b": (videos / "0.mp4").read_bytes()}
    with pytest.raises(UsageError, match=r"holds stills.*/b moves.*--frames 1"):
        build(tmp_path, video, append=True)
    assert snapshot(tmp_path / "out") == before
    assert build(tmp_path, video, append=True, frames=1) == [[0], [24]]


def test_media_without_text_is_built_with_no_caption(tmp_path):
    for name in "ab":
        put(tmp_path, f"{name}.jpg", image("JPEG"))
    source = write_manifest(tmp_path / "m.csv", [("a.jpg", ""), ("b.jpg", " "), ("b.jpg", "a cat")])
    counts = build_dataset(source, tmp_path / "out", uncaptioned=True, min_caption=2, **FLAGS).dataset.counts
    assert [(one["rows"], one["captions"]) for one in samples(tmp_path / "out")] == [
        ([0], []),
        ([2, 1], ["a cat"]),
    ]
    assert (counts.uncaptioned, counts.captions, counts.rejected) == (1, 1, 0)
    prep.open(tmp_path / "out").verify()
