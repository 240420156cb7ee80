"""Layouts: which cells say what. The known ones are in configs/layouts; docs/layouts.md has the keys."""

import json
import re
import tomllib
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from prep.bundled import bundled
from prep.errors import UsageError
from prep.manifest.cells import ABSENT, fill, key_of, look_up, needs, plain, words
from prep.manifest.entries import Cells, Entry
from prep.manifest.options import ManifestOptions, as_several
from prep.media.files import MEDIA_SUFFIXES, read_blocks, suffix
from prep.media.lengths import Lengths
from prep.media.locations import absolute, is_url
from prep.options import Options

TIMES = ("start", "end", "duration", "span")
ROLES = ("media", *TIMES, "time_rate", "url", "split")
_YOUTUBE = re.compile(r"(?:youtube\.com/(?:watch\?(?:.*&)?v=|embed/|shorts/)|youtu\.be/)([\w-]{11})(?![\w-])")
_Several = Annotated[tuple[str, ...], BeforeValidator(as_several)]
_Marks = Annotated[list[list[str]], BeforeValidator(lambda one: one if list in map(type, one) else [one])]
_ColumnOrNumber = Annotated[str | None, BeforeValidator(lambda one: one if one is None else str(one))]


class Candidate(NamedTuple):
    """A name that an id's file may have, without its extension, and the part of that file that is meant."""

    name: str
    span: tuple[float | None, float | None] | None = None  # None leaves the row's own


class Layout(Options):
    """A role that is None is found by its usual names, and one that is empty is not used."""

    name: str = Field(default="table", exclude=True)
    marks: _Marks = Field(default=[], exclude=True)
    takes: _Several = Field(default=(), exclude=True)
    reader: Literal["table", "folder", "subtitles", "tars", "classes", "frames"] = "table"
    # Where the rows are.
    line: re.Pattern[str] | None = None
    columns: _Several = ()
    rows: str | None = None
    join: Annotated[str, Field(pattern=r"^\w+ = \w+\.\w+$")] | None = None
    lists: bool = False
    keep: _Several = ()
    # What their cells are.
    media: str | None = None
    caption: _Several = ()
    template: _Several = ()
    style: Literal["text", "dialogue", "interleaved"] = "text"
    label: str | None = None
    class_names: str | None = None
    label_levels: Annotated[_ColumnOrNumber, Field(pattern=r"^[1-9]\d*(-[1-9]\d*)?$")] = None
    url: str | None = None
    split: str | None = None
    start: str | None = None
    end: str | None = None
    duration: _ColumnOrNumber = None
    span: str | None = None
    time_rate: _ColumnOrNumber = None
    inverse: bool = False
    inclusive: bool = False
    vote: bool = False
    whole: bool = False
    # What their files are called.
    holds: Literal["videos", "stills", "either"] = "either"
    id: re.Pattern[str] | None = None
    clips: _Several = ()
    files: _Several = ()
    anywhere: bool = False
    frame_rate: Annotated[float, Field(gt=0, le=1000)] | None = None
    video: _Several = ()

    def changed(self, **changes: Any) -> "Layout":
        return self.model_copy(update=changes)

    def with_flags(self, options: ManifestOptions) -> "Layout":
        flags = options.layout_keys()
        if named := flags.keys() & TIMES:  # one way to give a span replaces the others
            rival = "end" if "duration" in named else "duration" if "end" in named else "span"
            others = TIMES if "span" in named else ("span", rival)
            flags = dict.fromkeys(others, "") | {"whole": False} | flags
        if rate := str(flags.get("time_rate", "")):
            flags |= {"time_rate": rate.removeprefix("1/"), "inverse": rate.startswith("1/")}
        if flags.keys() & {"caption", "template"}:
            flags = {"caption": (), "template": ()} | flags
        return self.replace(**flags) if flags else self

    def toml(self) -> str:
        keys = self.model_dump(mode="json", exclude_defaults=True)
        values = (one[0] if isinstance(one, list) and len(one) == 1 else one for one in keys.values())
        texts = (json.dumps(value, ensure_ascii=False) for value in values)
        return "\n".join(f"{key} = {text}" for key, text in zip(keys, texts, strict=True))

    def candidates(self, stem: str, entry: Entry) -> list[Candidate]:
        if not (self.clips or self.files):
            return [Candidate(stem)]
        cells, parts = self._cells(stem, entry)
        # Times in the id are the clip's place in the whole video, and those in the row count in the clip.
        span = (float(parts["start"]), float(parts["end"])) if parts.keys() >= {"start", "end"} else None
        kinds = [(self.clips, None if span else (None, None)), (self.files or ["{media}"], span)]
        found = [Candidate(name, span) for each, span in kinds for one in each if (name := fill(one, cells))]
        return found or [Candidate(stem)]

    def video_of(self, entry: Entry) -> str | None:
        """What the clips of one video share. Only an id on YouTube is the same in every dataset."""
        source = entry.source
        cells, _ = self._cells(
            source.rpartition(".")[0] if suffix(source) in MEDIA_SUFFIXES else source, entry
        )
        for template in self.video:
            text = fill(template, cells)
            if text and template.startswith("{"):
                text = on_youtube(text) if is_url(text) else f"{self.name}:{text}"
            if text:
                return text
        return None

    def _cells(self, stem: str, entry: Entry) -> tuple[Callable[[str], Any], Cells]:
        parts = match.groupdict() if self.id and (match := self.id.fullmatch(stem)) else {}
        own = {self.media: entry.source, "media": stem, "start": entry.start, "end": entry.end} | parts

        def cell_of(name: str) -> Any:
            cell = own[name] if name in own else look_up(entry.extra, name)
            cell = own.get(key_of([self.media or ""], name)) if cell is ABSENT else cell
            return int(cell) if type(cell) is float and cell.is_integer() else cell

        return cell_of, parts


def on_youtube(url: str) -> str | None:
    return f"youtube:{match[1]}" if (match := _YOUTUBE.search(url)) else None


def _load(location: str) -> Layout:
    try:
        keys = tomllib.loads(b"".join(read_blocks(location)).decode("utf-8-sig"))
        if keys.get("class_names") and not is_url(names := str(keys["class_names"])):
            keys["class_names"] = str(Path(location).parent / names)
        return Layout().replace(**{"name": Path(location).stem} | keys)
    except (UsageError, ValueError) as error:
        raise UsageError(f"the layout {location} cannot be used: {error}") from None


@cache
def shipped() -> dict[str, Layout]:
    """Those with the most marks come first, so a file gets the layout that says most about it."""
    layouts = [_load(str(file)) for file in sorted((bundled("configs") / "layouts").glob("[!_]*.toml"))]
    return {one.name: one for one in sorted(layouts, key=lambda one: -max(map(len, one.marks), default=0))}


@cache
def usual_names() -> dict[str, Any]:
    names = tomllib.loads((bundled("configs") / "layouts/_names.toml").read_text())
    names |= {role: [name + unit for name in names[role] for unit in names["units"]] for role in TIMES}
    return {f"@{role}": each for role, each in names.items()}


def says(path: str, sign: str) -> bool:
    """Whether the words of a column's name have one of the `signs` in configs/layouts/_names.toml."""
    called = words(re.sub(r"\W+", " ", path.rpartition(".")[2]))
    return bool(re.search(usual_names()["@signs"][sign], called, re.VERBOSE))


@lru_cache(4096)
def find_column(names: str | None, columns: tuple[str, ...]) -> str | None:
    """The first of `a|b|@group` that is a column, in the file's spelling, or a path that starts at one."""
    if not names or names in columns or "{" in names:
        return names or None
    known = {plain(column): column for column in reversed(columns)}
    for name in (one for each in names.split("|") for one in usual_names().get(each, [each])):
        if name in columns or (plain(name) in known and not plain(name).isdigit()):
            return name if name in columns else known[plain(name)]
        if plain(name.partition(".")[0]) in known and not plain(name).isdigit():
            return name
    return None


def has_marks(marks: Sequence[str], columns: tuple[str, ...], rows: Sequence[Cells] | None) -> bool:
    """`a` is a column, `!a` is none, and `a=PATTERN` has a cell that starts so, if there are rows."""
    for names, _, pattern in (mark.partition("=") for mark in marks):
        if (find_column(names.removeprefix("!"), columns) is None) != names.startswith("!"):
            return False
        cells = (look_up(row, name) for row in rows or () for name in names.split("|"))
        if pattern and rows is not None and not any(re.match(pattern, str(cell), re.S) for cell in cells):
            return False
    return True


class Choice:
    """The layouts that a source may have, with the user's flags in them."""

    def __init__(self, options: ManifestOptions) -> None:
        self.options, self.encoding, name = options, options.encoding, options.layout
        self.file = absolute(name) if name and name not in shipped() else None
        if name and self.file and suffix(name) != ".toml":
            names = ", ".join(sorted(shipped()))
            raise UsageError(f"layout is {name!r}; it must be a .toml file or one of {names}")
        given = _load(self.file) if self.file else shipped().get(name or "")
        self.forced = given and given.with_flags(options)
        self.reader, self.lengths = given and given.reader, Lengths()
        # What the user named has to be there.
        self.named = options.layout_keys().keys() | (given.model_fields_set if given and self.file else set())
        own = self.named_layout("tars")
        self.names_captions, self.has_templates = bool(own.caption or own.template), bool(own.template)

    def named_layout(self, name: str) -> Layout:
        return self.forced or shipped()[name].with_flags(self.options)

    @cached_property
    def tables(self) -> list[Layout]:
        if self.forced and self.forced.reader == "table":
            return [self.forced]
        rate = {"frame_rate": self.forced.frame_rate} if self.forced else {}
        layouts = (layout for layout in shipped().values() if layout.reader == "table")
        return [layout.with_flags(self.options).changed(**rate) for layout in layouts]

    @property
    def general(self) -> Layout:
        return next((layout for layout in self.tables if layout.name == "table"), self.tables[0])

    def without_header(self, cells: Sequence[str]) -> Layout | None:
        """The layout that names the columns of a file whose first row is this."""
        for layout in self.tables:
            row = dict(zip(layout.columns, cells, strict=False))
            is_marked = any(has_marks(marks, layout.columns, [row]) for marks in layout.marks)
            if len(layout.columns) == len(cells) and (is_marked or (self.forced and not self.match(cells))):
                return layout
        return None

    def match(self, columns: Sequence[str], rows: Sequence[Cells] | None = None) -> Layout | None:
        """The first layout whose marks, media and captions are among these columns."""
        present, table = tuple(columns), shipped()["table"]
        for layout in self.tables:
            is_marked = any(has_marks(marks, present, rows) for marks in layout.marks)
            if layout is self.forced or (is_marked and not layout.columns):
                media = layout.media or table.media or ""
                captions = [*layout.caption, *needs(layout.template)] or table.caption
                wanted = [*(needs([media]) or [media]), *captions[: layout.label is None]]
                may_lack = self.options.uncaptioned and (layout is self.forced or not any(layout.marks))
                if all(find_column(names, present) for names in wanted[: 1 if may_lack else None]):
                    return layout
        return None
