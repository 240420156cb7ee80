"""Batch encoding against ruCLIP's processor, open_clip's tokenizer and transformers', with equal ids.

Warm runs encode captions that no contender has seen, after the others have filled its cache. Cold runs start
from a new object, whose loading is not timed.
"""

import importlib.util
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import prep
from benchmarks.harness import Bench, Timing
from prep.bundled import bundled

BATCH = 256
Encode = Callable[[list[str]], torch.Tensor]


def ruclip_class() -> Any:
    """Loaded by its file, because importing the package needs an old huggingface_hub."""
    package: Any = importlib.util.find_spec("ruclip")
    spec: Any = importlib.util.spec_from_file_location(
        "ruclip", Path(package.origin).with_name("processor.py")
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.RuCLIPProcessor


def ids_of(processor: Any, **options: Any) -> Encode:
    return lambda captions: processor(text=captions, **options)["input_ids"]


def timed(load: Callable[[], Encode], seen: list[str], captions: list[str]) -> Timing:
    encode = load()
    for text in (seen, captions):
        batches = [text[first : first + BATCH] for first in range(0, len(text), BATCH)]
        started = time.perf_counter()
        for batch in batches:
            encode(batch)
    return Timing(time.perf_counter() - started)


def run(bench: Bench) -> None:
    from open_clip.tokenizer import SimpleTokenizer
    from transformers import AutoTokenizer

    file = bench.clips.parent / "annotations/captions_en_msrvtt.txt"
    if not file.is_file():
        bench.note("Tokenizer", f"not run: it needs captions, one a line, in {file}")
        return
    captions = file.read_text(encoding="utf-8").splitlines()
    random.Random(0).shuffle(captions)
    seen, unseen = captions[: len(captions) * 3 // 4], captions[len(captions) * 3 // 4 :]

    rounds = 4 * bench.rounds  # a run takes a twentieth of a second
    english, xclip = bundled("tokenizers") / "english", prep.Recipe.load("xclip").tokenizer
    padded = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    peers: dict[str, tuple[str, Callable[[], Encode]]] = {
        "ruCLIP's processor": ("default", lambda: ids_of(ruclip_class().from_pretrained(english))),
        "open_clip": ("openai-clip", SimpleTokenizer),
        "transformers": ("xclip", lambda: ids_of(AutoTokenizer.from_pretrained(xclip), **padded)),
    }
    for peer, (recipe, load_peer) in peers.items():
        loaders = {"prep": lambda recipe=recipe: ids_of(prep.Processor(recipe)), peer: load_peer}
        ours, theirs = (load()(unseen[:2000]) for load in loaders.values())
        torch.testing.assert_close(ours, theirs)
        for state, history, target in (("warm", seen, 10), ("cold", [], None)):
            contenders = {name: partial(timed, load, history, unseen) for name, load in loaders.items()}
            title = f"Tokenizer against {peer}, {state}"
            bench.race(title, contenders, items=len(unseen), unit="captions", target=target, rounds=rounds)
