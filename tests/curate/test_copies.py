import io
from contextlib import closing

import av
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

from prep import build_dataset
from prep.columns.table import SampleTable
from prep.copies import confirm
from prep.curate.select import select_dataset
from prep.dataset.reader import Selection
from tests.built import write_manifest
from tests.curate.planted import annotate

SHIRT = [(90, 50), (160, 46), (215, 90), (172, 100), (175, 210), (84, 205), (84, 100), (40, 88)]
EDITS = {
    "worse": lambda picture: picture,
    "smaller": lambda picture: picture.reduce(2),
    "mirrored": ImageOps.mirror,
    "brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.15),
    "darker": lambda picture: ImageEnhance.Brightness(picture).enhance(0.85),
    "lifted": lambda picture: picture.point(lambda level: level + 30),
}


@pytest.fixture(autouse=True)
def proposed_by_hashes(monkeypatch):
    """As in a dataset of any real size."""
    monkeypatch.setattr(confirm, "_READ_ALL_UP_TO", 0)


def scene(seed, size=(320, 240)):
    cells = np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def on_white(colour=None, text="", size=32):
    draw = ImageDraw.Draw(picture := Image.new("RGB", (256, 256), "white"))
    draw.polygon(SHIRT, colour or "white")
    draw.text((128, 128), text, "black", ImageFont.load_default(size), "mm")
    return picture


def jpeg(picture, quality=75):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def built(out, files, **recipe):
    rows = [{"image": data, "caption": caption} for caption, data in files.items()]
    build_dataset(rows, out, workers=1, **recipe)
    return out


def dropped(out, **flags):
    """The caption of each sample that goes, and of its match."""
    pairs = select_dataset(out, dry_run=True, **flags).pairs.to_pydict()
    return {own: match for (own,), (match,) in zip(pairs["captions"], pairs["match_captions"], strict=True)}


def clip(path, edit=lambda picture: picture, walker=40, rate=12, bit_rate=400_000):
    """Two seconds of one scene, which a square crosses at the height of `walker`."""
    with av.open(path, "w") as file:
        width, height = edit(scene(0, (160, 120))).size
        stream = file.add_stream("mpeg4", rate=rate, width=width, height=height, bit_rate=bit_rate)
        for left in np.arange(2 * rate) * 50 / rate + 20:
            ImageDraw.Draw(frame := scene(0, (160, 120))).rectangle((left, walker, left + 16, walker + 16), 0)
            file.mux(stream.encode(av.VideoFrame.from_image(edit(frame))))
        file.mux(stream.encode())
    return path, path.stem


@pytest.mark.parametrize("recipe", [{}, {"size": 64, "storage": "float16"}, {"resize": "pad", "size": 128}])
def test_edited_copies_go_for_their_original_and_other_colours_and_words_stay(tmp_path, recipe):
    files = {name: jpeg(edit(scene(0)), 30 if name == "worse" else 75) for name, edit in EDITS.items()}
    files |= {"original": jpeg(scene(0), 92), "another": jpeg(scene(1))}
    colours = ["red", "crimson", "green", "teal", "pink", "lavender", "navy", "black", "gray"]
    files |= {colour: jpeg(on_white(colour)) for colour in colours}
    files |= {word: jpeg(on_white(text=word)) for word in ("market", "marker", "Page 12", "Page 13")}
    files |= {f"flat {level}": jpeg(Image.new("L", (64, 64), level)) for level in (0, 100, 115, 255)}
    files["a worse marker"] = jpeg(on_white(text="marker"), 30)
    found = dropped(built(tmp_path / "out", files, **recipe), dedup=True)
    assert found == dict.fromkeys(EDITS, "original") | {"a worse marker": "marker"}


def test_drawings_stay_that_point_the_other_way_or_have_other_fine_lines(tmp_path):
    arrow = [(40, 108), (140, 108), (140, 70), (220, 128), (140, 186), (140, 148), (40, 148)]
    ImageDraw.Draw(right := on_white()).polygon(arrow, "navy")
    drawings = {"right.png": right, "left.png": ImageOps.mirror(right), "small.png": right.reduce(2)}
    drawings |= {f"photo{n}.png": one for n, one in enumerate((scene(0), ImageOps.mirror(scene(0))))}
    for points, step in ((73, 23), (92, 29)):
        corners = 400 + 400j + 340 * np.exp(2j * np.pi * step / points * np.arange(points + 1))
        ImageDraw.Draw(star := Image.new("L", (800, 800), 255)).line([(z.real, z.imag) for z in corners], 0)
        drawings[f"star{points}.png"] = star.reduce(8)
    for name, drawing in drawings.items():
        drawing.save(tmp_path / name)
    manifest = write_manifest(tmp_path / "m.csv", [(name, name) for name in drawings])
    build_dataset(manifest, tmp_path / "out", workers=1)
    found = dropped(tmp_path / "out", dedup=True, by="-row")
    assert found == {"small.png": "right.png", "photo1.png": "photo0.png"}


def test_copies_are_found_among_a_hundred_slides_with_one_hash(tmp_path):
    files = {f"{n}": jpeg(on_white("whitesmoke", f"No. {n}"), 90) for n in range(100, 200)}
    files |= {f"copy of {n}": jpeg(on_white("whitesmoke", f"No. {n}"), 50) for n in range(100, 200, 10)}
    found = dropped(built(tmp_path / "out", files), dedup=True)
    assert found == {f"copy of {n}": f"{n}" for n in range(100, 200, 10)}


def test_without_the_files_sizes_the_pixels_tell_the_best_copy_and_by_overrules_them(tmp_path, monkeypatch):
    files = {f"{n} at {quality}": jpeg(scene(n), quality) for n in range(4) for quality in (30, 95)}
    out = built(tmp_path / "out", files | {"small": jpeg(scene(0).reduce(2))})
    assert dropped(out, dedup=True, by="-row")["1 at 95"] == "1 at 30"
    assert dropped(out, dedup=True, by="-width")["0 at 95"] == "small"

    columns = Selection.columns

    def as_released(self, shard, fields):
        table = columns(self, shard, fields)
        for name in {"media_id", "media_bytes"} & {*fields}:
            table = table.set_column(fields.index(name), name, pa.nulls(len(table), table[name].type))
        return table

    monkeypatch.setattr(Selection, "columns", as_released)
    with closing(SampleTable(Selection(out))) as table:
        assert table.arrow(["media_bytes"])[0].null_count == 9
    assert dropped(out, dedup=True) == {f"{n} at 30": f"{n} at 95" for n in range(4)} | {"small": "0 at 95"}


def test_a_series_of_ever_bluer_shirts_is_thinned_and_does_not_collapse(tmp_path):
    files = {f"{blue}": jpeg(on_white((200, 60, blue)), 95) for blue in range(0, 160, 5)}
    found = dropped(built(tmp_path / "out", files, size=64), dedup=True, by="-row")
    assert 10 < len(found) < 28 and not found.keys() & {*found.values()}
    assert max(int(copy) - int(match) for copy, match in found.items()) <= 30


@pytest.mark.parametrize("recipe", [{}, {"resize": "pad"}, {"resize": "keep", "size": 96, "frames": 2}])
def test_not_in_finds_edited_and_watermarked_pictures_under_another_recipe(tmp_path, recipe):
    ImageDraw.Draw(marked := scene(0)).rectangle((0, 200, 320, 220), "gray")
    files = {name: jpeg(edit(scene(0))) for name, edit in EDITS.items()} | {"marked": jpeg(marked)}
    others = {"another": jpeg(scene(1)), "green": jpeg(on_white("green")), "b": jpeg(on_white(text="marker"))}
    test = {"test": jpeg(scene(0), 92), "red": jpeg(on_white("red")), "a": jpeg(on_white(text="market"))}
    found = dropped(built(tmp_path / "all", files | others), not_in=built(tmp_path / "test", test, **recipe))
    assert found == dict.fromkeys(files, "test")


@pytest.mark.parametrize("recipe", [{}, {"storage": "mp4"}, {"frames": 3, "storage": "uint8"}])
def test_a_clip_s_copies_go_and_another_stretch_of_its_scene_stays(tmp_path, recipe):
    copies = [clip(tmp_path / f"{name}.mp4", EDITS[name], bit_rate=100_000) for name in list(EDITS)[1:5]]
    copies.append(clip(tmp_path / "retimed.mp4", rate=15, bit_rate=50_000))
    original, other = clip(tmp_path / "original.mp4", bit_rate=2_000_000), clip(tmp_path / "b.mp4", walker=80)
    for name, rows, keys in (("all", [*copies, other, original], recipe), ("test", [original], {})):
        build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / name, size=112, workers=1, **keys)
    expected = {name: "original" for _, name in copies}
    assert dropped(tmp_path / "all", dedup=True, by="row") == expected
    assert dropped(tmp_path / "all", not_in=tmp_path / "test") == expected | {"original": "original"}


def test_only_samples_with_a_near_hash_are_read(tmp_path, monkeypatch):
    out = built(tmp_path / "out", {f"{n}": jpeg(scene(n % 20), 60 + n) for n in range(21)}, size=64)
    read, sample = set(), Selection.sample
    monkeypatch.setattr(Selection, "sample", lambda self, number: read.add(number) or sample(self, number))
    assert (dropped(out, dedup=True), read) == ({"0": "20"}, {0, 20})


def test_auto_finds_crops_spares_lookalikes_and_is_looser_for_a_test_set(tmp_path):
    pictures = [scene(n, (128, 96)) for n in range(18)]
    pictures[13] = pictures[12].crop((18, 6, 120, 83))
    pictures[15] = ImageOps.mirror(pictures[14].crop((0, 15, 95, 96)))
    pictures[16:] = on_white("red"), on_white("teal")
    out = built(tmp_path / "out", {f"{n}": jpeg(one) for n, one in enumerate(pictures)}, size=96)
    vectors = np.eye(20, dtype=np.float32)[:18]
    vectors[:12] = 0.95**0.5 * np.eye(20)[19] + 0.05**0.5 * vectors[:12]  # each two have a cosine of 0.95
    for copy, original, cosine in ((13, 12, 0.9), (15, 14, 0.85), (17, 16, 0.99)):
        vectors[copy] = cosine * vectors[original] + (1 - cosine**2) ** 0.5 * vectors[copy]
    annotate(out, "embedding", {"kind": "embedding", "model": "facebook/dinov2-small"}, vectors)
    assert dropped(out, dedup=True, similar="auto") == {"13": "12"}
    assert len(dropped(out, dedup=True, similar=0.88)) == 13
    select_dataset(out, tmp_path / "test", where="row < 10 OR row IN (12, 14, 16)", view=True)
    found = dropped(out, not_in=tmp_path / "test", similar="auto")
    assert {copy: match for copy, match in found.items() if copy != match} == {"13": "12", "15": "14"}
