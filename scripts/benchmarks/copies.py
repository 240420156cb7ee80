"""What `--dedup` finds of planted copies and loses of real files, and the cosines of `--similar auto`.

It measures the folder of clips, and each folder of pictures that PREP_PICTURES lists as PATH does.
"""

import hashlib
import os
import random
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

import prep
from benchmarks.harness import Bench
from prep.curate.copies import MEASURED_COSINES
from prep.opened import BuiltDataset

_PLANTED, _PLANTED_CLIPS = 200, 40
_MOST_PIXELS = 1_200_000
_EMBEDDED = 500  # neighbouring files of a folder, as a catalogue keeps a series together


def watermarked(picture: Image.Image) -> Image.Image:
    (width, height), draw = picture.size, ImageDraw.Draw(picture := picture.copy(), "RGBA")
    draw.rectangle((0, 0.8 * height, width, 0.92 * height), (0, 0, 0, 150))
    font = ImageFont.load_default(max(height // 14, 4))
    draw.text((width / 2, 0.86 * height), "example.org", "white", font, "mm")
    return picture


def halved(picture: Image.Image) -> Image.Image:
    return picture.resize(
        (max(picture.width // 2, 1), max(picture.height // 2, 1)), Image.Resampling.BILINEAR
    )


def cropped(picture: Image.Image) -> Image.Image:
    return picture.crop(tuple(np.multiply((0.14, 0.06, 0.94, 0.86), picture.size * 2)))


# For a picture, the edit and JPEG's quality. For a clip, FFmpeg's filters and x264's CRF.
EDITS: dict[str, tuple[Callable[[Image.Image], Image.Image], int, str, int]] = {
    "re-encoded": (Image.Image.copy, 30, "null", 34),
    "halved": (halved, 75, "scale=iw/2:ih/2,fps=15", 30),
    "mirrored": (ImageOps.mirror, 75, "hflip", 26),
    "brighter": (
        lambda one: ImageEnhance.Brightness(one).enhance(1.15),
        75,
        "colorchannelmixer=rr=1.15:gg=1.15:bb=1.15",
        26,
    ),
    "darker": (
        lambda one: ImageEnhance.Brightness(one).enhance(0.85),
        75,
        "colorchannelmixer=rr=.85:gg=.85:bb=.85",
        26,
    ),
    "watermarked": (watermarked, 75, "drawbox=0:ih*.8:iw:ih*.12:black@0.6:fill", 26),
    "cropped": (cropped, 75, "crop=iw*.8:ih*.8:iw*.14:ih*.06", 26),
}


def edit_picture(file: Path, edit: str, stem: Path) -> Path:
    picture = Image.open(file).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    EDITS[edit][0](picture).save(copy := stem.with_suffix(".jpg"), quality=EDITS[edit][1])
    return copy


def edit_clip(file: Path, edit: str, stem: Path) -> Path:
    filters, copy = (
        f"{EDITS[edit][2]},crop=trunc(iw/2)*2:trunc(ih/2)*2,format=yuv420p",
        stem.with_suffix(".mp4"),
    )
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-i",
        file,
        "-vf",
        filters,
        "-crf",
        EDITS[edit][3],
        "-preset",
        "superfast",
    ]
    subprocess.run([*map(str, command), copy], check=True, stdin=subprocess.DEVNULL)
    return copy


def build(
    out: Path, files: list[Path], edited: list[int], edits: list[str], write: Callable[..., Path]
) -> BuiltDataset:
    """A sample's caption is its original's number, and its edit."""
    out.mkdir()
    rows = [(file, f"{n} original") for n, file in enumerate(files)]
    rows += [(write(files[n], edit, out / f"{n}-{edit}"), f"{n} {edit}") for n in edited for edit in edits]
    prep.build_dataset([{"path": str(file), "caption": text} for file, text in rows], out / "all")
    return prep.open(out / "all")


def by_pixels(bench: Bench, name: str, files: list[Path], count: int, write: Callable[..., Path]) -> None:
    edited, out = random.Random(0).sample(range(len(files)), min(count, len(files))), bench.scratch / name
    data = build(out, files, edited, edits := list(EDITS)[:-1], write)
    started, pairs = time.process_time(), data.select(dedup=True, dry_run=True).pairs.to_pylist()
    seconds, captions = time.process_time() - started, data.table["caption"].to_pylist()
    keepers = {text: text for text in captions} | {
        one["captions"][0]: one["match_captions"][0] for one in pairs
    }
    digests = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    before, after = (
        {digests[int(text.split()[0])] for text in texts} for texts in (keepers, keepers.values())
    )
    found = (
        f"{edit} {np.mean([keepers[f'{n} {edit}'] == keepers[f'{n} original'] for n in edited]):.1%}"
        for edit in edits
    )
    worse = sum(keepers[f"{n} original"] == f"{n} re-encoded" for n in edited)
    bench.note(
        f"--dedup on {name}",
        f"lost {len(before - after):,} of {len(before):,} different files; found {', '.join(found)};"
        f" kept {worse} re-encoded copies over their originals; {seconds:.0f} s of CPU",
    )

    data.select(out / "test", where="caption LIKE '% original' AND row % 2 = 0", view=True)
    gone = {one["captions"][0] for one in data.select(not_in=out / "test", dry_run=True).pairs.to_pylist()}
    found = (f"{edit} {np.mean([f'{n} {edit}' in gone for n in edited if n % 2 == 0]):.1%}" for edit in edits)
    tested = set(digests[::2])
    others = [f"{n} original" in gone for n, digest in enumerate(digests) if digest not in tested]
    bench.note(
        f"--not-in every second of {name}", f"lost {sum(others)} of {len(others):,}; found {', '.join(found)}"
    )


def by_embeddings(bench: Bench, name: str, files: list[Path]) -> None:
    files = list({file.read_bytes(): file for file in files[len(files) // 3 :][:_EMBEDDED]}.values())
    edited, edits = list(range(0, len(files), 10)), ["cropped", "watermarked"]
    data = build(out := bench.scratch / f"{name} embedded", files, edited, edits, edit_picture)
    for model, chosen in MEASURED_COSINES.items():
        data.embed(model)
        originals = out / f"originals {len(list(out.iterdir()))}"
        data.select(originals, where="caption LIKE '% original' AND row % 2 = 0", view=True)
        for flags, cosine in zip(({"dedup": True}, {"not_in": originals}), chosen, strict=True):
            for similar in ("auto", cosine):
                pairs = data.select(dry_run=True, similar=similar, model=model, **flags).pairs.to_pylist()
                matched = [(one["captions"][0].split(), one["match_captions"][0].split()) for one in pairs]
                lost = sum(own[0] != match[0] and own[1] == "original" for own, match in matched)
                found = Counter(own[1] for own, match in matched if own[0] == match[0])
                bench.note(
                    f"{name}, {model}, {next(iter(flags))} at {similar}",
                    f"lost {lost} of {len(files) // (2 if 'not_in' in flags else 1)};"
                    f" of {len(edited)} each, found {', '.join(f'{found[edit]} {edit}' for edit in edits)}",
                )


def run(bench: Bench) -> None:
    by_pixels(bench, "clips", bench.videos, _PLANTED_CLIPS, edit_clip)
    Image.MAX_IMAGE_PIXELS = None  # Only the sizes of the large ones are read.
    for place, folder in enumerate(filter(None, os.environ.get("PREP_PICTURES", "").split(os.pathsep))):
        files = sorted(one for one in Path(folder).rglob("*") if one.suffix in (".jpg", ".png"))
        files = [
            one for one in files if not one.is_symlink() and np.prod(Image.open(one).size) < _MOST_PIXELS
        ]
        by_pixels(bench, name := f"{place + 1} {Path(folder).name}", files, _PLANTED, edit_picture)
        by_embeddings(bench, name, files)
