"""Captions that a video-language model writes."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from prep.annotate.annotator import Annotator, RunOptions, ShardWork, require_count
from prep.annotate.batches import evenly_spaced, frames_of, prepared_batches
from prep.dataset.annotations import Origin, model_record
from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.errors import UsageError


def captioner(
    reader: DatasetReader,
    model: str | os.PathLike[str],
    name: str = "generated_caption",
    *,
    prompt: str | None = None,
    frames: int = 8,
    max_tokens: int = 64,
) -> Annotator:
    require_count("frames", frames)
    require_count("max_tokens", max_tokens)
    prompt = prompt or f"Describe this {_medium(reader)} in one sentence."
    origin = {"kind": "caption", **model_record(model), "prompt": prompt}
    origin |= {"frames": frames, "max_tokens": max_tokens}
    return Annotator(name, origin, (name,), partial(_load, origin, name), "caption", "Captioning")


def _medium(reader: DatasetReader) -> str:
    return "image" if reader.recipe.frames == 1 else "video"


def _load(origin: Origin, name: str, reader: DatasetReader, options: RunOptions) -> ShardWork:
    from prep.annotate.models import ModelFiles, inference

    files, medium = ModelFiles(origin["model"]), _medium(reader)
    model = files.weights("AutoModelForImageTextToText", options)
    # Generation carries on from the end of a row, so the shorter prompts of a batch are padded at the start.
    processor = files.load("AutoProcessor", padding_side="left")
    if not (hasattr(processor, f"{medium}_processor") and processor.chat_template):
        raise UsageError(f"{origin['model']} is not a model that can be asked about {medium}s")
    if special := [token for token in (processor.image_token, "<video>") if token in origin["prompt"]]:
        raise UsageError(f"the prompt holds {special[0]}, which prep adds itself: give only the words")
    content = [{"type": medium}, {"type": "text", "text": origin["prompt"]}]
    question = processor.apply_chat_template(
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

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        for media in prepared_batches(reader, shard, prepare, options.batch_size, model.device):
            questions = [question] * len(media[f"{medium}s"])
            with inference():
                inputs = processor(text=questions, padding=True, return_tensors="pt", **media)
                inputs = inputs.to(model.device, model.dtype)
                ids = model.generate(**inputs, do_sample=False, max_new_tokens=origin["max_tokens"])
            answers = processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            yield pa.table({name: [" ".join(answer.split()) for answer in answers]})

    return work


def _as_videos(reader: DatasetReader, samples: list[Sample], most: int) -> dict[str, Any]:
    videos = [[frames_of(reader, sample, most)] for sample in samples]
    metadata = [_timing(sample.description(), most) for sample in samples]
    return {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}


def _timing(about: dict[str, Any], most: int) -> dict[str, Any]:
    """The model is told when each frame appears, counted from the start of its clip."""
    fps, duration, times = about["fps"] or 1, about["end"] - about["start"], about["timestamps"]
    indices = [max(0, round((times[at] - about["start"]) * fps)) for at in evenly_spaced(len(times), most)]
    length = max(1, round(duration * fps))
    return {"total_num_frames": length, "fps": fps, "duration": duration, "frames_indices": indices}
