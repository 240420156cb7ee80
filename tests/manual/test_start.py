"""The walk of docs/start.md, on a miniature of MSR-VTT and a tiny random X-CLIP."""

import json
import re
from pathlib import Path

import av
import numpy as np

from tests.annotate.tiny import WORDS, save_model, stored
from tests.built import rejected, samples
from tests.manifest.reading import put
from tests.packing import zipped
from tests.pages import run_page


def clip(seed):
    """Coarse noise, so that only clips with the same seed are copies."""
    with av.open("clip.mp4", "w") as file:
        stream = file.add_stream("libx264", 4, {"preset": "ultrafast"}, width=64, height=48)
        for blocks in np.random.default_rng(seed).integers(0, 256, (4, 6, 8, 3), np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(blocks.repeat(8, 0).repeat(8, 1), "rgb24")))
        file.mux(stream.encode())
    return Path("clip.mp4").read_bytes()


def annotations(numbers):
    original = {"category": 9, "url": "https://example.org/a", "start time": 137.7, "end time": 149.4}
    return json.dumps(
        [
            {"video_id": f"video{n}", "video": f"video{n}.mp4", "caption": [WORDS[n], f"a {WORDS[n]}"]}
            | original
            for n in numbers
        ]
    )


def test_the_walk_drops_what_it_says_and_trains_a_model_that_eval_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Clip 10 is a copy of clip 0, clip 11 is broken, and clip 12 is in the test set too.
    videos = {n: clip(n) for n in range(15)} | {10: clip(0), 11: clip(11)[:200]}
    files = {
        "msrvtt_train_9k.json": annotations(range(13)),
        "msrvtt_test_1k.json": annotations(range(12, 15)),
        "MSRVTT_Videos.zip": zipped({f"video/video{n}.mp4": video for n, video in videos.items()}),
    }
    put(tmp_path / "MSR-VTT", files)
    model = save_model("xclip", tmp_path / "xclip")

    steps = run_page("docs/start.md", replacing={"microsoft/xclip-base-patch32": model})

    def numbers(found):
        return [int(re.search(r"(\d+)\.mp4", one["source"])[1]) for one in found]

    raw = numbers(samples(tmp_path / "raw"))
    assert raw == [*range(11), 12] and set(numbers(rejected(tmp_path / "raw"))) == {11}
    assert "video11.mp4" in (tmp_path / "raw/report.html").read_text()
    scores = dict(zip(raw, stored(tmp_path / "raw", "score")["score"], strict=True))
    distinct = {*range(11)} - {min(0, 10, key=scores.get)}
    assert set(numbers(samples(tmp_path / "train"))) == distinct - {min(distinct, key=scores.get)}
    [training] = (step.printed for step in steps if step.text.startswith("import"))
    assert len(re.findall(r"loss \d", training)) == 2
    weights = [(folder / "model.safetensors").read_bytes() for folder in (model, tmp_path / "checkpoint")]
    assert weights[0] != weights[1]
    assert ["recall@1" in step.printed for step in steps[-2:]] == [True, True]
