"""Finding folders of frames, loose or in archives, and telling them from folders of stills."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from prep.errors import MediaError, Reason
from prep.media.archives import without_ending
from prep.media.frame_folder import FORMATS, FRAME_SUFFIXES, FrameFolder, numbers_in, series_of
from prep.media.listing import composed, database
from prep.media.members import Archives, member_path
from prep.media.ref import GivenBytes, MediaRef
from prep.media.spool import Spool
from prep.media.stream import stream_members

_FOLDERS_SEEN, _FRAMES_SEEN = 5, 12
_SPOOLED = "frames:"
_WHITE = 240
_LARGEST_FRAME = 4096 * 2304  # pixels; larger pictures are taken for photos


def frames_at(folder: str, rate: float) -> MediaRef:
    return MediaRef(folder, FrameFolder(f"{folder.rpartition('/')[2]}.mov", rate))


class _Clip(NamedTuple):
    archive: str
    path: str
    location: str  # of its first frame's archive, or else a digest of its frames
    places: str  # as `FrameFolder.packed`

    def media(self, rate: float) -> MediaRef:
        name = f"{self.path.rpartition('/')[2]}.mov"
        if self.location.startswith(_SPOOLED):
            return MediaRef(f"{self.location}@{rate}", GivenBytes(0, name))
        return MediaRef(self.location, FrameFolder(name, rate, 0, self.places))


class PackedClips:
    """The folders of pictures in archives. An archive with pictures at its top is one too.

    A `tar.gz` has a clip's frames in any order and cannot be read again for each, so they wait in a spool.
    """

    def __init__(self, archives: Archives) -> None:
        self._archives, self._spool = archives, Spool()

    def each(self, rate: float) -> Iterator[tuple[str, str, MediaRef]]:
        """Each with its archive and its path."""
        return ((one.archive, one.path, one.media(rate)) for one in self._where("1 = ?", 1))

    def find(self, name: str, rate: float) -> MediaRef:
        """The one whose path ends so. Raises `MediaError` when there is none, or several."""
        found = [
            one
            for one in self._where("name = ?", _last(name))
            if any(
                f"/{top}{one.path}".endswith(f"/{name}") for top in ("", f"{without_ending(one.archive)}/")
            )
        ]
        if not found:
            raise self._archives.absent(f"no folder of frames called {name!r}")
        if len(found) > 1:
            both = " or ".join(f"{one.path} in {one.archive}" for one in found[:2])
            raise MediaError(Reason.MALFORMED_ROW, f"{name!r} can be {both}: give its folder in the row")
        return found[0].media(rate)

    def read(self, location: str) -> Any:
        """The bytes of a spooled clip, the `MediaError` that it has, or None when there is no such clip."""
        digest, _, rate = location.partition("@")
        for clip in self._where("location = ?", ascii(digest)) if digest.startswith(_SPOOLED) else ():
            try:
                return FrameFolder("", float(rate), 0, clip.places).read(digest, self._spool)
            except MediaError as error:
                return error
        return None

    def _where(self, condition: str, value: Any) -> Iterator[_Clip]:
        rows = self._clips.execute(f"SELECT fields FROM clips WHERE {condition} ORDER BY rowid", [value])
        return (_Clip(*json.loads(fields)) for (fields,) in rows)

    def _pictures(self) -> Iterator[tuple[str, str, str, Any]]:
        """Each one's archive, its path, and the two values that say where its bytes are."""
        for archive, path, media in self._archives.sorted_members(streams=False):
            if path.lower().endswith(FRAME_SUFFIXES):
                yield archive, path, *media.stored()
        for archive in self._archives.streams:
            try:
                for member, read in stream_members(archive):
                    if (path := member_path(member.name) or "").lower().endswith(FRAME_SUFFIXES):
                        _, start, size = self._spool.add([data := read()])
                        place = ["spool", start, size, xxh3_128_hexdigest(data)]
                        yield self._archives.short_name(archive), path, _SPOOLED, place
            except MediaError as error:
                self._archives.problems[archive] = error

    @cached_property
    def _clips(self) -> Any:
        last: dict[str, tuple[int, str]] = {}  # the last picture in each archive: its offset and its folder

        def pictures() -> Iterator[tuple[str, str]]:
            for archive, path, location, place in self._pictures():
                folder = path.rpartition("/")[0] or without_ending(archive)
                last[archive] = max(last.get(archive, (0, "")), (place[1], folder))
                yield ascii(folder), json.dumps([folder, archive, path, location, place])

        def is_whole(folder: str, archive: str) -> bool:
            """An archive may break off inside its last folder, and a `tar.gz` be damaged anywhere."""
            reason = broken.get(archive)
            return not reason or (reason is Reason.TRUNCATED and last[archive][1] != folder)

        stored = database("pictures (folder, fields)", pictures(), "folder")
        broken = {self._archives.short_name(one): why.reason for one, why in self._archives.problems.items()}
        rows = (json.loads(one) for (one,) in stored.execute("SELECT fields FROM pictures ORDER BY folder"))
        folders = (list(run) for _, run in groupby(rows, itemgetter(0)))
        clips = (
            one for own in folders if all(is_whole(*row[:2]) for row in own) for one in _clips_among(own)
        )
        fields = ([_last(clip.path), ascii(clip.location), json.dumps(clip)] for clip in clips)
        made = database("clips (name, location, fields)", fields, "name")
        made.execute("CREATE INDEX by_location ON clips (location)")
        return made


def _clips_among(frames: list[Any]) -> Iterator[_Clip]:
    """A folder may go on in the next archive. Where the names of its frames repeat, it is another clip's."""
    is_one, clips = len({path for _, _, path, *_ in frames}) == len(frames), defaultdict(list)
    for frame in frames:
        clips[is_one or frame[1]].append(frame)
    for own in clips.values():
        folder, archive, _, location, _ = own[0]
        if spooled := sorted((path, place[-1]) for *_, path, at, place in own if at == _SPOOLED):
            location = _SPOOLED + xxh3_128_hexdigest(ascii(spooled).encode())
        places = {path.rpartition("/")[2]: [at * (at != location), one] for *_, path, at, one in own}
        yield _Clip(archive, folder, location, json.dumps(places, separators=(",", ":")))


def _last(path: str) -> str:
    return ascii(composed(path.rpartition("/")[2]))


def folder_of_frames(files: Iterable[tuple[str, MediaRef]], archives: Archives) -> str | None:
    """One of the first folders, when most of them hold the frames of a video and not separate pictures."""
    folders: dict[str, dict[str, MediaRef]] = {}
    for path, media in islice(files, 10_000):
        folder, _, name = path.rpartition("/")
        if folder in folders or len(folders) < _FOLDERS_SEEN:
            folders.setdefault(folder, {})[name] = media
    runs = {folder: run for folder, own in folders.items() if (run := _run_of(own))}
    if 2 * len(runs) <= len(folders):
        return None
    pictures = _contents({media for run in runs.values() for media in run}, archives)
    found = [folder for folder, run in runs.items() if _follow([pictures.get(one, b"") for one in run])]
    return found[0] if 2 * len(found) > len(folders) else None


def _run_of(files: dict[str, MediaRef]) -> list[MediaRef]:
    """Some neighbours from the middle of pictures that are numbered in even steps."""
    pictures = [name for name in files if name.lower().endswith(FRAME_SUFFIXES)]
    series = (list(run) for _, run in groupby(sorted(pictures, key=series_of), series_of))
    names = max(series, key=len, default=[])
    names.sort(key=numbers_in)
    middle = names[max((len(names) - _FRAMES_SEEN) // 2, 0) :][:_FRAMES_SEEN]
    steps = [sum(numbers_in(b)[0]) - sum(numbers_in(a)[0]) for a, b in pairwise(middle)]
    is_even = len(steps) > 1 and 0 < max(steps) <= 2 * min(steps)
    return [files[name] for name in middle] if is_even and 3 * len(names) >= len(files) else []


def _contents(wanted: set[MediaRef], archives: Archives) -> dict[MediaRef, bytes]:
    """Those that can be read. A `tar.gz` is read no further than to the last of them."""
    found, sought = {}, {media.name: media for media in wanted if media.is_streamed}
    for media in wanted.difference(sought.values()):
        with suppress(MediaError, OSError), media.open() as data:
            data = Path(data).read_bytes() if isinstance(data, str) else data
            found[media] = data if isinstance(data, bytes) else data.read()
    for archive in archives.streams if sought else ():
        with suppress(MediaError):
            for member, read in stream_members(archive):
                if one := sought.pop(member_path(member.name) or "", None):
                    found[one] = read()
                if not sought:
                    return found
    return found


def _follow(pictures: list[bytes]) -> bool:
    """Whether pictures of one size differ from the next far less than their own parts differ.

    Products on white are that alike too, so there the difference must also grow from frame to frame.
    """
    import numpy as np
    from PIL import Image

    sizes, small = set(), []
    try:
        for data in pictures:
            with Image.open(io.BytesIO(data), formats=FORMATS) as image:
                sizes.add(image.size)
                if len(sizes) > 1 or image.width * image.height > _LARGEST_FRAME:
                    return False
                image.draft("L", (64, 64))
                small.append(np.asarray(image.convert("L").resize((16, 16)), float))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
    frames, steps = np.array(small), (1, 2, len(small) // 2 + 1)
    near, second, far = (np.median((frames[n:] - frames[:-n]).std(axis=(1, 2))) for n in steps)
    detail = frames.std(axis=(1, 2)).mean()
    if np.median(frames[:, [0, 0, -1, -1], [0, -1, 0, -1]].min(axis=1)) > _WHITE:
        return bool(near < min(0.2 * detail, 0.5 * far, 0.8 * second))
    return bool(far > 0 and near < max(0.4 * detail, 0.7 * min(detail, far)))
