"""torchvision's `VideoClips`, on real timestamps and the planned decode."""

import operator
import os
import warnings
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, Self

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import video_utils
from torchvision.datasets.utils import tqdm

from prep.errors import MediaError, UsageError
from prep.video.audio import read_audio
from prep.video.index.frame_index import FrameIndex
from prep.video.reader import VideoReader
from prep.video.timeline import Timeline

_DERIVED = ("video_pts", "video_fps", "clips", "resampling_idxs", "cumulative_sizes")


class VideoClips(video_utils.VideoClips):
    """Every run of `clip_length_in_frames` frames in some videos.

    It differs from torchvision's class on purpose:

    - Resampling uses real timestamps and exact arithmetic. At 25 to 6 fps, frame 30 is source frame 125,
      where torchvision's float32 steps give 124.
    - An unreadable video has no clips and is listed in `unreadable`. It does not end the scan.
    - Index -1 is the last clip of the last video.
    - Missing audio is an empty tensor, and broken audio is an error.
    - Frames are as displayed: pixel aspect, tone mapping and deinterlacing are applied.
    """

    video_paths: list[Any]
    _timelines: list[Timeline]

    @property
    def unreadable(self) -> dict[str, str]:
        """Why each video that has no clips for being unreadable is so, by its path."""
        pairs = zip(self.video_paths, self._timelines, strict=True)
        return {os.fspath(path): timeline.error for path, timeline in pairs if timeline.error}

    @property
    def metadata(self) -> dict[str, Any]:
        """torchvision's keys, and one more. Plain values and tensors, so `torch.load` takes it."""
        return super().metadata | {"video_timelines": [tuple(timeline) for timeline in self._timelines]}

    def subset(self, indices: list[int]) -> Self:
        chosen = {key: [values[index] for index in indices] for key, values in self.metadata.items()}
        return type(self)(
            chosen["video_paths"],
            self.num_frames,
            self.step,
            self.frame_rate,
            chosen,
            self.num_workers,
            output_format=self.output_format,
        )

    def compute_clips(self, num_frames: int, step: int, frame_rate: float | None = None) -> None:
        if num_frames < 1 or step < 1 or (frame_rate is not None and not 0 < frame_rate < 1e4):
            raise UsageError(
                f"clips of {num_frames} frames, {step} apart, at a rate of {frame_rate}: each must be above 0"
            )
        self.num_frames, self.step, self.frame_rate = num_frames, step, frame_rate
        resampled = (torch.from_numpy(timeline.resample(frame_rate)) for timeline in self._timelines)
        self.clips = self.resampling_idxs = [video_utils.unfold(row, num_frames, step) for row in resampled]
        self.cumulative_sizes = list(accumulate(map(len, self.clips)))

    def num_clips(self) -> int:
        return self.cumulative_sizes[-1] if self.cumulative_sizes else 0

    def get_clip_location(self, idx: int) -> tuple[int, int]:
        """The video, and the clip's number in it. A negative index counts from the end."""
        idx, count = operator.index(idx), self.num_clips()
        if not -count <= idx < count:
            raise IndexError(f"clip {idx} is out of range: there are {count}")
        video = bisect_right(self.cumulative_sizes, idx % count)
        return video, idx % count - (self.cumulative_sizes[video - 1] if video else 0)

    def get_clip(self, idx: int) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any], int]:
        """uint8 frames, float32 audio `[channels, samples]`, their rates, and the video's number."""
        video, clip = self.get_clip_location(idx)
        path, timeline = self.video_paths[video], self._timelines[video]
        frames = self.clips[video][clip].tolist()
        start, end = timeline.seconds(frames[0], frames[-1])
        stretch = (start, end) if timeline.size else (0, None)
        with _StretchReader(stretch, path, output_format=self.output_format, size=timeline.size) as reader:
            pixels = reader.read_frames(frames)
        info = {"video_fps": self.frame_rate or timeline.fps}
        audio, rate = read_audio(path, start, end)
        return pixels, torch.from_numpy(audio), info | ({"audio_fps": rate} if rate else {}), video

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._adopt(self._timelines)
        self.compute_clips(self.num_frames, self.step, self.frame_rate)

    def _compute_frame_pts(self) -> None:
        paths = self.video_paths = list(self.video_paths)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            scanned: Any = (
                DataLoader(paths, None, num_workers=self.num_workers, collate_fn=_scan)  # type: ignore[arg-type]
                if self.num_workers
                else threads.map(_scan, paths)
            )
            self._adopt(list(tqdm(scanned, total=len(paths), unit="video")))
        if unreadable := list(self.unreadable.values()):
            count = f"{len(unreadable)} of {len(paths)} videos are unreadable and have no clips"
            warnings.warn(f"{count}; `unreadable` lists them. The first: {unreadable[0]}", stacklevel=3)

    def _init_from_metadata(self, metadata: dict[str, Any]) -> None:
        self.video_paths = metadata["video_paths"]
        if len({len(values) for values in metadata.values()}) > 1:
            raise UsageError("the lists of _precomputed_metadata must have one item for each video")
        if "video_timelines" in metadata:
            self._adopt([Timeline(*timeline) for timeline in metadata["video_timelines"]])
        else:  # torchvision's own
            self._adopt(list(map(Timeline.even, map(len, metadata["video_pts"]), metadata["video_fps"])))

    def _adopt(self, timelines: list[Timeline]) -> None:
        self._timelines = timelines
        numbers = torch.arange(max((timeline.frames for timeline in timelines), default=0))
        self.video_pts = [numbers[: timeline.frames] for timeline in timelines]
        self.video_fps = [timeline.fps for timeline in timelines]


def _scan(path: Any) -> Timeline:
    try:
        with VideoReader(path) as reader:
            return Timeline.of(reader._index, reader.fps, (reader.height, reader.width))
    except MediaError as error:
        return Timeline(error=error.message)


class _StretchReader(VideoReader):
    """Indexes only some seconds, so that a clip of a long video does not cost a scan of it all."""

    def __init__(self, stretch: tuple[float, float | None], path: Any, **options: Any) -> None:
        self._stretch = stretch
        super().__init__(path, **options)

    def _scan(self) -> FrameIndex:
        return self._open().index(*self._stretch)

    def _checked(self, index: int) -> int:
        if not 0 <= index - self._index.first_frame < len(self):
            raise IndexError(f"{self._name} has no frame {index}: scan it again, without the saved metadata")
        return index - self._index.first_frame
