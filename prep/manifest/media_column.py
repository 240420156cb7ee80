"""Which column of a table names its media, going by the files that are there."""

from contextlib import suppress
from dataclasses import replace

from prep.errors import UsageError
from prep.manifest.cells import is_blank, plain
from prep.manifest.entries import Cells, Embedded, Entry, RowError, Table
from prep.manifest.layouts import Layout, find_column, says
from prep.manifest.locating import MediaRoot
from prep.media.files import MEDIA_SUFFIXES, STILLS, is_video_name, suffix
from prep.media.locations import is_url
from prep.media.ref import MediaRef


def kind_of_media(layout: Layout, media: str, url: str | None = None) -> str:
    """What an id stands for, going by the name of its column."""
    if layout.style == "interleaved" or "|" in media:
        return layout.holds
    if plain(media).startswith(("image", "img")):
        return "stills"
    is_video = plain(media).startswith(("video", "youtube", "clip")) or plain(url or "") == "videourl"
    return "videos" if is_video else layout.holds


def refuse_thumbnails(table: Table, media: str, name: str) -> None:
    """Pictures beside the names of videos may be their thumbnails, or frames that were taken to train on."""
    named = find_column("@file|@id|id|@url", tuple(column for column in table.columns if column != media))
    for row in table.first_rows() if named else []:
        cell, other = row.get(media), row.get(named or "")
        if isinstance(cell, Embedded) and suffix(cell.media.name) in STILLS and is_video_name(str(other)):
            raise UsageError(
                f"{name} has pictures in {media!r} and names of videos in {named!r}: "
                "say which to take with --media-column"
            )


def media_columns(
    name: str, layout: Layout, usual: str | None, rows: list[Cells], root: MediaRoot
) -> list[str]:
    """Those that name existing files, where they win over the one with a usual name, or tie with it."""
    layout = layout.changed(holds=kind_of_media(layout, usual or ""))

    def cells(column: str | None) -> list[str]:
        return ["" if is_blank(cell := row.get(column or "")) else str(cell).strip() for row in rows]

    def has_names(column: str | None) -> bool:
        return any(suffix(cell) in MEDIA_SUFFIXES and not is_url(cell) for cell in cells(column))

    def files(column: str | None) -> dict[int, MediaRef]:
        found = (locate(Entry(name, cell), layout, root) for cell in cells(column))
        return {at: one for at, one in enumerate(found) if one and (one.member or root.has(one.location))}

    others = [
        column
        for column in rows[0]
        if column not in (usual, *layout.caption) and not says(column, "derived")
        if any(isinstance(row.get(column), str) and not row[column].isdecimal() for row in rows)
    ]
    # What is in a `tar.gz` is not known yet, so there only a bare `id` gives way.
    if usual and others and plain(usual) != "id" and root.archives.streams:
        return []
    for column in others if usual and not find_column("@start|@span", tuple(rows[0])) else ():
        # `video_id` and `clip_id`: each caption would get the whole video.
        is_finer = find_column("@file|@id", (column,)) and len(set(cells(column))) > len(set(cells(usual)))
        if is_finer and any(is_video_name(clip.name) for clip in files(column).values()) and files(usual):
            return [str(usual), column]
    named = list(filter(has_names, others))
    is_id = usual and not has_names(usual) and not any(map(is_url, cells(usual)))
    if not (others if is_id else named) or (usual and not is_id and (is_url(root.location) or files(usual))):
        return []
    own, rivals = files(usual), dict[str, dict[int, MediaRef]]()
    kinds = {is_video_name(one.name) for one in own.values()}
    kinds = kinds or {layout.holds == "videos", layout.holds != "stills"}
    for column in named if own or not is_id else others:
        found = {at: media for at, media in files(column).items() if is_video_name(media.name) in kinds}
        if found.items() - own.items() and found not in rivals.values():
            rivals[column] = found
    return list(rivals)


def locate(entry: Entry, layout: Layout, root: MediaRoot) -> MediaRef | None:
    """Where a row of any content would be looked for. None for a clip that is cut already."""
    with suppress(RowError, UsageError):
        if 0 < len(entry.source) < 1024 and not (entry.path or "\0" in entry.source or is_url(entry.source)):
            media, span = root.locate(replace(entry, folder=entry.place.rpartition("/")[0]), layout)
            return None if span else media
    return None
