"""How a model's frames come from stored ones, where a loader takes only a part of what a build stored."""

from collections.abc import Set
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from prep.errors import UsageError
from prep.recipe import Recipe

GEOMETRY = ("size", "resize", "crop", "interpolation", "tonemap", "storage")  # all that shapes a still


class View(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True):
    """A processor's recipe has the model's `frames` and `size`. With an empty view, those were stored."""

    stored: dict[str, Any] = {}  # the keys in which the build's recipe differed
    fps: Annotated[float, Field(gt=0)] | None = None  # of the loader's window
    images: dict[str, Any] | None = None  # `stored` for images, when a mixture had a dataset of those

    @classmethod
    def of(cls, built: Recipe, frames: int | None, size: int, fps: float | None = None) -> Self:
        stored: dict[str, Any] = {} if built.size == size else {"size": built.size}
        if built.stores_clips:
            stored |= {"storage": built.storage, "store_fps": built.store_fps}
        elif built.frames != frames:
            stored["frames"] = built.frames
        return cls(stored=stored, fps=fps)

    def recipes(self, recipe: Recipe) -> tuple[Recipe, Recipe]:
        """Those by which videos and images were stored, from the processor's."""
        videos = recipe.replace(**{"frames": recipe.frame_count} | self.stored)
        images = recipe.replace(**(self.images or self.stored) | {"frames": 1})
        if min(videos.size, images.size) < recipe.size:
            raise UsageError(f"the stored frames are smaller than size, {recipe.size}")
        return videos, images

    def without(self, keys: Set[str]) -> Self:
        """The view for a processor whose caller has replaced these keys of its recipe."""
        resampled = bool(keys & {"sampling", "short_clips"})
        dropped = keys | ({"storage", "store_fps"} if resampled else set())
        return type(self)(
            stored={key: value for key, value in self.stored.items() if key not in dropped},
            fps=None if resampled else self.fps,
            images=None if keys & set(GEOMETRY) else self.images,
        )
