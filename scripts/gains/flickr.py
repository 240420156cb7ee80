"""Flickr8k (Hodosh, Young and Hockenmaier, 2013), spoiled in known ways and cleaned by a real score."""

import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from PIL import Image

import prep
from prep.comparing.options import MODEL

SCORER = "google/siglip-base-patch16-224"
_PHOTOS, _CAPTIONS = 800, 2  # what two slow cores can score in a quarter of an hour
_SWAPPED, _COPIED, _COPIES, _LEAKED = 0.3, 25, 3, 30
SELECTIONS = {
    "deduplicated": {},
    "best-90": {"top": 0.9, "by": "score"},
    "best-70": {"top": 0.7, "by": "score"},
    "best-50": {"top": 0.5, "by": "score"},
    "best-30": {"top": 0.3, "by": "score"},
    "no-swaps": {"where": "not swapped"},
}


def captions_of(texts: Path) -> dict[str, list[str]]:
    found = defaultdict(list)
    for line in (texts / "Flickr8k.token.txt").read_text().splitlines():
        name, caption = line.split("\t")[:2]
        found[name.partition("#")[0]].append(caption)
    return found


def built(out: Path, rows: list[dict[str, Any]]) -> Any:
    out.with_suffix(".jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    prep.build_dataset(out.with_suffix(".jsonl"), out, shard_size=100, progress=True)
    return prep.open(out)


def selected(dataset: Any, out: Path, **flags: Any) -> Any:
    if not out.exists():
        print(out.name, dataset.select(out, **{"view": True} | flags).dropped)
    return prep.open(out)


def run(work: Path, photos: Path, texts: Path) -> None:
    captions, draw = captions_of(texts), random.Random(0)
    train, test = ((texts / f"Flickr_8k.{side}Images.txt").read_text().split() for side in ("train", "test"))
    # Some copies of these lists also name photos that are not Flickr8k's.
    train, test = ([name for name in side if (photos / name).exists()] for side in (train, test))
    train = draw.sample(train, _PHOTOS)
    swapped = train[: round(_SWAPPED * _PHOTOS)]
    describes = dict(zip(train, train, strict=True)) | dict(
        zip(swapped, swapped[1:] + swapped[:1], strict=True)
    )
    files = [(photos / name, name) for name in draw.sample(train, len(train))]
    (work / "planted").mkdir(exist_ok=True)
    for number, name in enumerate(draw.sample(train, _COPIED) * _COPIES + draw.sample(test, _LEAKED)):
        side, quality = draw.randrange(140, 224), draw.randrange(40, 90)
        if not (path := work / f"planted/{number}.jpg").exists():
            Image.open(photos / name).resize((side, side)).save(path, quality=quality)
        files.append((path, name))
    rows = [
        {
            "image": path,
            "caption": given,
            "published": own,
            "swapped": name in swapped,
            "planted": path.name != name,
        }
        for path, name in files
        for given, own in zip(captions[describes.get(name, name)][:_CAPTIONS], captions[name], strict=False)
    ]
    noisy = built(work / "noisy", rows)
    built(
        work / "test", [{"image": photos / name, "caption": text} for name in test for text in captions[name]]
    )
    for dataset in (noisy, prep.open(work / "test")):
        dataset.embed(MODEL, progress=True)
    if not (work / "published").exists():
        selected(noisy, work / "originals", where="not planted").rewrite(
            work / "published", captions="published"
        )
    noisy.score(SCORER, progress=True)

    deduplicated = selected(noisy, work / "deduplicated", not_in=work / "test", dedup=True)
    for name, flags in SELECTIONS.items():
        table = selected(deduplicated, work / name, **flags).table.to_pydict()
        print(name, len(table["key"]), {column: sum(table[column]) for column in ("swapped", "planted")})
    names = ["noisy", *SELECTIONS, "published"]
    print(found := prep.compare([work / name for name in names], test=work / "test", seeds=5, progress=True))
    recalls = {name: one["recall@1"] for name, one in zip(names, found.selections, strict=True)}
    (work / "compared.json").write_text(json.dumps(recalls))
    for name in SELECTIONS:
        share = (recalls[name] - recalls["noisy"]) / (recalls["published"] - recalls["noisy"])
        print(f"{name} wins back {share:.0%} of what the noise cost")
