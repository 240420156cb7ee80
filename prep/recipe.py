"""Everything that changes the bytes of a dataset, as one validated value."""

import tomllib
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from prep.bundled import bundled
from prep.errors import UsageError

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

MIN_CUT_SECONDS = 0.001  # for window, stride and max_clip
MAX_SAMPLE_PIXELS = 2**30  # of a sample's frames together
_MP4_KEYS = ("store_fps", "mp4_crf", "audio")

_Positive = Annotated[float, Field(gt=0)]
_Count = Annotated[int, Field(gt=0)]
_Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Recipe(BaseModel):
    """How media and captions become samples. docs/recipes.md explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Which frames. `frames=None` becomes 8, or 1 when the source holds only stills.
    frames: Annotated[int, Field(gt=0, le=1000)] | None = None
    sampling: Literal["uniform", "fps", "random", "cheapest", "keyframes"] = "uniform"
    fps: _Positive | None = None
    seed: _Seed = 0
    short_clips: Literal["repeat", "interpolate"] = "repeat"

    # How they look.
    size: Annotated[int, Field(gt=0, le=4096)] = 224
    resize: Literal["crop", "pad", "stretch", "keep"] = "crop"
    crop: Literal["torchvision", "transformers", "ruclip"] = "torchvision"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    tonemap: bool = True
    deinterlace: bool = True
    decoding: Literal["exact", "fast"] = "exact"
    mean: tuple[float, float, float] = CLIP_MEAN
    std: tuple[_Positive, _Positive, _Positive] = CLIP_STD

    # Captions.
    tokenizer: str = "english"
    context_length: Annotated[int, Field(ge=3, le=65536)] = 77
    text_style: Literal["native", "open_clip"] = "native"

    # Storage.
    storage: Literal["jpeg", "uint8", "float16", "mp4"] = "jpeg"
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 90
    jpeg_subsampling: Literal["420", "422", "444"] = "420"
    store_fps: Annotated[float, Field(ge=0.01, le=240)] = 8.0
    mp4_crf: Annotated[int, Field(ge=1, le=51)] = 23
    audio: bool = False
    shard_size: _Count = 1000
    shuffle: _Seed | None = None

    # Cutting long videos into clips, in seconds.
    cut: Literal["none", "window", "scenes"] = "none"
    window: _Positive | None = None
    stride: _Positive | None = None
    min_clip: _Positive | None = None
    max_clip: _Positive | None = None
    scene_threshold: Annotated[float, Field(gt=0, le=100)] = 10.0

    # Filters. Resolution is the displayed short side, aspect is width / height, captions count characters.
    min_duration: _Positive | None = None
    max_duration: _Positive | None = None
    min_resolution: _Count | None = None
    max_resolution: _Count | None = None
    min_aspect: _Positive | None = None
    max_aspect: _Positive | None = None
    min_fps: _Positive | None = None
    max_fps: _Positive | None = None
    min_caption: _Count | None = None
    max_caption: _Count | None = None

    def __init__(self, **settings: Any) -> None:
        with _explained():
            super().__init__(**settings)
        self._check_limits(settings.keys())

    # This mark tells pydantic not to call `__init__` when it reads a stored recipe. The limits are for new
    # settings only: a dataset that exists must open whatever they say.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def _check_limits(self, keys: Set[str]) -> None:
        for key in sorted(keys & {"window", "stride", "max_clip"}):
            if (seconds := getattr(self, key)) is not None and seconds < MIN_CUT_SECONDS:
                raise UsageError(f"{key} is {seconds:g}: it must be at least {MIN_CUT_SECONDS:g} seconds")
        if keys & {"frames", "size"} and (pixels := (self.frames or 1) * self.size**2) > MAX_SAMPLE_PIXELS:
            raise UsageError(
                f"{self.frames} frames of size {self.size} are {pixels:,} pixels in a sample,"
                f" and the limit is {MAX_SAMPLE_PIXELS:,}"
            )

    @field_validator(
        "sampling", "short_clips", "resize", "crop", "interpolation", "text_style", "storage",
        "jpeg_subsampling", "cut", "decoding", mode="before",
    )  # fmt: skip
    @classmethod
    def _choice_as_typed(cls, value: object) -> object:
        return str(value).lower() if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.sampling == "fps" and self.fps is None:
            raise ValueError("sampling 'fps' needs a rate: set fps")
        if self.fps is not None and self.sampling != "fps":
            raise ValueError(f"fps has no effect with sampling {self.sampling!r}: set sampling to 'fps'")
        if self.cut == "window" and self.window is None:
            raise ValueError("cut 'window' needs a length: set window")
        if self.cut != "window" and (self.window or self.stride):
            raise ValueError("window and stride need cut set to 'window'")
        if self.cut == "none" and (self.min_clip or self.max_clip):
            raise ValueError("min_clip and max_clip need cut; min_duration and max_duration are the filters")
        self._check_storage()
        for name in ("clip", "duration", "resolution", "aspect", "fps", "caption"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low is not None and high is not None and low > high:
                raise ValueError(f"min_{name} ({low:g}) is above max_{name} ({high:g})")
        return self

    @property
    def stores_clips(self) -> bool:
        """Whether a sample holds its whole span at `store_fps`, and not `frames` chosen frames."""
        return self.storage == "mp4"

    def _check_storage(self) -> None:
        if self.resize == "keep" and self.storage not in ("jpeg", "mp4"):
            raise ValueError(f"resize 'keep' needs storage 'jpeg' or 'mp4', not {self.storage!r}")
        if self.storage != "mp4":
            for key in _MP4_KEYS:
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(
                        f"{key} has no effect with storage {self.storage!r}: set storage to 'mp4'"
                    )
        elif self.size % 2:
            raise ValueError(f"size is {self.size}: storage 'mp4' needs an even one")
        elif (self.sampling, self.short_clips) != ("uniform", "repeat"):
            raise ValueError(
                "sampling and short_clips have no effect with storage 'mp4': it holds the whole span at"
                " store_fps, and the loader chooses the frames"
            )

    @model_serializer(mode="wrap")
    def _as_stored(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """A reader of format version 1 refuses keys that it does not know, so its recipes leave them out."""
        unused = [] if self.storage == "mp4" else [*_MP4_KEYS]
        unused += ["decoding"] if self.decoding == "exact" else []
        return {key: value for key, value in dump(self).items() if key not in unused}

    @classmethod
    def load(cls, name_or_file: str | PathLike[str], /, **overrides: Any) -> Self:
        """Read a recipe that ships with `prep` by its name, or a TOML file by its path."""
        shipped = {file.stem: file for file in sorted(bundled("configs").glob("*.toml"))}
        file = shipped.get(str(name_or_file), Path(name_or_file))
        if not file.is_file():
            raise UsageError(f"recipe {str(name_or_file)!r} is not a file or one of {', '.join(shipped)}")
        try:
            return cls(**tomllib.loads(file.read_text(encoding="utf-8-sig")) | overrides)
        except (OSError, ValueError) as error:
            raise UsageError(f"recipe {name_or_file}: {error}") from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some settings changed."""
        with _explained():
            changed = self.model_validate(self.model_dump(exclude_unset=True) | changes)
        changed._check_limits({key for key in changes if getattr(changed, key) != getattr(self, key)})
        return changed


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UsageError("; ".join(_explain(problem) for problem in error.errors())) from None


def _explain(problem: Any) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    key = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        near = get_close_matches(key, Recipe.model_fields, n=1)
        return f"unknown key {key!r}" + (f" (did you mean {near[0]!r}?)" if near else "")
    return f"{key} is {problem['input']!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}"
