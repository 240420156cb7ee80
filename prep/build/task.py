"""The task function, which every engine runs: one piece of media in, packed samples out."""

import json
from collections.abc import Iterator
from io import BytesIO

import numpy as np

from prep.build.media import open_media
from prep.build.work import Built, Job, Planned, Result, Task
from prep.dataset.table import SampleRow
from prep.dataset.tar import pack_sample
from prep.errors import MediaError
from prep.pixels.measure import measure
from prep.pixels.storage import encode_frames
from prep.values import Clip
from prep.video.cutting import cut_spans
from prep.video.extract import extract_clips


def run_task(task: Task, job: Job) -> Iterator[tuple[int, Result]]:
    spans = [sample.span for sample in task.samples]
    try:
        with open_media(task, download=job.download) as media:
            if task.samples[0].clip is None:
                yield from enumerate(cut_spans(media, spans, job.recipe, threads=task.threads))
                return
            clips = extract_clips(
                media, spans, job.recipe, decoder=job.decoder, device=job.device, threads=task.threads
            )
            for index, clip in clips:
                yield index, clip if isinstance(clip, MediaError) else _pack(task.samples[index], clip, job)
    except MediaError as error:  # only opening raises it, so no result has gone out yet
        yield from ((index, error) for index in range(len(spans)))


def _pack(sample: Planned, clip: Clip, job: Job) -> Built:
    key = sample.span.key
    start, end, fps = float(clip.start), float(clip.end), float(clip.fps)
    encoded = job.tokenizer.encode(sample.captions)
    tokens = BytesIO()
    np.save(tokens, encoded.ids)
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
    members = encode_frames(clip.pixels, job.recipe) | {
        "tokens.npy": tokens.getvalue(),
        "txt": sample.captions[0].encode(),
        "json": json.dumps(description, ensure_ascii=False).encode(),
    }
    measures = measure(clip.pixels if isinstance(clip.pixels, np.ndarray) else clip.pixels.cpu().numpy())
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
    )
    counts = encoded.counts() | {"cpu_fallbacks": int(clip.cpu_fallback)}
    return Built(pack_sample(key, members), row, counts)


def _valid(name: str) -> str:
    """A file name need not be UTF-8; JSON and Parquet must be."""
    return name.encode(errors="backslashreplace").decode()
