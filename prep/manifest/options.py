"""What a user can say about how a manifest is read."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prep.errors import UsageError, require_choice
from prep.manifest.layouts import LAYOUTS

FOLDER_LAYOUTS = ("folder", "subtitles", "tars", "classes")
LAYOUT_NAMES = (*LAYOUTS, *FOLDER_LAYOUTS)
# `str.format` is not used, because it would let a template reach the attributes of a cell.
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class ManifestOptions:
    """docs/inputs.md explains each option. `None` leaves the choice to the manifest's content."""

    media_root: str | None = None
    layout: str | None = None
    media_column: str | None = None
    caption_column: str | Sequence[str] | None = None
    caption_template: str | Sequence[str] | None = None
    start_column: str | None = None
    end_column: str | None = None
    encoding: str | None = None
    split: str | None = None
    limit: int | None = None
    merge_cues: float | None = None
    language: str | None = None

    def __post_init__(self) -> None:
        # A plan stores these, so each value has one form: a string for one, and a list for several.
        for name in ("caption_column", "caption_template"):
            given = _as_list(getattr(self, name))
            if not all(isinstance(text, str) for text in given):
                raise UsageError(f"{name} is {getattr(self, name)!r}; it must be a string or a list of them")
            given = list(dict.fromkeys(given))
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
