"""Captions that a video-language model writes."""

import re
import weakref
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from prep.annotate.annotator import (
    PRECISION,
    Annotator,
    Model,
    ShardWork,
    evenly_spaced,
    frames_of,
    inputs_record,
    is_name,
    prepared_batches,
)
from prep.annotate.options import CaptionOptions, RunOptions
from prep.columns.table import SampleTable
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin, model_record
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.annotate.models import ModelFiles

# A column's name in braces, or in doubled ones to be left as text. Other braces, as in JSON, are text.
_SLOT = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{(\w[\w .-]*)\}")
_LONGEST_CELL = 1000  # characters


def captioner(reader: Selection, model: Model, options: CaptionOptions, progress: Progress) -> Annotator:
    if not is_name(model):
        raise UsageError("caption takes a model's folder or hub id: give a model object to `annotate`")
    prompt, inputs = options.prompt or f"Describe this {_medium(reader)} in one sentence.", {}
    if names := _columns_in(prompt):
        with closing(SampleTable(reader, progress)) as table:
            inputs = inputs_record([table.column(name) for name in names])
    origin = {"kind": "caption", **model_record(model), "prompt": prompt, **inputs}
    origin |= {"frames": options.frames, "max_tokens": options.max_tokens}
    load = partial(_load, origin, options.name, progress)
    return Annotator(options.name, origin, (options.name,), load, "caption", "Captioning")


def _medium(reader: Selection) -> str:
    return "image" if reader.recipe.frames == 1 else "video"


def _columns_in(prompt: str) -> list[str]:
    return list(dict.fromkeys(name for _, name in _SLOT.findall(prompt) if name))


class _Prompts:
    """Each sample's prompt. A cell stays text: it cannot hold the marks that structure a chat."""

    def __init__(self, reader: Selection, prompt: str, marks: list[str]) -> None:
        self._prompt, self._names = prompt, _columns_in(prompt)
        self._marks = re.compile("|".join(map(re.escape, marks)))
        self._starts = dict(zip((shard.name for shard in reader.shards), reader.starts, strict=False))
        if self._names:
            self._table = SampleTable(reader)
            weakref.finalize(self, self._table.close)

    def of(self, shard: ShardInfo) -> Iterator[str]:
        columns = []
        if self._names:
            numbers = self._starts[shard.name] + np.arange(shard.samples)
            columns = [one.to_pylist() for one in self._table.arrow(self._names, numbers).columns]
        for place in range(shard.samples):
            cells = {name: self._text(one[place]) for name, one in zip(self._names, columns, strict=True)}
            yield _SLOT.sub(partial(_filled, cells), self._prompt)

    def _text(self, cell: Any) -> str:
        values = cell if isinstance(cell, list) else [cell]
        return self._marks.sub(" ", ", ".join(str(one) for one in values if one is not None)[:_LONGEST_CELL])


def _filled(cells: dict[str, str], slot: re.Match[str]) -> str:
    return cells[slot[2]] if slot[2] else f"{{{slot[1]}}}"


def _writer(files: "ModelFiles", options: RunOptions, progress: Progress) -> Any:
    """Such models are trained in bfloat16, and many would not fit in float32 to be compared with it."""
    import torch

    from prep.annotate.layers import has_bfloat16, quicker_precisions
    from prep.annotate.models import choose_device, placed

    load, precision = partial(files.weights, "AutoModelForImageTextToText"), options.precision
    if precision == "auto" and has_bfloat16(device := choose_device(options.device)):
        model = load(torch.bfloat16)
        if "bfloat16" in quicker_precisions(model, device):
            return placed(lambda _: model, options.device, "bfloat16", progress)
        del model
    return placed(load, options.device, "float32" if precision == "auto" else precision, progress)


def _load(origin: Origin, name: str, progress: Progress, reader: Selection, options: RunOptions) -> ShardWork:
    from prep.annotate.models import ModelFiles, inference

    files, medium = ModelFiles(origin["model"]), _medium(reader)
    model = _writer(files, options, progress)
    # Generation carries on from the end of a row, so the shorter prompts of a batch are padded at the start.
    processor = files.load("AutoProcessor", padding_side="left")
    if not (hasattr(processor, f"{medium}_processor") and processor.chat_template):
        raise UsageError(f"{origin['model']} is not a model that can be asked about {medium}s")
    marks = [processor.image_token, "<video>"]
    if special := [token for token in marks if token in origin["prompt"]]:
        raise UsageError(f"the prompt holds {special[0]}, which prep adds itself: give only the words")
    marks += [token.content for token in processor.tokenizer.added_tokens_decoder.values() if token.special]
    prompts = _Prompts(reader, origin["prompt"], marks)
    metadata = {PRECISION: str(model.dtype).removeprefix("torch.")}

    def question(prompt: str) -> str:
        content = [{"type": medium}, {"type": "text", "text": prompt}]
        return processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )

    def prepare(samples: list[Sample]) -> dict[str, Any]:
        if medium == "video":
            return _as_videos(reader, samples, origin["frames"])
        # SmolVLM would enlarge a small picture and cut it into 17 tiles, at 17 times the cost.
        whole = (
            {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
        )
        return {"images": [list(frames_of(reader, sample)) for sample in samples], **whole}

    def counting(start: int, ids: Any, scores: Any) -> Any:
        progress.step(f"token {ids.shape[1] - start + 1}/{origin['max_tokens']}", lasting=True)
        return scores

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        questions = map(question, prompts.of(shard))
        for media in prepared_batches(reader, shard, prepare, options.batch_size, model.device):
            with inference(model.device):
                asked = list(islice(questions, len(media[f"{medium}s"])))
                inputs = processor(text=asked, padding=True, return_tensors="pt", **media)
                start = inputs["input_ids"].shape[1]
                ids = model.generate(
                    **inputs.to(model.device, model.dtype),
                    do_sample=False,
                    max_new_tokens=origin["max_tokens"],
                    logits_processor=[partial(counting, start)],
                )
            answers = processor.batch_decode(ids[:, start:], skip_special_tokens=True)
            yield pa.table({name: [" ".join(answer.split()) for answer in answers]}, metadata=metadata)

    return work


def _as_videos(reader: Selection, samples: list[Sample], most: int) -> dict[str, Any]:
    videos = [[frames_of(reader, sample, most)] for sample in samples]
    metadata = [_timing(sample.description(), most) for sample in samples]
    return {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}


def _timing(about: dict[str, Any], most: int) -> dict[str, Any]:
    """The model is told when each frame appears, counted from the start of its clip."""
    fps, duration, times = about["fps"] or 1, about["end"] - about["start"], about["timestamps"]
    indices = [max(0, round((times[at] - about["start"]) * fps)) for at in evenly_spaced(len(times), most)]
    length = max(1, round(duration * fps))
    return {"total_num_frames": length, "fps": fps, "duration": duration, "frames_indices": indices}
