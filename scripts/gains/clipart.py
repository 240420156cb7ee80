"""Openclipart's drawings with their uploaders' titles, whose noise is real."""

import html
import random
import re
from pathlib import Path

import prep
from gains.flickr import built, selected
from prep.comparing.options import MODEL

_DRAWINGS = 2400


def run(work: Path, png: Path, svg: Path) -> None:
    rows = []
    for drawing in sorted(path for path in png.rglob("*.png") if not path.is_symlink()):
        name = drawing.relative_to(png)
        source = (svg / name).with_suffix(".svg")
        if source.exists() and (
            title := re.search(r"<dc:title>([^<]+)<", source.read_text(errors="replace"))
        ):
            category = f"a drawing of {name.parts[0].replace('_', ' ')}"
            rows.append({"image": drawing, "caption": html.unescape(title[1]), "category": category})
    everything = built(work / "clipart", random.Random(0).sample(rows, _DRAWINGS))
    everything.embed(MODEL, progress=True)
    train, val = (selected(everything, work / side, split=side, val_share=0.25) for side in ("train", "val"))
    selected(val, work / "titles", dedup=True, cap=1, per="lower(caption)")
    if not (work / "categories").exists():
        known = "category not similar to '.*(unsorted|special)'"
        some = selected(val, work / "some", where=known, dedup=True, cap=40, per="category")
        some.rewrite(work / "categories", captions="category")
    selected(train, work / "train-deduplicated", dedup=True)
    train.balance()
    for test in ("titles", "categories"):
        found = prep.compare(
            [work / "train", work / "train-deduplicated", work / "train", work / "train"],
            test=work / test,
            weights=["1", "1", "balance", "1"],
            distinct=["key", "key", "key", "caption"],
            seeds=5,
            progress=True,
        )
        print(found)
