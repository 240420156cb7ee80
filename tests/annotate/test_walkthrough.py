"""The walk-through of docs/annotating.md, on real clips among which faults are planted."""

import csv
import re
from pathlib import Path

import av

from tests.built import samples, write_manifest
from tests.pages import run_page

GOOD = [
    "arm_wrestling.mp4",
    "makeup_ucf.avi",
    "basketball_ucf.avi",
    "archery_hmdb.avi",
    "snow_dog.mp4",
    "boat.mp4",
    "yoga.mp4",
    "weightlifting.mp4",
]
# Each of these gets the caption of a clip that is not among the others.
WRONG = {
    "flower.webm": "sofa_720p.mp4",
    "pancake.mkv": "street_1080p.mp4",
    "silent_film.mp4": "coffee_720p.mp4",
}
# The share of each side that a copy lacks.
COPIED = {"arm_wrestling.mp4": 0, "makeup_ucf.avi": 0.05, "archery_hmdb.avi": 0.04}


def write_copy(source, path, margin):
    """Smaller, encoded again, and cropped."""
    with av.open(source) as old, av.open(path, "w") as new:
        video = old.streams.video[0]
        stream = new.add_stream("libx264", video.average_rate, {"preset": "ultrafast", "crf": "26"})
        stream.width, stream.height = video.width // 5 * 4, video.height // 5 * 4
        x, y = round(video.width * margin), round(video.height * margin)
        for frame in old.decode(video):
            pixels = frame.to_ndarray(format="rgb24")[y : frame.height - y, x : frame.width - x]
            new.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy(), "rgb24")))
        new.mux(stream.encode())
    return path


def test_the_walk_through_removes_wrong_captions_and_copies_and_eval_shows_it(corpus, tmp_path, monkeypatch):
    with (corpus / "clips.csv").open() as file:
        captions = {Path(row["video"]).name: row["caption"] for row in csv.DictReader(file)}
    clips = corpus / "clips"
    rows = [(clips / name, captions[WRONG.get(name, name)]) for name in (*GOOD, *WRONG)]
    rows += [
        (write_copy(clips / name, tmp_path / f"copy-{name}.mp4", cut), captions[name])
        for name, cut in COPIED.items()
    ]
    write_manifest(tmp_path / "clips.csv", rows)
    monkeypatch.chdir(tmp_path)

    steps = run_page("docs/annotating.md", "Embed, score and search")
    assert len(samples(tmp_path / "raw")) == len(rows)
    assert [Path(sample["source"]).name for sample in samples(tmp_path / "clean")] == GOOD
    before, after = (
        [float(share) for share in re.findall(r"recall@1 ([\d.]+)%", step.printed)]
        for step in steps
        if step.text.startswith("prep eval")
    )
    assert len(before) == 2 and max(before) < 70 and min(after) == 100
    [found] = (step.printed for step in steps if step.text.startswith("prep search"))
    assert "snow_dog.mp4" in found.splitlines()[0]
