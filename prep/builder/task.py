"""The task function, which every engine runs: one piece of media in, packed samples out."""

import json
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from prep.builder.plan.tasks import BuiltSample, MediaTask, PlannedSample
from prep.builder.runner import TaskSettings
from prep.dataset.payloads import payload_for
from prep.dataset.sample import to_npy
from prep.dataset.table import SampleRow
from prep.dataset.tar import pack_sample
from prep.errors import MediaError
from prep.media.identity import media_id
from prep.media.remote.file import unless_unread
from prep.pixels import compiled
from prep.pixels.measure import measure
from prep.values import Clip, Span
from prep.video.cutting import cut_spans
from prep.video.decode import decoder_versions
from prep.video.extract import extract_clips
from prep.video.media_file import Media, MediaFile


def load(settings: TaskSettings) -> None:
    """Import the decoder's and the storage's libraries, for all workers to share."""
    decoder_versions(settings.decoder)
    payload_for(settings.recipe)


def run_task(
    task: MediaTask, settings: TaskSettings, beat: Callable[[], None]
) -> Iterator[tuple[int, BuiltSample | list[Span] | MediaError]]:
    """Build the task's samples, or cut them into clips when they wait for that."""
    compiled.load_when_due(beat)
    try:
        with (
            nullcontext(task.fetched)
            if isinstance(task.fetched, str | bytes)
            else task.subject.open() as media
        ):
            yield from unless_unread(media, _results(media, task, settings, beat), len(task.items))
    except MediaError as error:  # only opening raises it, so no result has gone out yet
        yield from ((index, error) for index in range(len(task.items)))


def _results(
    media: Media, task: MediaTask, settings: TaskSettings, beat: Callable[[], None]
) -> Iterator[tuple[int, BuiltSample | list[Span] | MediaError]]:
    recipe, _, decoder, device = settings
    decoder = "pyav" if task.beside_gpu else decoder
    spans = [sample.span for sample in task.items]
    if task.items[0].clip is None:
        yield from enumerate(cut_spans(media, spans, recipe, threads=task.threads, beat=beat))
        return
    with MediaFile(media).file() as file:
        identity = media_id(file), file.seek(0, 2)
    for index, clip in extract_clips(
        media, spans, recipe, decoder=decoder, device=device, threads=task.threads
    ):
        yield (
            index,
            clip if isinstance(clip, MediaError) else _pack(task.items[index], clip, settings, identity),
        )


def _pack(
    sample: PlannedSample, clip: Clip, settings: TaskSettings, identity: tuple[str, int]
) -> BuiltSample:
    key = sample.key
    start, end, fps = float(clip.start), float(clip.end), float(clip.fps)
    encoded = settings.tokenizer.encode(sample.captions)
    description = {
        "source": _valid(sample.source),
        "rows": sample.rows,
        "captions": sample.captions,
        "extra": sample.extra,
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
        "txt": sample.captions[0].encode(),
        "json": json.dumps(description, ensure_ascii=False).encode(),
    }
    measures = measure(clip.host_pixels)
    lengths = encoded.lengths.tolist()
    row = SampleRow(
        key=key,
        row=sample.rows[0],
        source=_valid(sample.source),
        caption=sample.captions[0],
        captions=len(lengths),
        start=start,
        end=end,
        duration=end - start,
        fps=fps,
        width=clip.width,
        height=clip.height,
        tokens=lengths[0],
        brightness=measures.brightness,
        motion=measures.motion,
        phash=measures.phash,
        media_id=identity[0],
        media_bytes=identity[1],
        cut_from=sample.cut_from,
    )
    counts = encoded.counts() | {"cpu_fallbacks": int(bool(clip.cpu_fallback))}
    return BuiltSample(pack_sample(key, members), row, counts)


def _valid(name: str) -> str:
    """A file name need not be UTF-8; JSON and Parquet must be."""
    return name.encode(errors="backslashreplace").decode()
