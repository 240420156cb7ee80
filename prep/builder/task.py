"""The task function, which every engine runs: one piece of media in, packed samples out."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import cache
from io import BytesIO
from typing import Any

from prep.builder.plan.tasks import BuiltSample, MediaTask, PlannedSample, Unusable, sample_counts
from prep.builder.runner import TaskSettings
from prep.dataset.payloads import payload_for
from prep.dataset.sample import to_npy
from prep.dataset.table import SampleRow
from prep.dataset.tar import pack_sample
from prep.errors import MediaError, Reason
from prep.media.identity import Identity, file_stamp, media_id, stamp_of
from prep.media.remote.file import unless_unread
from prep.pixels.measure import measure
from prep.values import Clip
from prep.video.cutting import cut_spans
from prep.video.decode import decoder_versions
from prep.video.extract import extract_clips
from prep.video.kind import kind_of
from prep.video.media_file import Media, MediaFile

# Each sample's index, with a `MediaError` or what its step gives: a `BuiltSample`, a list of `Span`, an
# `Identity` or a `Kind`.
Results = Iterator[tuple[int, Any]]

_REPLACED = "it has changed since it was cut into clips: the same command with --append cuts it again"
_MOVES = (
    "it moves, and this dataset of stills has one frame a sample. Build it into a new folder with --frames 8,"
    " or pass --frames 1 --retry-rejected to keep one frame of it"
)


def load(settings: TaskSettings) -> None:
    """Import the decoder's and the storage's libraries, for all workers to share."""
    decoder_versions(settings.decoder)
    payload_for(settings.recipe)


def run_task(task: MediaTask, settings: TaskSettings, beat: Callable[[], None]) -> Results:
    try:
        with task.subject.open() if task.content is None else nullcontext(task.content) as media:
            yield from unless_unread(media, _results(media, task, settings, beat), len(task.items))
    except MediaError as error:  # only opening raises it, so no result has gone out yet
        yield from ((index, error) for index in range(len(task.items)))


def _results(media: Media, task: MediaTask, settings: TaskSettings, beat: Callable[[], None]) -> Results:
    samples, step, (recipe, _, decoder, device) = task.items, task.items[0].step, settings
    # The stamp comes first, so that a file which changes meanwhile does not seem to have been read.
    if media is task.subject.location:
        stamp = file_stamp(task.subject.location) or 0
    else:
        stamp = stamp_of(getattr(media, "version", ""))
    try:
        source = MediaFile(media, beat)
    except MediaError as error:
        if error.reason is not Reason.EMPTY_FILE:
            raise
        empty = Identity(media_id(BytesIO()), stamp)
        yield from enumerate([empty if step == "identity" else _failure(error, empty)] * len(samples))
        return
    if step == "kind":
        yield from enumerate([kind_of(source)] * len(samples))
        return
    with source.file() as file:
        identity, size = Identity(media_id(file), stamp), file.seek(0, os.SEEK_END)

    if any(sample.cut_in not in (None, identity.media_id) for sample in samples):
        # It has no identity, so that an append takes the row for a new one.
        yield from enumerate([MediaError(Reason.BAD_SPAN, _REPLACED)] * len(samples))
        return

    results: Results
    spans = [sample.span for sample in samples]
    if step == "identity":
        results = enumerate([identity] * len(samples))
    elif samples[0].stills_only and _moves(source):
        results = enumerate([MediaError(Reason.NEEDS_FRAMES, _MOVES)] * len(samples))
    elif step == "cut":
        results = enumerate(cut_spans(source, spans, recipe, threads=task.threads, beat=beat))
    else:
        results = extract_clips(source, spans, recipe, decoder=decoder, device=device, threads=task.threads)
    has_changed = _watching(task.subject.location, identity) if media is task.subject.location else bool
    for index, result in results:
        if has_changed():
            yield index, MediaError(Reason.UNREADABLE, "it changed while it was being read")
            continue
        if isinstance(result, Clip):
            result = _pack(samples[index], result, settings, identity, size)
        elif isinstance(result, list):
            result = [span._replace(cut_in=identity.media_id) for span in result]
        yield index, _failure(result, identity) if isinstance(result, MediaError) else result


def _watching(path: str, identity: Identity) -> Callable[[], bool]:
    """Whether a file is no longer the one that got this id. A decoder opens it anew, by its path."""

    @cache
    def differs(stamp: int | None) -> bool:
        if stamp not in (None, identity.stamp):  # a new link or mode changes that too
            with suppress(OSError), open(path, "rb") as file:
                return media_id(file) != identity.media_id
        return False

    return lambda: differs(file_stamp(path))


def _failure(error: MediaError, identity: Identity) -> Unusable:
    return Unusable(error.reason, error.message, identity)


def _moves(source: MediaFile) -> bool:
    try:
        return kind_of(source) != "still"
    except MediaError:  # decoding gives the same error
        return False


def _pack(
    sample: PlannedSample, clip: Clip, settings: TaskSettings, identity: Identity, size: int
) -> BuiltSample:
    start, end, fps = float(clip.start), float(clip.end), float(clip.fps)
    # Captions, rows and extras go together by their places, so the rows without a caption come last.
    order = sorted(range(len(sample.rows)), key=lambda place: not sample.captions[place])
    captions = list(filter(None, sample.captions))
    encoded, first = settings.tokenizer.encode(captions), captions[0] if captions else ""
    description = {
        "source": _valid(sample.source),
        "rows": [sample.rows[place] for place in order],
        "captions": captions,
        "extra": [sample.extra[place] for place in order],
        "start": start,
        "end": end,
        "fps": fps,
        "width": clip.width,
        "height": clip.height,
        "frame_indices": clip.frame_indices,
        "timestamps": [float(time) for time in clip.timestamps],
        "synthetic": clip.synthetic,
    }
    members = payload_for(settings.recipe).encode(clip) | {
        "tokens.npy": to_npy(encoded.ids),
        "txt": first.encode(),
        "json": json.dumps(description, ensure_ascii=False).encode(),
    }
    row = SampleRow(
        key=sample.key,
        row=sample.rows[0],
        source=_valid(sample.source),
        caption=first,
        captions=len(captions),
        start=start,
        end=end,
        duration=end - start,
        fps=fps,
        width=clip.width,
        height=clip.height,
        tokens=int(encoded.lengths[0]) if captions else 0,
        **measure(clip.host_pixels)._asdict(),
    )
    if not sample.before_ids:
        row = row._replace(media_id=identity.media_id, cut_from=sample.cut_from, media_bytes=size)
    counts = sample_counts(encoded.counts(), clip.cpu_fallback)
    return BuiltSample(pack_sample(sample.key, members), row, counts, identity)


def _valid(name: str) -> str:
    """A file name need not be UTF-8; JSON and Parquet must be."""
    return name.encode(errors="backslashreplace").decode()
