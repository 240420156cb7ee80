"""What a user can say about how a manifest is read."""

import io
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import model_validator

from prep.errors import UsageError, require_choice
from prep.manifest.layouts import LAYOUTS
from prep.options import Flag, Options

FOLDER_LAYOUTS = ("folder", "subtitles", "tars", "classes")
LAYOUT_NAMES = (*LAYOUTS, *FOLDER_LAYOUTS)
# `str.format` is not used, because it would let a template reach the attributes of a cell.
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class ManifestOptions(Options):
    """docs/inputs.md explains each option. `None` leaves the choice to the manifest's content."""

    media_root: Annotated[
        str | None, Flag("Where relative names and ids are.", "DIR|ARCHIVE|GLOB", "the manifest's folder")
    ] = None
    layout: Annotated[str | None, Flag("Force a layout, such as webvid or panda70m.", "NAME")] = None
    media_column: Annotated[str | None, Flag("The column of file names, ids or URLs.", "NAME")] = None
    caption_column: Annotated[
        str | Sequence[str] | None, Flag("A column of captions. Repeat it for several.", "NAME")
    ] = None
    caption_template: Annotated[
        str | Sequence[str] | None, Flag('Make captions, as in "a video of {label}".', "TEXT")
    ] = None
    start_column: Annotated[str | None, Flag("The column of start times.", "NAME")] = None
    end_column: Annotated[str | None, Flag("The column of end times.", "NAME")] = None
    uncaptioned: Annotated[bool, Flag("Take media that has no caption too.")] = False
    encoding: Annotated[str | None, Flag("The manifest's text encoding.", "NAME", "utf-8")] = None
    split: Annotated[str | None, Flag("Take only the rows of this split.", "NAME")] = None
    limit: Annotated[int | None, Flag("Take only the first rows.", "N")] = None
    merge_cues: Annotated[
        float | None, Flag("Merge subtitle cues into clips up to this long.", "SECONDS")
    ] = None
    language: Annotated[str | None, Flag("Which subtitles to take, such as en.", "CODE")] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        # A plan stores these, so each value has one form: a string for one, and a list for several.
        for name in ("caption_column", "caption_template"):
            given = list(dict.fromkeys(_as_list(getattr(self, name))))
            object.__setattr__(self, name, given[0] if len(given) == 1 else given or None)
        for template in self.templates:
            if set(TEMPLATE_PART.sub("", template)) & set("{}"):
                raise UsageError(
                    f"the caption template {template!r} has a stray brace: name a column as in {{label}}, "
                    "and write a brace twice to keep it"
                )
        if self.layout is not None:
            require_choice("layout", self.layout, LAYOUT_NAMES)
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"limit is {self.limit}; it must be at least 1")
        if self.merge_cues is not None and not 0 < self.merge_cues < math.inf:
            raise UsageError(f"merge_cues is {self.merge_cues:g}; it must be a number of seconds above 0")
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except LookupError:
                raise UsageError(
                    f"encoding {self.encoding!r} is unknown; usual ones are utf-8, utf-16, cp1252 and cp1251"
                ) from None
        return self

    @property
    def caption_columns(self) -> list[str]:
        return _as_list(self.caption_column)

    @property
    def templates(self) -> list[str]:
        return _as_list(self.caption_template)

    @property
    def template_columns(self) -> list[str]:
        return [name for template in self.templates for name in TEMPLATE_PART.findall(template) if name]

    @property
    def columns(self) -> dict[str, str]:
        """The columns that were named, by role. For the caption it is the first that is needed."""
        named = {role: getattr(self, f"{role}_column") for role in ("media", "caption", "start", "end")}
        named["caption"] = next(iter(self.caption_columns + self.template_columns), None)
        return {role: column for role, column in named.items() if column is not None}


def _as_list(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
