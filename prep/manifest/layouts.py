"""The layouts of published datasets: which columns say what. docs/inputs.md shows how to add one.

Column names are compared by their letters and digits alone, in any case. The first that a file has wins.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from prep.manifest.entries import malformed
from prep.manifest.literals import parse_list

Cells = dict[str, Any]


class Candidate(NamedTuple):
    """A name that an id's file may have, without its extension, and the part of that file that is meant."""

    name: str
    span: tuple[float, float] | None = None


def _same_name(identifier: str, _: Cells) -> Iterator[Candidate]:
    yield Candidate(identifier)


@dataclass(frozen=True)
class Layout:
    media: tuple[str, ...]
    caption: tuple[str, ...]  # a cell that holds a list gives a row per item
    start: tuple[str, ...] = ()
    end: tuple[str, ...] = ()
    span: tuple[str, ...] = ()  # a list of [start, end], one per caption
    url: tuple[str, ...] = ()
    split: tuple[str, ...] = ("split", "subset")
    marks: tuple[str, ...] | None = None  # a file with all these columns has this layout
    holds: Literal["videos", "stills", "either"] = "videos"
    reshape: Callable[[Cells], Cells] | None = None  # runs on each row first
    candidates: Callable[[str, Cells], Iterator[Candidate]] = _same_name


def _webvid_names(identifier: str, row: Cells) -> Iterator[Candidate]:
    if row.get("page_dir"):
        yield Candidate(f"{row['page_dir']}/{identifier}")
    yield Candidate(identifier)


def _activitynet_names(identifier: str, _: Cells) -> Iterator[Candidate]:
    yield Candidate(identifier)
    yield Candidate(identifier.removeprefix("v_"))


def _vatex_names(identifier: str, _: Cells) -> Iterator[Candidate]:
    """`ID_000055_000065` is a clip of that name, or else seconds 55 to 65 of the whole video."""
    yield Candidate(identifier)
    if match := re.fullmatch(r"(.+)_(\d{6})_(\d{6})", identifier):
        yield Candidate(match[1], (float(match[2]), float(match[3])))


def _parse_lists(row: Cells) -> Cells:
    return {
        column: parse_list(cell, column) if isinstance(cell, str) and cell.startswith("[") else cell
        for column, cell in row.items()
    }


def _annotations_to_lists(row: Cells) -> Cells:
    steps = row.get("annotations") or []
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise malformed("annotations is not a list of objects")
    lists = {name: [step.get(name) for step in steps] for name in ("segment", "id")}
    return row | lists | {"annotations": [step.get("sentence") for step in steps]}


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _time_names(side: str) -> tuple[str, ...]:
    stems = (side, f"{side}_time", f"{side}_timestamp", f"time_{side}", f"clip_{side}", f"t_{side}")
    return tuple(stem + unit for stem in stems for unit in ("", "_s", "_sec", "_secs", "_seconds"))


_URLS = _names("url video_url image_url media_url content_url link")
_FILES = _names(
    "video video_path video_file video_name image image_path image_file image_name img img_path media "
    "media_path path file_path file file_name clip clip_path"
)
_IDS = _names("video_id youtube_id image_id clip_id clip_name id")

# The first layout whose marks a file has is taken, so the general ones come last.
LAYOUTS = {
    "webvid": Layout(
        ("videoid",), ("name",), url=("contentUrl",), marks=("videoid", "name"), candidates=_webvid_names
    ),
    "panda70m": Layout(
        ("videoID",),
        ("caption",),
        span=("timestamp",),
        url=("url",),
        marks=("videoID", "url", "timestamp", "caption"),
        reshape=_parse_lists,
    ),
    "internvid": Layout(
        ("YoutubeID",),
        ("Caption",),
        ("Start_timestamp",),
        ("End_timestamp",),
        marks=("YoutubeID", "Start_timestamp", "End_timestamp", "Caption"),
    ),
    "activitynet": Layout(
        ("video_id",),
        ("sentences",),
        span=("timestamps",),
        marks=("video_id", "timestamps", "sentences"),
        candidates=_activitynet_names,
    ),
    "youcook2": Layout(
        ("video_id",),
        ("annotations",),
        span=("segment",),
        url=("video_url",),
        marks=("video_id", "recipe_type", "annotations"),
        reshape=_annotations_to_lists,
    ),
    "howto100m": Layout(
        ("video_id",), ("text",), ("start",), ("end",), marks=("video_id", "start", "end", "text")
    ),
    "vatex": Layout(("videoID",), ("enCap", "chCap"), marks=("videoID",), candidates=_vatex_names),
    # Its `start time`, `end time` and `url` are those of the YouTube original, not of the supplied clip.
    "msrvtt": Layout(("video_id",), ("sentence", "caption"), marks=("video_id", "vid_key")),
    "coco": Layout(
        ("file_name",), ("caption",), url=("coco_url", "flickr_url"), marks=("coco_url",), holds="stills"
    ),
    "cc3m": Layout(("url",), ("caption",), holds="stills"),
    "openvid": Layout(
        ("video",), ("caption",), marks=("video", "caption", "aesthetic score", "motion score")
    ),
    "table": Layout(
        _FILES + _IDS + _URLS,
        _names("caption captions text txt sentence sentences description prompt alt_text title"),
        (*_time_names("start"), "begin", "begin_time"),
        (*_time_names("end"), "stop", "stop_time"),
        url=_URLS,
        marks=(),
        holds="either",
    ),
}
