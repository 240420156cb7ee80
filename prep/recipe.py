"""Everything that changes the bytes of a dataset, as one validated value."""

import tomllib
from collections.abc import Set
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from prep.bundled import bundled
from prep.errors import UsageError
from prep.options import Flag, Options

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

VIDEO_FRAMES = 8
MIN_CUT_SECONDS = 0.001  # for window, stride and max_clip
MAX_SAMPLE_PIXELS = 2**30  # of a sample's frames together
_MP4_KEYS = ("store_fps", "mp4_crf", "audio")


class Storage(NamedTuple):
    """What a storage can hold. Its code is the file of its name in `dataset/payloads/`."""

    any_shape: bool = False  # frames that are not square
    whole_clips: bool = False


STORAGES = {
    "jpeg": Storage(any_shape=True),
    "uint8": Storage(),
    "float16": Storage(),
    "mp4": Storage(any_shape=True, whole_clips=True),
}

_Positive = Annotated[float, Field(gt=0)]
_Count = Annotated[int, Field(gt=0)]
_Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Recipe(Options):
    """How media and captions become samples. docs/recipes.md explains each key."""

    # Which frames. `frames=None` becomes 8, or 1 when the source holds only stills.
    frames: Annotated[
        Annotated[int, Field(gt=0, le=1000)] | None, Flag("Frames in a sample.", "N", "8; 1 for stills")
    ] = None
    sampling: Annotated[
        Literal["uniform", "fps", "random", "cheapest", "keyframes"],
        Flag("uniform, fps, random, cheapest or keyframes.", "MODE"),
    ] = "uniform"
    fps: Annotated[_Positive | None, Flag("The rate for --sampling fps.", "RATE")] = None
    seed: Annotated[_Seed, Flag("The seed for --sampling random.", "N")] = 0
    short_clips: Annotated[
        Literal["repeat", "interpolate"], Flag("repeat or interpolate, for too few frames.", "HOW")
    ] = "repeat"

    # How they look.
    size: Annotated[int, Field(gt=0, le=4096), Flag("A frame's side in pixels.", "N")] = 224
    resize: Annotated[
        Literal["crop", "pad", "stretch", "keep"], Flag("crop, pad, stretch, or keep the aspect.", "HOW")
    ] = "crop"
    crop: Literal["torchvision", "transformers", "ruclip"] = "torchvision"
    interpolation: Annotated[Literal["bicubic", "bilinear"], Flag("bicubic or bilinear.", "FILTER")] = (
        "bicubic"
    )
    tonemap: bool = True
    deinterlace: bool = True
    decoding: Annotated[
        Literal["exact", "fast"], Flag("exact, or fast with slightly other pixels.", "HOW")
    ] = "exact"
    mean: tuple[float, float, float] = CLIP_MEAN
    std: tuple[_Positive, _Positive, _Positive] = CLIP_STD

    # Captions.
    tokenizer: Annotated[str, Flag("A tokenizer's folder or hub id.", "FOLDER|ID")] = "english"
    context_length: Annotated[int, Field(ge=3, le=65536), Flag("Tokens in a caption, with padding.", "N")] = (
        77
    )
    text_style: Literal["native", "open_clip"] = "native"

    # Storage.
    storage: Annotated[
        Literal[*STORAGES],  # type: ignore[valid-type]
        Flag(f"{', '.join(STORAGES)}. mp4 holds whole clips.", "KIND"),
    ] = "jpeg"
    jpeg_quality: Annotated[int, Field(ge=1, le=100), Flag("From 1 to 100.", "N")] = 90
    jpeg_subsampling: Literal["420", "422", "444"] = "420"
    store_fps: Annotated[float, Field(ge=0.01, le=240), Flag("The rate of a stored clip.", "RATE")] = 8.0
    mp4_crf: Annotated[int, Field(ge=1, le=51)] = 23
    audio: Annotated[bool, Flag("Keep a stored clip's sound.")] = False
    shard_size: Annotated[_Count, Flag("Planned samples in a shard.", "N")] = 1000
    shuffle: Annotated[_Seed | None, Flag("Mix the samples with this seed.", "SEED")] = None

    # Cutting long videos into clips, in seconds.
    cut: Annotated[
        Literal["none", "window", "scenes"], Flag("Split videos: none, window or scenes.", "HOW")
    ] = "none"
    window: Annotated[_Positive | None, Flag("A clip's length for --cut window.", "SECONDS")] = None
    stride: Annotated[
        _Positive | None, Flag("From one window's start to the next.", "SECONDS", "--window")
    ] = None
    min_clip: Annotated[_Positive | None, Flag("The shortest clip that cutting gives.", "SECONDS")] = None
    max_clip: Annotated[_Positive | None, Flag("The longest clip that cutting gives.", "SECONDS")] = None
    scene_threshold: Annotated[float, Field(gt=0, le=100)] = 10.0

    # Filters. Resolution is the displayed short side, aspect is width / height, captions count characters.
    min_duration: Annotated[_Positive | None, Flag("Reject shorter spans.", "SECONDS")] = None
    max_duration: Annotated[_Positive | None, Flag("Reject longer spans.", "SECONDS")] = None
    min_resolution: Annotated[_Count | None, Flag("Reject a smaller short side.", "PIXELS")] = None
    max_resolution: Annotated[_Count | None, Flag("Reject a larger short side.", "PIXELS")] = None
    min_aspect: Annotated[_Positive | None, Flag("Reject a lower width / height.", "RATIO")] = None
    max_aspect: Annotated[_Positive | None, Flag("Reject a higher width / height.", "RATIO")] = None
    min_fps: Annotated[_Positive | None, Flag("Reject a lower frame rate.", "RATE")] = None
    max_fps: Annotated[_Positive | None, Flag("Reject a higher frame rate.", "RATE")] = None
    min_caption: Annotated[_Count | None, Flag("Reject captions with fewer characters.", "N")] = None
    max_caption: Annotated[_Count | None, Flag("Reject captions with more characters.", "N")] = None

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._check_limits(settings.keys())

    # The limits are for new settings only: a dataset that exists must open whatever they say.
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
    def frame_count(self) -> int:
        """`frames`, which a build has always settled. Without one, a recipe is for videos."""
        return self.frames or VIDEO_FRAMES

    @property
    def tokenizer_name(self) -> str:
        """What to call the tokenizer. The recipe `openai-clip` only borrows its file from another model."""
        borrowed = self.text_style == "open_clip" and self.tokenizer == self.load("openai-clip").tokenizer
        return "OpenAI CLIP's tokenizer" if borrowed else self.tokenizer

    @property
    def stores_clips(self) -> bool:
        """Whether a sample holds its whole span at `store_fps`, and not `frames` chosen frames."""
        return STORAGES[self.storage].whole_clips

    @property
    def holds_any_shape(self) -> bool:
        return STORAGES[self.storage].any_shape

    def _check_storage(self) -> None:
        if self.resize == "keep" and not self.holds_any_shape:
            raise ValueError(f"resize 'keep' needs storage 'jpeg' or 'mp4', not {self.storage!r}")
        if not self.stores_clips:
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
        changed = super().replace(**changes)
        changed._check_limits({key for key in changes if getattr(changed, key) != getattr(self, key)})
        return changed


def noun_for(recipe: Recipe) -> str:
    """What to call the samples of a dataset."""
    return "pictures" if recipe.frames == 1 and not recipe.stores_clips else "clips"
