"""One open video: its index, and its frames by the quickest way that can be verified."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from importlib import import_module
from typing import Any, Self, TypeVar

import av

from prep.errors import MediaError
from prep.video.decode import Declined, PacketDecoder
from prep.video.decode.in_order import InOrder
from prep.video.decode.nvdec import require_fit
from prep.video.decode.plan import PacketRun, damage, plan, verified
from prep.video.decode.pyav import PyAVDecoder
from prep.video.index.frame_index import FrameIndex, UntrustedIndex
from prep.video.index.scan import Scan, build_index, is_mp4, orphans, scan_from_start
from prep.video.index.window import has_sample_table, has_windows, scan_window
from prep.video.media_file import MediaFile

T = TypeVar("T")

# A span that starts earlier than this is scanned from the start of the file.
WINDOW_SECONDS = 10


class OpenVideo:
    def __init__(
        self,
        source: MediaFile,
        decoder: str = "pyav",
        device: str = "cpu",
        threads: int = 1,
        *,
        fast: bool = False,
    ) -> None:
        self._source, self._decoder, self._device = source, decoder, device
        # Other decoders always deblock, and the frames that they leave to PyAV must look like their own.
        self._pyav = PyAVDecoder(source, threads, deblock=not fast or (decoder, device) != ("pyav", "cpu"))
        self._in_order: tuple[InOrder, FrameIndex] | None = None
        self._scanned: tuple[float | None, Scan, FrameIndex] | None = None  # from the start, until when
        self.codec = self._pyav.stream.codec_context.codec.canonical_name
        self.declared_rate: Fraction | None = self._pyav.stream.average_rate
        # Why PyAV last decoded frames that were asked of another decoder or device.
        self.fell_back = "worker on the CPU" if decoder == "pyav" and device != "cpu" else ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if chosen := self.__dict__.pop("_chosen", None):
            chosen.close()
        self._pyav.close()
        self._in_order = None

    @property
    def pixel_aspect(self) -> Fraction:
        return self._pyav.pixel_aspect

    @cached_property
    def first_picture(self) -> av.VideoFrame:
        return self._pyav.first_picture(in_order=False)

    @property
    def has_sample_table(self) -> bool:
        return has_sample_table(self._pyav.stream)

    def index(self, start: float = 0, until: float | None = None) -> FrameIndex:
        """An index that covers at least these seconds."""
        if self._in_order is None:
            try:
                inside = start > WINDOW_SECONDS and has_windows(self._pyav.stream)
                index = (self._window(start, until) if inside else None) or self._from_start(until)[1]
            except UntrustedIndex:
                self._distrust()
        if self._in_order is not None:
            index = self._in_order[1]
        return replace(index, truncated=True) if not index.truncated and self._is_cut_short else index

    def lead(self, index: FrameIndex) -> int:
        """The ticks from where a player and `ffmpeg -ss` begin to count, to the first picture."""
        if index.origin is None or (self._source.is_described_in_header and index.origin <= 0):
            return 0  # the usual file, which then needs no second look
        if self._start is None:
            return 0
        return max(index.origin - round(Fraction(self._start, av.time_base) / index.time_base), 0)

    @cached_property
    def _start(self) -> int | None:
        container: Any = self._pyav.stream.container
        start = container.start_time
        if not self._source.is_described_in_header:
            return start
        if start is None or (start > 0 and len(container.streams) > 1):
            start = self._source.probed_start()
        return start and max(start, 0)  # an encoder's warm-up before 0 is not played

    @cached_property
    def _is_cut_short(self) -> bool:
        stream = self._pyav.stream
        if is_mp4(stream) and len(table := stream.index_entries):
            return table[-1].pos + table[-1].size > self._source.size
        return self._source.shorter_than_declared

    def _from_start(self, until: float | None) -> tuple[Scan, FrameIndex]:
        if self._scanned is None or self._scanned[0] != until:
            scan = scan_from_start(self._pyav.from_start(), until)
            index = build_index(self._pyav.stream, scan)
            self._pyav.kept = index.pts, scan.kept
            self._check_opening(scan, index)
            self._scanned = until, scan, index
        return self._scanned[1:]

    def _check_opening(self, scan: Scan, index: FrameIndex) -> None:
        """Decode a little where headers alone do not settle what is shown."""
        if orphans(scan) and self._pyav.first_picture(in_order=True).pts != index.pts[index.packet_of[0]]:
            raise UntrustedIndex
        if self.codec == "h264" and self._pyav.stream.codec_context.field_order > 1:
            # Each field may have a packet of its own.
            for run in plan(index, range(min(len(index), 4))):
                list(verified(index, run, self._pyav.decode(index, run), lambda picture: None))

    def _window(self, start: float, until: float | None) -> FrameIndex | None:
        head, opening = self._from_start(0)
        origin = int(opening.pts[opening.packet_of[0]])
        try:
            window = scan_window(self._source, self._pyav.moved(), origin, start, until)
        except av.FFmpegError:
            return None
        if window is None:
            return None
        index = build_index(self._pyav.stream, window[0], origin, window[1] - orphans(head))
        return index if index.ticks[0] <= index.to_ticks(start) else None

    def _distrust(self) -> None:
        in_order = InOrder(self._source, deblock=self._pyav.deblock)
        self._in_order = in_order, in_order.count(self._pyav.from_start())

    def frames(
        self, index: FrameIndex, wanted: Iterable[int], render: Callable[[Any], T], *, every: bool = False
    ) -> Iterator[tuple[int, T | MediaError]]:
        """The distinct wanted frames in order. `every` decodes all the frames between them too.

        After `UntrustedIndex`, take a new index and choose again: that one is exact.
        """
        frames = sorted(set(wanted))
        if self._in_order is not None:
            self._leave("must be decoded in order")
            for frame in frames:
                spoiled = index.damaged[frame]
                yield frame, damage(index, frame) if spoiled else render(self._in_order[0].picture(frame))
            return
        runs = plan(index, range(frames[0], frames[-1] + 1) if every and frames else frames)
        try:
            for run in runs:
                kept = sorted(set(run.frames).intersection(frames)) if every else run.frames
                yield from self._run(index, run._replace(frames=kept), render)
        except UntrustedIndex:
            self._distrust()
            raise

    def _run(
        self, index: FrameIndex, run: PacketRun, render: Callable[[Any], T]
    ) -> Iterator[tuple[int, T | MediaError]]:
        """Only PyAV on one thread says exactly where damage is, so any trouble is left to it."""
        done = 0
        for decoder in self._hasty_decoders():
            try:
                rest = run._replace(frames=run.frames[done:])
                for frame, rendered in verified(index, rest, decoder.decode(index, rest), render):
                    if isinstance(rendered, MediaError):
                        raise Declined("damaged")
                    done += 1
                    yield frame, rendered
                return
            except (Declined, UntrustedIndex) as error:
                if decoder is not self._pyav:
                    self._leave(str(error) or "pictures are missing or out of order")
        rest = run._replace(frames=run.frames[done:])
        yield from verified(index, rest, self._pyav.decode(index, rest), render)

    def _hasty_decoders(self) -> Iterator[PacketDecoder]:
        if self._decoder != "pyav" and self._chosen is not None:
            yield self._chosen
        if self._pyav.threads > 1:
            yield self._pyav
            self._pyav.threads = 1
            self._pyav.from_start()

    def _leave(self, reason: str) -> None:
        if self._decoder != "pyav":
            self.fell_back = reason

    @cached_property
    def _chosen(self) -> PacketDecoder | None:
        module = import_module(f"prep.video.decode.{self._decoder}")
        try:
            if self._device != "cpu":
                require_fit(self._device, self.codec, self.first_picture)
            return module.open_decoder(self._source, self._pyav, self.first_picture, self._device)
        except Declined as error:
            self._leave(str(error))
            return None
