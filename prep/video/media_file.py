"""Opening a path, bytes or a file object as one video stream, and nothing but that."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from io import BufferedReader, BytesIO, RawIOBase
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from prep.errors import MediaError, Reason
from prep.pixels.image_files import is_animation, is_image
from prep.video.index import matroska
from prep.video.index.scan import check_frame_count, is_mp4

Media = str | os.PathLike[str] | bytes | IO[bytes]

MAX_FRAME_PIXELS = 2**26
_SMALL_IMAGE_BYTES = 1 << 18  # opening such a file a second time would cost more than keeping it

# Only formats that hold their own data: a playlist or a concat list would make FFmpeg open what it names.
# The audio formats are here so that such a file can be called what it is.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,mxf,nut,ivf,rm,dv,wtv,swf,yuv4mpegpipe,"
    "h264,hevc,obu,m4v,mpegvideo,mp3,wav,flac,aac,ac3,eac3,aiff,amr,caf"
)


class _View(RawIOBase):
    """A shared file object with a position of its own."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(self._at)
        self._file.seek(offset, whence)
        self._at = self._file.tell()
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._at)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class MediaFile:
    """Media that exists and is not empty. It can be opened any number of times.

    Readers that must decode the whole file to index it call `beat` for each frame, as a sign of life.
    """

    def __init__(self, media: Media, beat: Callable[[], None] = lambda: None) -> None:
        self.beat = beat
        self.media: str | IO[bytes]
        if isinstance(media, str | os.PathLike):
            self.media = os.path.abspath(media)  # a name such as "rtp:x" must not become a protocol
        else:
            self.media = BytesIO(media) if isinstance(media, bytes | bytearray | memoryview) else media
        self._content = media if isinstance(media, bytes) else None
        with self.file() as file:
            self.head = file.read(128)
            self.size = file.seek(0, os.SEEK_END)
            self._is_image = is_image(self.head)
            if self._is_image and self.size <= _SMALL_IMAGE_BYTES:
                file.seek(0)
                self._content = file.read(self.size)
        if not self.head:
            raise MediaError(Reason.EMPTY_FILE, "the file is empty")

    @contextmanager
    def file(self) -> Iterator[IO[bytes]]:
        if self._content is not None:
            yield BytesIO(self._content)
            return
        if not isinstance(self.media, str):
            yield BufferedReader(_View(self.media))
            return
        try:
            if not stat.S_ISREG(os.stat(self.media).st_mode):
                raise MediaError(Reason.UNREADABLE, "it is not a regular file")
            file = open(self.media, "rb")  # noqa: SIM115
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise MediaError(Reason.MISSING, "the file does not exist") from None
        except OSError as error:
            raise MediaError(Reason.UNREADABLE, f"the file cannot be read: {error.strerror}") from None
        with file:
            yield file

    def for_library(self) -> str | IO[bytes]:
        """The path, or a file object that no other reader moves."""
        return self.media if isinstance(self.media, str) else BufferedReader(_View(self.media))

    @property
    def is_still(self) -> bool:
        return self._is_image and not self.is_animation

    @cached_property
    def is_animation(self) -> bool:
        if not self._is_image or self.head.startswith(b"\xff\xd8"):
            return False
        with self.file() as file:
            return is_animation(self.head, file)

    @property
    def is_mp4(self) -> bool:
        return self.head[4:8] == b"ftyp"

    @property
    def shorter_than_declared(self) -> bool:
        """Whether a Matroska or AVI header promises more bytes. Their demuxers just stop, and say nothing."""
        if self.head.startswith(b"RIFF"):
            declared = int.from_bytes(self.head[4:8], "little")
            return self.size < declared < 2**32 - 1
        return self.size < matroska.declared_size(self.head)

    def open(self) -> InputContainer:
        container = self._open({"max_pixels": str(MAX_FRAME_PIXELS)})
        if all(stream.codec_context is None or stream.width for stream in container.streams.video):
            return container
        container.close()  # FFmpeg hides a size that is over the limit, but the rejection should name it
        return self._open({"skip_frame": "all"})

    @property
    def is_described_in_header(self) -> bool:
        return self.is_mp4 or self.head.startswith(matroska.MAGIC)

    def probed_start(self) -> int | None:
        """The first moment of any stream, in microseconds. `open` may not read far enough to know it."""
        with self._open({"max_pixels": str(MAX_FRAME_PIXELS)}, probe=True) as container:
            return container.start_time

    def _open(self, codec_options: dict[str, str], *, probe: bool = False) -> InputContainer:
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
        if self.is_described_in_header and not probe:
            # These headers say all that is needed, so probing need not decode a frame.
            options["probesize"] = "32"
            codec_options["skip_frame"] = "all"
        try:
            return av.open(
                self.for_library(),
                "r",
                container_options=options,
                options=codec_options,
                metadata_errors="replace",
            )
        except av.FFmpegError as error:
            raise self._why_closed(error) from None

    def _why_closed(self, error: av.FFmpegError) -> MediaError:
        if self.is_mp4:
            return MediaError(Reason.TRUNCATED, "the MP4's index is missing or damaged; is it cut short?")
        if self.shorter_than_declared:
            return MediaError(Reason.TRUNCATED, "the file is cut short")
        if isinstance(error, OSError):
            return MediaError(Reason.UNREADABLE, f"the file cannot be read: {error.strerror}")
        return MediaError(Reason.NOT_MEDIA, "it is not a video or an image in a known format")


def pick_stream(container: InputContainer) -> VideoStream:
    """The stream that FFmpeg ranks first, cover art aside. The demuxer is told to skip all others."""
    videos = [
        stream for stream in container.streams.video if Disposition.attached_pic not in stream.disposition
    ]
    if not videos:
        kind = "audio but no video" if container.streams.audio else "no video stream"
        raise MediaError(Reason.NO_VIDEO, f"the file has {kind}")
    best = container.streams.best("video")
    chosen = next((stream for stream in videos if stream is best), videos[0])
    if chosen.codec_context is None:
        raise MediaError(Reason.UNSUPPORTED, "there is no decoder for the video's codec")
    if chosen.width * chosen.height > MAX_FRAME_PIXELS:
        raise MediaError(Reason.TOO_LARGE, f"its frames have more than {MAX_FRAME_PIXELS:,} pixels")
    if is_mp4(chosen):  # other formats only estimate their count, so their frames are counted in the scan
        check_frame_count(chosen.frames)
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = Discard.all
    return chosen
