"""The recipe's limits on media, checked before a clip's frames are decoded."""

from typing import Literal

from prep.errors import MediaError, Reason
from prep.pixels.geometry import Size
from prep.recipe import Recipe


def check(recipe: Recipe, name: Literal["duration", "resolution", "aspect", "fps"], value: float) -> None:
    low, high = getattr(recipe, f"min_{name}"), getattr(recipe, f"max_{name}")
    if low is not None and value < low:
        raise MediaError(Reason(f"filter_{name}"), f"its {name}, {value:g}, is below min_{name}, {low:g}")
    if high is not None and value > high:
        raise MediaError(Reason(f"filter_{name}"), f"its {name}, {value:g}, is above max_{name}, {high:g}")


def limits_size(recipe: Recipe) -> bool:
    return any((recipe.min_resolution, recipe.max_resolution, recipe.min_aspect, recipe.max_aspect))


def check_size(recipe: Recipe, displayed: Size) -> None:
    check(recipe, "resolution", min(displayed))
    check(recipe, "aspect", displayed[0] / displayed[1])
