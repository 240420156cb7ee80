"""A folder for each class, loose or in archives, as UCF101, Kinetics and ImageNet have."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import PurePosixPath
from typing import Any

from prep.errors import Reason, UsageError
from prep.manifest.cells import Captions, class_code, needs, words
from prep.manifest.class_names import CLASS_CODE, about_codes, read_class_names
from prep.manifest.entries import SPLIT_WORD, Entry, Reader, RowError, split_name
from prep.manifest.folders.samples import about_frames, about_text
from prep.manifest.folders.sidecars import CAPTIONS, files_in
from prep.manifest.layouts import Choice, Layout
from prep.manifest.locating import MediaRoot
from prep.media.archives import without_ending
from prep.media.clips import folder_of_frames, frames_at
from prep.media.files import MEDIA_SUFFIXES, standing, suffix
from prep.media.finding import files_near
from prep.media.frame_folder import FRAME_SUFFIXES
from prep.media.ref import MediaRef

_NO_CLASS = re.compile(
    rf"{SPLIT_WORD.pattern}[\W_]?\d*|(video|(jpeg)?image|img|clip|(raw)?frame)s?|data|media|jpg|rgb"
    r"|(part|batch|fold|shard)[\W_]?\d+",
    re.IGNORECASE,
)
_NUMBER_FIRST = re.compile(r"\d{3}\.|n\d{8}[-_]|(\d+\.\s*|\d{2,}[-_ ])(?=\D)")
_NAMES_FILE = re.compile(r"(?i).*(class|label|synset|words|categor|name|mapping).*\.(txt|json|[ct]sv)")
_NO_SAMPLES = re.compile(r"(?i)(masks|segmentations|annotations|thumbnails|@eaDir)/|@eaDir")
_ABOUT = re.compile(r"(?i)(asset|doc|example|fig|figure|img|preview|sample)s?|static")  # a README's pictures
_FEW = 20

_Path = tuple[str, ...]  # of a folder


def read_classes(root: MediaRoot, choice: Choice) -> Reader:
    layout, is_forced = choice.named_layout("classes"), choice.forced is not None
    captions = Captions([], layout.template or ["{label}"] * (is_forced and not choice.options.uncaptioned))
    captions.require_in([{"label": "", "folder": ""}], "a folder of classes")
    # A README's few pictures beside archives are no samples, unless they are in several folders.
    loose = list(islice(_files(root, layout, is_packed=False), _FEW + 1))
    is_packed = bool(root.archives) and len(loose) <= _FEW and len({one[2] for one in loose} - {()}) < 2

    def files() -> Iterator[tuple[str, str, _Path, MediaRef]]:
        for archive, path, steps, media in _files(root, layout, is_packed):
            if archive and is_forced and not steps:  # the archive is the class
                archive, _, name = archive.rpartition("/")
                steps = (without_ending(name),)
            yield archive, path, steps, media

    folders = {steps: path for _, path, steps, _ in files()}  # each with one of its files
    clips = {path for _, path, _, _ in files()} if layout.frame_rate and not layout.template else set()
    if clips and (notes := _notes(root, is_packed, clips, choice)):
        return _described(root, layout, notes, files)
    classes, doubt = _classes(root, folders, layout, is_forced)
    if not any(classes.values() if captions.templates else folders.values()):
        causes = "".join(f"; {archive}: {error}" for archive, error in root.archives.problems.items())
        if not causes and any(folders):
            raise UsageError(
                f"the folders in {root.location} are not named after classes, as {folders[max(folders)]} "
                "shows: give the table that has the labels, or pass --layout classes to take those names"
            )
        if not causes and len(root.archives.locations) > 1:
            causes = ". If each archive is a class, pass --layout classes"
        raise UsageError(f"{root.location} has no folders of videos or images to take labels from{causes}")
    labels, unnamed = _labels(root, set(filter(None, classes.values())), layout)
    if "label" in needs(captions.templates) and layout.class_names is None:
        doubt = doubt or unnamed or _about_namesakes(root, classes, labels)
    if layout.frame_rate and not layout.label_levels and len(labels) == 1 and any(islice(files(), 1, None)):
        steps = tuple(step for step in min(folders) if not _NO_CLASS.fullmatch(step))
        doubt = _about_levels(
            root, (*steps, folders[min(folders)].rpartition("/")[2]), "is in the only class"
        )
    doubt = doubt if captions.templates else None
    if not (layout.frame_rate or layout.label_levels or (is_forced and not captions.templates)):
        named = ((f"{archive}/{path}".lstrip("/"), media) for archive, path, _, media in files())
        if (clip := folder_of_frames(named, root.archives)) is not None:
            levels = f"--label-levels {max(map(len, folders))}"
            doubt = about_frames(root, clip, levels if captions.templates else "--layout classes")
    doubt = doubt or (
        None
        if is_forced
        else _about_the_rest(root, [one[2] for one in loose if one[2]] if is_packed else None)
    )

    cells = {own: {"label": label, "folder": "/".join(own)} for own, label in labels.items()}
    texts = {own: captions.take(row) for own, row in cells.items()}

    def entries() -> Iterator[Entry]:
        for archive, path, steps, media in files():
            own = classes[steps]
            split = next((step for step in steps if SPLIT_WORD.fullmatch(step) and step not in own), None)
            for text in texts.get(own) or [None]:
                entry = Entry(path, path, text, extra=cells.get(own), split=split or _split_of(archive))
                entry.path, entry.member = media
                entry.error = None if own else RowError(Reason.EMPTY_CAPTION, "it is in no folder of a class")
                yield entry
        yield from _broken(root)

    def content() -> Iterator[bytes]:
        return (ascii(entry.source).encode() for entry in entries())

    has_splits = choice.options.split is not None and any(entry.split for entry in entries())
    return Reader(layout, entries, content, has_splits, given=root.clips.read, doubt=doubt)


def _notes(root: MediaRoot, is_packed: bool, clips: set[str], choice: Choice) -> dict[str, str]:
    """The captions that lie beside folders of frames, by those folders."""
    notes = {}
    for place in root.archives.locations if is_packed else [root.location]:
        for file in files_in(place, []):
            if file.kind in CAPTIONS and (path := posixpath.normpath(file.stem)) in clips:
                with suppress(RowError):  # It is too large for a caption.
                    notes[path] = file.text(choice.encoding)
    return {path: text for path, text in notes.items() if not about_text(Entry("", "a.mov", text))}


def _described(root: MediaRoot, layout: Layout, notes: dict[str, str], files: Callable[[], Any]) -> Reader:
    def entries() -> Iterator[Entry]:
        for archive, path, steps, (location, member) in files():
            split = next(filter(SPLIT_WORD.fullmatch, steps), None) or _split_of(archive)
            yield Entry(path, path, notes.get(path), split=split, path=location, member=member)
        yield from _broken(root)

    def content() -> Iterator[bytes]:
        return (ascii((entry.source, entry.caption)).encode() for entry in entries())

    return Reader(layout, entries, content, any(one.split for one in entries()), given=root.clips.read)


def _broken(root: MediaRoot) -> Iterator[Entry]:
    for archive, error in root.archives.problems.items():
        yield Entry(archive, archive.rpartition("/")[2], error=RowError(error.reason, error.message))


def _files(root: MediaRoot, layout: Layout, is_packed: bool) -> Iterator[tuple[str, str, _Path, MediaRef]]:
    """Each medium with its archive, its path, and the folders that may name its class."""
    found: Iterator[tuple[str, str, MediaRef]]
    if (rate := layout.frame_rate) and not is_packed:
        pictures = (path for path in root.listing.starting("") if path.lower().endswith(FRAME_SUFFIXES))
        clips = dict.fromkeys(path.rpartition("/")[0] for path in pictures)
        clips = {one: None for one in clips if one} or clips  # pictures above the folders are no clip
        found = (("", clip or ".", frames_at(root.join(clip or "."), rate)) for clip in clips)
    elif is_packed:
        found = root.clips.each(rate) if rate else root.archives.sorted_members()
    else:
        found = (("", path, MediaRef(root.join(path))) for path in _without_twins(root.listing.starting("")))
    for archive, path, media in found:
        steps = tuple(path.split("/"))
        # A clip that is in no class's folder is named after its class itself.
        is_own = rate and path != "." and (layout.label_levels or all(map(_NO_CLASS.fullmatch, steps[:-1])))
        yield archive, path, steps if is_own else steps[:-1], media


def _without_twins(paths: Iterator[str]) -> Iterator[str]:
    """The media, without a video's thumbnail or a picture's copy in a rare format."""
    media = (path for path in paths if suffix(path) in MEDIA_SUFFIXES)
    for _, run in groupby(media, lambda path: path.rpartition(".")[0]):
        twins = list(run)
        yield from (one for one in twins if not twins[1:] or standing(one) == min(map(standing, twins)))


def _about_the_rest(root: MediaRoot, folders: list[_Path] | None) -> str | None:
    """Loose folders are read, or else archives. An archive that was unpacked beside itself loses nothing."""
    unread = [root.join("/".join(one)) for one in folders or () if not _ABOUT.fullmatch(one[0])]
    for archive in root.archives.locations if folders is None else ():
        media = (file.name for file in files_in(archive, []) if file.kind in MEDIA_SUFFIXES)
        if (name := next(media, None)) and not root.listing.named(PurePosixPath(name).stem):
            unread.append(archive)
    advice = "pass --layout classes to leave it out, and add it with --append as a source of its own"
    return f"{unread[0]} holds media too, which would not be read: {advice}" if unread else None


def _split_of(archive: str) -> str | None:
    """That of `train.zip` or `val/0.tar`. `train_val.zip` is in neither."""
    found = set(map(split_name, SPLIT_WORD.findall(archive)))
    return found.pop() if len(found) == 1 else None


def _classes(
    root: MediaRoot, folders: Collection[_Path], layout: Layout, is_forced: bool
) -> tuple[dict[_Path, _Path], str | None]:
    """The levels of each folder that name its class, and any doubt about them."""
    inside: dict[_Path, set[str]] = defaultdict(set)
    for folder in folders:
        for at, step in enumerate(folder):
            inside[folder[:at]].add(step)
    shelves = {}  # folders such as `train` and `images`. But a train can be a class among others.
    for parent, names in inside.items():
        usual = set(filter(_NO_CLASS.fullmatch, names))
        below = (name for step in usual for name in inside.get((*parent, step), ()))
        are_classes = usual != names and all(map(_NO_CLASS.fullmatch, below))
        shelves[parent] = usual & (set() if is_forced else {"images", "videos"}) if are_classes else usual
    levels = {
        one: tuple(step for at, step in enumerate(one) if step not in shelves[one[:at]]) for one in folders
    }
    if is_forced and not any(levels.values()):
        return {folder: folder[-1:] for folder in folders}, None
    if layout.label_levels:
        first, *_, last = map(int, [*layout.label_levels.split("-")] * 2)
        return {folder: steps[first - 1 : last] or steps[-1:] for folder, steps in levels.items()}, None
    levels |= {folder: () for folder, steps in levels.items() if _NO_SAMPLES.search("/".join(steps))}
    classes, above, doubt = {}, dict[_Path, _Path](), None
    filled = set(filter(None, levels.values()))
    for folder, steps in levels.items():
        # Places and SUN file their classes under their first letters, and some have two levels.
        letters = (at for at in range(1, len(steps)) if steps[at - 1] == steps[at][0].strip("0123456789"))
        own = classes[folder] = steps[next(letters, -1) :]
        outer = tuple(step for step in steps[: -len(own)] if not SPLIT_WORD.search(step))
        if outer and above.setdefault(own, outer) != outer:
            doubt = _about_levels(root, steps, f"would share its label with {'/'.join(above[own] + own)}")
        if outer in filled and own != steps:
            doubt = _about_levels(root, steps, "lies in a class that has files of its own")
    numbered = [own for own in above if re.search(r"\d", own[-1]) and not _NUMBER_FIRST.match(own[-1])]
    if len(set(above.values())) > 1 and 3 * len(numbered) > 2 * len(above):
        sign = "is named like a clip, whose frames --layout frames would take"
        doubt = _about_levels(root, max(levels.values(), key=len), sign)
    return classes, doubt


def _about_levels(root: MediaRoot, steps: _Path, sign: str) -> str:
    labels = {str(level): step for level, step in enumerate(steps, 1)} | {f"1-{len(steps)}": " ".join(steps)}
    choices = ", ".join(f"--label-levels {level} for {words(label)!r}" for level, label in labels.items())
    return f"{'/'.join(steps)} in {root.location} {sign}. Choose its label: {choices}"


def _about_namesakes(root: MediaRoot, classes: dict[_Path, _Path], labels: dict[_Path, Any]) -> str | None:
    """Folders side by side are different classes."""
    seen: dict[tuple[_Path, str], _Path] = {}
    for folder, own in classes.items():
        place = folder[: folder.index(own[0])] if own else ()
        if labels.get(own) and (other := seen.setdefault((place, labels[own]), own)) != own:
            return (
                f"{'/'.join(other)} and {'/'.join(own)} in {root.location} would both be {labels[own]!r}: "
                "pass --class-names FILE, whose names are taken as they are, or put {folder} in the template"
            )
    return None


def _labels(root: MediaRoot, classes: set[_Path], layout: Layout) -> tuple[dict[_Path, Any], str | None]:
    """Each class in words, and any doubt about those."""
    codes = {own: "/".join(own) for own in sorted(classes)}
    if layout.class_names:
        tables = [read_class_names(layout.class_names, codes.values())]
    elif doubt := about_codes(root.location, layout.changed(template=["{label}"]), codes.values()):
        tables, wanted = [], {class_code(code) for code in codes.values() if CLASS_CODE.fullmatch(code)}
        for file in files_near(root.folder, lambda name: bool(_NAMES_FILE.fullmatch(name)), depth=1):
            with suppress(UsageError):
                names = read_class_names(file, codes.values(), must_fit=True)
                tables += [names] if wanted <= names.keys() else []
        if len({tuple(names[code] for code in wanted) for names in tables}) != 1:
            return dict(codes), doubt
    else:
        # CUB has `001.Black_footed_Albatross`. The numbers stay where only they tell two classes apart.
        bare = {own: code[at.end() :] for own, code in codes.items() if (at := _NUMBER_FIRST.match(code))}
        is_numbering = any(re.match(r"0|n|\d+\.", code) for code in codes.values())
        texts = bare if is_numbering and len(set(bare.values())) == len(codes) else codes
        return {own: words(text.replace("/", " ")) for own, text in texts.items()}, None
    return {own: tables[0].get(class_code(code)) for own, code in codes.items()}, None
