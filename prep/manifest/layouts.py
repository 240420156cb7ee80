"""The layouts of published datasets: which columns say what. docs/inputs.md shows how to add one.

Column names are compared by their letters and digits alone, in any case. Of the names that a layout
lists for a role, the first that a file has is taken.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from prep.errors import Reason
from prep.manifest.entries import Entry, RowError, malformed

Cells = dict[str, Any]

_MAX_LIST_SYNTAX = 2**17  # characters outside strings; Python's parser takes hundreds of bytes for each
_STRING_OR_BLANK = re.compile(
    r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)(\s*+['"])?|\b(?:nan|null)\b""", re.DOTALL
)
_MEDIA_TOKEN = re.compile(r"<(?:__dj__)?(video|image|audio)>")


@lru_cache(4096)
def plain(name: str) -> str:
    """`Start Time`, `start_time` and `startTime` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


class Candidate(NamedTuple):
    """A name that an id's file may have, without its extension, and the part of that file that is meant."""

    name: str
    span: tuple[float | None, float | None] | None = None  # None leaves the row's own


def _same_name(identifier: str, _: Entry) -> Iterator[Candidate]:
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
    marks: tuple[str, ...] | None = None  # a file with all these columns has this layout; `a|b` is either
    unless: tuple[str, ...] = ()  # a file with one of these columns only resembles it
    fits: Callable[[Cells], bool] | None = None  # so does a file where this is true of none of the first rows
    holds: Literal["videos", "stills", "either"] = "videos"
    mixes_media: bool = False  # the rows of one file may each use another of the `media` columns
    reshape: Callable[[Cells], Cells] | None = None  # runs on each row first
    pairs: Callable[[Cells, Any], list[tuple[Any, str]]] | None = None  # for rows with several media
    video: str = ""  # finds the id on YouTube in a row's source
    candidates: Callable[[str, Entry], Iterator[Candidate]] = _same_name


def _webvid_names(identifier: str, entry: Entry) -> Iterator[Candidate]:
    if folder := (entry.extra or {}).get("page_dir"):
        yield Candidate(f"{folder}/{identifier}")
    yield Candidate(identifier)


def _activitynet_names(identifier: str, _: Entry) -> Iterator[Candidate]:
    yield Candidate(identifier)
    yield Candidate(identifier.removeprefix("v_"))


def _vatex_names(identifier: str, _: Entry) -> Iterator[Candidate]:
    """`ID_000055_000065` is a clip of that name, or else seconds 55 to 65 of the whole video."""
    yield Candidate(identifier)
    if match := re.fullmatch(r"(.+)_(\d{6})_(\d{6})", identifier):
        yield Candidate(match[1], (float(match[2]), float(match[3])))


def _clip_names(pattern: str, identifier: str, entry: Entry) -> Iterator[Candidate]:
    """The published clips are cut already, with their times in their names. Else it is the whole video."""
    if entry.end is not None:
        yield Candidate(
            pattern % {"id": identifier, "start": entry.start or 0, "end": entry.end}, (None, None)
        )
    yield Candidate(identifier)


def _ten_seconds(row: Cells) -> Cells:
    start = str(row.get("start"))
    return row | {"end": int(start) + 10} if start.isdecimal() and len(start) < 7 else row


def _first_answer(row: Cells) -> Cells:
    """Later answers follow up on the first, and do not stand alone as captions."""
    if "conversations" not in row:
        return row
    turns = row["conversations"]
    if isinstance(turns, dict) and all(isinstance(cells, list) for cells in turns.values()):
        turns = [dict(zip(turns, cells, strict=True)) for cells in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise malformed("conversations is not a list of objects")
    answers = (turn for turn in turns if turn.get("from", turn.get("role")) in ("gpt", "assistant"))
    text = next((turn.get("value", turn.get("content")) for turn in answers), None)
    return row | {"conversations": _MEDIA_TOKEN.sub("", text) if isinstance(text, str) else text}


def _parse_lists(row: Cells) -> Cells:
    return {
        column: _parse_list(cell, column) if isinstance(cell, str) and cell.startswith("[") else cell
        for column, cell in row.items()
    }


def _parse_list(cell: str, column: str) -> Any:
    """A list as Python prints it. Tuples become lists, and `nan` and `null` become None."""
    if len(cell) > _MAX_LIST_SYNTAX and len(_STRING_OR_BLANK.sub("_", cell)) > _MAX_LIST_SYNTAX:
        raise RowError(
            Reason.TOO_LARGE, f"{column} has over {_MAX_LIST_SYNTAX:,} characters outside its strings"
        )
    if '"' not in cell and "\\" not in cell:
        # Most cells are JSON but for their quotes, and that parser is many times faster.
        with suppress(ValueError, RecursionError):
            return json.loads(cell.replace("'", '"'), parse_constant=lambda _: None)
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape stays as it is, with a warning
            return json.loads(json.dumps(ast.literal_eval(_STRING_OR_BLANK.sub(_as_python, cell))))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise malformed(f"{column} is not a list: {cell[:60]!r}") from None


def _as_python(match: re.Match[str]) -> str:
    if match[2]:
        raise ValueError("Python would join two strings that have no comma between them")
    return match[1].replace("\n", "\\n") if match[1] else "None"


def _has_list(column: str, row: Cells) -> bool:
    return any(str(cell).startswith("[") for name, cell in row.items() if plain(name) == column)


def _is_data_juicer(row: Cells) -> bool:
    """Without Data-Juicer's tokens, a list beside another media column may hold frames or thumbnails."""
    others = set(map(plain, _FILES + _IDS + _URLS)) - {"id"}
    lists = [cell for column in ("videos", "images") if isinstance(cell := row.get(column), list)]
    return any(all(isinstance(name, str) for name in names) for names in lists) and (
        "<__dj__" in str(row.get("text")) or others.isdisjoint(map(plain, row))
    )


def _data_juicer_pairs(row: Cells, text: Any) -> list[tuple[Any, str]]:
    """Each token in the text stands for the next medium of its kind, whose caption is the chunk around it."""
    media = {kind: row.pop(f"{kind}s", None) or [] for kind in ("video", "image")}
    if not isinstance(text, str | None) or not all(isinstance(names, list) for names in media.values()):
        raise malformed("the text is not a string, or the media are not a list")
    chunks = (text or "").split("<|__dj__eoc|>")
    captions = [" ".join(filter(None, map(str.strip, _MEDIA_TOKEN.split(chunk)[::2]))) for chunk in chunks]
    tokens = [
        (kind, n) for n, chunk in enumerate(chunks) for kind in _MEDIA_TOKEN.findall(chunk) if kind in media
    ]
    names = media["video"] + media["image"]
    if not tokens and len(names) < 2:
        return [(names, " ".join(captions))]
    for kind in media:
        if (count := sum(token == kind for token, _ in tokens)) != len(media[kind]):
            raise malformed(f"the row has {len(media[kind])} {kind}s and {count} <__dj__{kind}> tokens")
    unused = {kind: iter(media[kind]) for kind in media}
    return [(next(unused[kind]), captions[chunk]) for kind, chunk in tokens]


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
_CAPTIONS = _names("caption captions text txt sentence sentences description prompt alt_text title")
_STARTS = (*_time_names("start"), "begin", "begin_time")
_ENDS = (*_time_names("end"), "stop", "stop_time")

# The first layout whose marks a file has is taken, so the general ones come last.
LAYOUTS = {
    "datajuicer": Layout(
        ("videos", "images"),
        ("text", *_CAPTIONS),
        _STARTS,
        _ENDS,
        marks=("videos|images",),
        fits=_is_data_juicer,
        holds="either",
        pairs=_data_juicer_pairs,
    ),
    "webvid": Layout(
        ("videoid",),
        ("name",),
        _STARTS,
        _ENDS,
        url=("contentUrl", *_URLS),
        marks=("videoid", "name"),
        unless=_CAPTIONS,
        candidates=_webvid_names,
    ),
    "panda70m": Layout(
        ("videoID",),
        ("caption",),
        span=("timestamp",),
        url=("url",),
        marks=("videoID", "url", "timestamp", "caption"),
        fits=partial(_has_list, "timestamp"),
        reshape=_parse_lists,
        video="(.+)",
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
        fits=partial(_has_list, "timestamps"),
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
        ("video_id",),
        ("text",),
        ("start",),
        ("end",),
        marks=("video_id", "start", "end", "text"),
        unless=("caption", "captions"),
        fits=partial(_has_list, "text"),
    ),
    "vatex": Layout(
        ("videoID",),
        ("enCap", "chCap"),
        marks=("videoID", "enCap|chCap"),
        candidates=_vatex_names,
        video=r"(.+)_\d{6}_\d{6}$",
    ),
    # Its `start time`, `end time` and `url` are those of the YouTube original, not of the supplied clip.
    "msrvtt": Layout(("video_id",), ("sentence", "caption"), marks=("video_id", "vid_key")),
    "msrvtt-hub": Layout(
        ("video",), ("caption",), marks=("video_id", "video", "category", "url", "start time", "end time")
    ),
    "llava": Layout(
        ("video", "image"),
        ("conversations",),
        marks=("conversations",),
        unless=_CAPTIONS,
        holds="either",
        mixes_media=True,
        reshape=_first_answer,
    ),
    "kinetics": Layout(
        ("youtube_id",),
        ("label",),
        ("time_start",),
        ("time_end",),
        marks=("label", "youtube_id", "time_start", "time_end"),
        unless=_CAPTIONS + _FILES,
        video="(.+)",
        candidates=partial(_clip_names, "%(id)s_%(start)06d_%(end)06d"),
    ),
    "vggsound": Layout(
        ("youtube_id",),
        ("label",),
        ("start",),
        ("end",),
        reshape=_ten_seconds,
        video="(.+)",
        candidates=partial(_clip_names, "%(id)s_%(start)06d"),
    ),
    "coco": Layout(
        ("file_name",), ("caption",), url=("coco_url", "flickr_url"), marks=("coco_url",), holds="stills"
    ),
    "cc3m": Layout(("url",), ("caption",), holds="stills"),
    "openvid": Layout(
        ("video",),
        ("caption",),
        _STARTS,
        _ENDS,
        marks=("video", "caption", "aesthetic score", "motion score"),
    ),
    "table": Layout(
        _FILES + _IDS + _URLS,
        _CAPTIONS,
        _STARTS,
        _ENDS,
        url=_URLS,
        marks=(),
        holds="either",
    ),
}
