"""What a user can say about how a manifest is read."""

import io
import math
from dataclasses import dataclass

from prep.errors import UsageError, require_choice
from prep.manifest.layouts import LAYOUTS

FOLDER_LAYOUTS = ("folder", "subtitles", "tars")
LAYOUT_NAMES = (*LAYOUTS, *FOLDER_LAYOUTS)


@dataclass(frozen=True)
class ManifestOptions:
    """docs/inputs.md explains each option. `None` leaves the choice to the manifest's content."""

    media_root: str | None = None
    layout: str | None = None
    media_column: str | None = None
    caption_column: str | None = None
    start_column: str | None = None
    end_column: str | None = None
    encoding: str | None = None
    split: str | None = None
    limit: int | None = None
    merge_cues: float | None = None
    language: str | None = None

    def __post_init__(self) -> None:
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
    def columns(self) -> dict[str, str]:
        """The columns that were named, by role."""
        named = {role: getattr(self, f"{role}_column") for role in ("media", "caption", "start", "end")}
        return {role: column for role, column in named.items() if column is not None}
