"""Finding folders of frames, loose or in archives, and telling them from folders of stills."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

from prep.errors import MediaError, Reason
from prep.media.archives import without_ending
from prep.media.frame_folder import FORMATS, FRAME_SUFFIXES, FrameFolder, numbers_in, series_of
from prep.media.listing import composed, database
from prep.media.members import Archives, member_path
from prep.media.ref import MediaRef
from prep.media.stream import stream_members

_FOLDERS_SEEN, _FRAMES_SEEN = 5, 12
_WHITE = 240
_LARGEST_FRAME = 4096 * 2304  # pixels; larger pictures are taken for photos


def frames_at(folder: str, rate: float) -> MediaRef:
    return MediaRef(folder, FrameFolder(f"{folder.rpartition('/')[2]}.mov", rate))


class PackedClips:
    """The folders of pictures in zips and plain tars. An archive with pictures at its top is one too."""

    def __init__(self, archives: Archives) -> None:
        self._archives = archives

    def each(self, rate: float) -> Iterator[tuple[str, str, MediaRef]]:
        """Each with its archive and its path."""
        return (_clip(one, rate) for (one,) in self._clips.execute("SELECT fields FROM clips ORDER BY rowid"))

    def find(self, name: str, rate: float) -> MediaRef:
        """The one whose path ends so. Raises `MediaError` when there is none, or several."""
        rows = self._clips.execute("SELECT fields FROM clips WHERE name = ?", [_last(name)])
        found = [
            (f"{path} in {archive}", media)
            for archive, path, media in (_clip(one, rate) for (one,) in rows)
            if any(f"/{place}{path}".endswith(f"/{name}") for place in ("", f"{without_ending(archive)}/"))
        ]
        if not found:
            raise self._archives.absent(f"no folder of frames called {name!r}")
        if len(found) > 1:
            cause = f"{name!r} can be {found[0][0]} or {found[1][0]}: give its folder in the row"
            raise MediaError(Reason.MALFORMED_ROW, cause)
        return found[0][1]

    @cached_property
    def _clips(self) -> Any:
        for archive in self._archives.streams:
            advice = "frames are not read from a compressed or remote tar: unpack it, or make it a plain tar"
            self._archives.problems[archive] = MediaError(Reason.UNSUPPORTED, advice)
        pictures = (
            [path.rpartition("/")[0] or without_ending(archive), archive, path, *media.stored()]
            for archive, path, media in self._archives.sorted_members(streams=False)
            if path.lower().endswith(FRAME_SUFFIXES)
        )
        stored = database(
            "pictures (folder, fields)", ([ascii(one[0]), json.dumps(one)] for one in pictures), "folder"
        )
        rows = (json.loads(one) for (one,) in stored.execute("SELECT fields FROM pictures ORDER BY folder"))
        clips = (clip for _, run in groupby(rows, lambda row: row[0]) for clip in _clips_among(list(run)))
        return database("clips (name, fields)", clips, "name")


def _clip(fields: str, rate: float) -> tuple[str, str, MediaRef]:
    archive, path, location, places = json.loads(fields)
    return archive, path, MediaRef(location, FrameFolder(f"{path.rpartition('/')[2]}.mov", rate, 0, places))


def _clips_among(frames: list[Any]) -> Iterator[tuple[str, str]]:
    """A folder may go on in the next archive. Where the names of its frames repeat, it is another clip's."""
    is_one, clips = len({path for _, _, path, *_ in frames}) == len(frames), defaultdict(list)
    for frame in frames:
        clips[is_one or frame[1]].append(frame)
    for own in clips.values():
        folder, archive, _, location, _ = own[0]
        places = {path.rpartition("/")[2]: [at * (at != location), one] for *_, path, at, one in own}
        yield (
            _last(folder),
            json.dumps([archive, folder, location, json.dumps(places, separators=(",", ":"))]),
        )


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
