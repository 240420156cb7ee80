"""Exact frames of one video, by number or by time."""

import operator
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch

from prep.errors import MediaError, UsageError, require_choice
from prep.pixels.geometry import Placement, Size, place
from prep.recipe import Recipe
from prep.values import Span
from prep.video.decode import choose_decoder
from prep.video.footage import Footage, index_for, open_footage
from prep.video.index.frame_index import FrameIndex, UntrustedIndex
from prep.video.media_file import Media, MediaFile
from prep.video.render.host import Renderer
from prep.video.render.look import look_of


class VideoReader:
    """A video from a path, bytes or a file object.

    Every `mode` gives the same frames: "seek" finds each on its own, "stream" decodes all from the first to
    the last, and "auto" decodes only what they depend on. `size` is a side that frames are fitted to as in a
    build, or a (height, width) that they are stretched to.

    `resize`, `interpolation`, `tonemap`, `deinterlace`, `device` and `decoder` are as in a build. `len` comes
    from the packets and not from the header. Times are a player's, so `timestamps` may begin after 0. Where
    torch has started CUDA, each reader with "nvdec" makes a CUDA context of its own, so prefer "torchcodec"
    there.
    """

    def __init__(
        self,
        path: Media,
        mode: Literal["auto", "seek", "stream"] = "auto",
        output_format: Literal["THWC", "TCHW"] = "THWC",
        device: str | torch.device = "cpu",
        decoder: Literal["pyav", "torchcodec", "vali", "nvdec"] | None = None,
        *,
        size: int | tuple[int, int] | None = None,
        resize: Literal["crop", "pad", "stretch"] = "crop",
        interpolation: Literal["bicubic", "bilinear"] = "bicubic",
        tonemap: bool = True,
        deinterlace: bool = True,
        threads: int = 1,
    ) -> None:
        require_choice("mode", mode, ("auto", "seek", "stream"))
        require_choice("output_format", output_format, ("THWC", "TCHW"))
        sides = [] if size is None else [size] * 2 if isinstance(size, int) else list(size)
        if size is not None and (len(sides) != 2 or not all(isinstance(n, int) and n > 0 for n in sides)):
            raise UsageError(f"size is {size!r}; it must be a side or a (height, width), in whole pixels")
        self._mode, self._format, self._device, self._size = mode, output_format, str(device), size
        self._recipe = Recipe(
            resize=resize,
            interpolation=interpolation,
            tonemap=tonemap,
            deinterlace=deinterlace,
            **{"size": size} if isinstance(size, int) else {},
        )
        self._lock = threading.RLock()
        self._name = os.fspath(path) if isinstance(path, str | os.PathLike) else "the video"
        self._video: Footage | None = None
        chosen = choose_decoder(decoder, self._device)
        with self._naming():
            self._video = open_footage(MediaFile(path), chosen, self._device, threads)
            self._index: FrameIndex = self._scan()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        """Close the file and free the decoder. A file object that was passed in stays open."""
        with self._lock:
            if self._video:
                self._video.close()
            self._video = None

    def __len__(self) -> int:
        return len(self._index)

    @property
    def fps(self) -> float:
        """The mean rate, from the timestamps."""
        return self._index.rate(range(len(self)), self._open().declared_rate)

    @property
    def duration(self) -> float:
        """When the last frame leaves the screen."""
        return self._index.on_clock(self._index.end)

    @property
    def timestamps(self) -> torch.Tensor:
        """When each frame appears, in seconds as a player counts them."""
        base = self._index.time_base
        return torch.from_numpy(
            (self._index.ticks + self._index.lead) * float(base.numerator) / base.denominator
        )

    @property
    def width(self) -> int:
        """As displayed, before any `size`."""
        return self._displayed[0]

    @property
    def height(self) -> int:
        return self._displayed[1]

    def __getitem__(self, key: Any) -> torch.Tensor:
        if isinstance(key, slice):
            return self.read_frames(range(len(self))[key])
        return self.read_frames(key) if np.ndim(key) else self.read_frames([key])[0]

    def __iter__(self) -> Iterator[torch.Tensor]:
        first = 0
        while first < len(self):
            # Each batch has to decode from a keyframe again, so batches are as long as 256 MiB allows.
            count = max((256 << 20) // (3 * self._shape[0] * self._shape[1]), 1)
            yield from self[first : first + count]
            first += count

    def read_frames(self, indices: Iterable[int]) -> torch.Tensor:
        """uint8 RGB frames in the order asked for. Indices may repeat, and count from the end if negative."""
        asked = [operator.index(index) for index in indices]
        return self._read(lambda: [self._checked(index) for index in asked])

    def read_frames_at(self, seconds: Iterable[float]) -> torch.Tensor:
        """The frames that are on screen at these times. Before the first appears, that is the one."""
        asked = [float(time) for time in seconds]
        return self._read(lambda: [self._frame_at(time) for time in asked])

    def _scan(self) -> FrameIndex:
        return index_for(self._open(), [Span()])

    def _checked(self, index: int) -> int:
        if not -len(self) <= index < len(self):
            raise IndexError(f"frame {index} is outside {self._name}, which has {len(self)} frames")
        return index % len(self)

    def _frame_at(self, time: float) -> int:
        if not 0 <= time < self.duration:
            raise IndexError(f"{time:g} s is outside {self._name}, which lasts {self.duration:g} s")
        return max(self._index.frame_at(self._index.to_ticks(time) - self._index.lead), 0)

    def _read(self, choose: Callable[[], list[int]]) -> torch.Tensor:
        with self._lock, self._naming():
            while True:
                try:
                    frames = self._decode(choose())
                except UntrustedIndex:
                    self._index = self._scan()
                else:
                    return frames if self._format == "THWC" else frames.permute(0, 3, 1, 2)

    def _decode(self, wanted: list[int]) -> torch.Tensor:
        video, places = self._open(), defaultdict(list)
        for position, frame in enumerate(wanted):
            places[frame].append(position)
        shape = len(wanted), *self._shape, 3
        # NumPy's large allocations get huge pages, which torch's do not.
        out: Any = np.empty(shape, np.uint8) if self._device == "cpu" else self._on_device(shape)
        render = Renderer(video, self._recipe, self._place)
        for group in [[frame] for frame in places] if self._mode == "seek" else [list(places)] * bool(places):
            for frame, rendered in video.frames(self._index, group, render, every=self._mode == "stream"):
                if isinstance(rendered, MediaError):
                    raise rendered
                pixels = rendered.pixels
                if self._device != "cpu" and isinstance(pixels, np.ndarray):
                    pixels = torch.from_numpy(pixels.copy())
                for position in places[frame]:
                    out[position] = pixels
        return torch.as_tensor(out)

    def _on_device(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _place(self, displayed: Size) -> Placement:
        """Without a `size`, a stream that changes size is scaled to that of its first frame."""
        if isinstance(self._size, int):
            return place(displayed, self._recipe)
        height, width = self._shape
        return Placement((width, height), (width, height))

    @property
    def _shape(self) -> tuple[int, int]:
        if isinstance(self._size, int):
            return self._size, self._size
        return self._size or (self.height, self.width)

    @cached_property
    def _displayed(self) -> Size:
        with self._lock, self._naming():
            return look_of(self._open().first_picture, self._open().pixel_aspect).size

    def _open(self) -> Footage:
        if self._video is None:
            raise UsageError(f"the reader of {self._name} has been released")
        return self._video

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except MediaError as error:
            message = error.message.removeprefix(f"{self._name}: ")
            raise MediaError(error.reason, f"{self._name}: {message}") from None
