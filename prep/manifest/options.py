"""What a user can say about how a manifest is read."""

import io
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from prep.errors import UsageError
from prep.options import Flag, Options

# `str.format` is not used, because it would let a template reach the attributes of a cell.
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+?)(?::(0\d\d?))?\}")
_KEYS = ("whole", "time_rate", "frame_rate", "class_names", "label_levels")


class ManifestOptions(Options):
    """docs/inputs.md explains each option. `None` leaves the choice to the manifest's content."""

    media_root: Annotated[
        str | None, Flag("Where relative names and ids are.", "DIR|ARCHIVE|GLOB", "the manifest's folder")
    ] = None
    layout: Annotated[str | None, Flag("A layout such as webvid, or your own.", "NAME|FILE")] = None
    media_column: Annotated[str | None, Flag("The column of file names, ids or URLs.", "NAME")] = None
    caption_column: Annotated[
        str | Sequence[str] | None, Flag("A column of captions. Repeat it for several.", "NAME")
    ] = None
    caption_template: Annotated[
        str | Sequence[str] | None, Flag('Make captions, as in "a photo of {label}".', "TEXT")
    ] = None
    uncaptioned: Annotated[bool, Flag("Take media that has no caption too.")] = False
    start_column: Annotated[str | None, Flag("The column of start times.", "NAME")] = None
    end_column: Annotated[str | None, Flag("The column of end times.", "NAME")] = None
    duration_column: Annotated[str | float | None, Flag("The clips' lengths.", "NAME|SECONDS")] = None
    span_column: Annotated[str | None, Flag("The column of [start, end] pairs.", "NAME")] = None
    time_rate: Annotated[str | float | None, Flag("Times count this many a second.", "NAME|N|1/NAME")] = None
    whole: Annotated[bool, Flag("Take whole files, whatever times the table has.")] = False
    class_names: Annotated[str | None, Flag("The names of numbered classes.", "FILE")] = None
    label_levels: Annotated[str | int | None, Flag("The folder levels that make a label.", "N|N-M")] = None
    frame_rate: Annotated[float | None, Flag("Of folders of frames.", "FPS", "30")] = None
    encoding: Annotated[str | None, Flag("The manifest's text encoding.", "NAME", "utf-8")] = None
    split: Annotated[str | None, Flag("Take only the rows of this split.", "NAME")] = None
    limit: Annotated[int | None, Field(ge=1), Flag("Take only the first rows.", "N")] = None
    merge_cues: Annotated[
        float | None, Field(gt=0), Flag("Merge subtitle cues into clips up to this long.", "SECONDS")
    ] = None
    language: Annotated[str | None, Flag("Which subtitles to take, such as en.", "CODE")] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        # A plan stores these, so each value has one form: a string for one, and a list for several.
        for name in ("caption_column", "caption_template"):
            given = list(dict.fromkeys(as_several(getattr(self, name))))
            object.__setattr__(self, name, given[0] if len(given) == 1 else given or None)
        for template in as_several(self.caption_template):
            if set(TEMPLATE_PART.sub("", template)) & set("{}"):
                raise UsageError(
                    f"the caption template {template!r} has a stray brace: name a column as in {{label}}, "
                    "and write a brace twice to keep it"
                )
        if self.whole and (self.start_column or self.end_column or self.duration_column or self.span_column):
            raise UsageError("--whole takes no times, so it cannot go with a column of them")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"encoding {self.encoding!r} is unknown; usual ones are utf-8, utf-16, cp1252 and cp1251"
            ) from None
        return self

    def layout_keys(self) -> dict[str, Any]:
        """The options that were given and replace a key of the layout, by that key."""
        given = self.model_dump(exclude_defaults=True)
        names = (name for name in given if name in _KEYS or name.endswith(("_column", "_template")))
        return {name.removesuffix("_column").removeprefix("caption_"): given[name] for name in names}


def as_several(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
