"""What users do with `prep`, through its public names and its command alone.

scripts/pin_release.py does these things with a release and records the results. The tests do them again.
"""

import gc
import hashlib
import io
import json
import runpy
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path
from unittest import mock

import av
import simplejpeg

import prep

MADE_IN = Path("/tmp/prep-release")  # Stored plans hold absolute paths, which all begin with this one.
SMALL = {"size": 16, "frames": 3, "context_length": 12, "shard_size": 3, "workers": 1}
STORAGES = ("jpeg", "uint8", "float16")
SAMPLINGS = ("uniform", "fps", "random", "cheapest", "keyframes")

# The source and the settings of each dataset that was built in one go. Frames are chosen before they are
# stored, so one exact storage shows every sampling mode.
BUILDS = {
    f"{storage}-{sampling}": (
        "media/clips.csv",
        {"storage": storage, "sampling": sampling} | ({"fps": 4} if sampling == "fps" else {}),
    )
    for storage in STORAGES
    for sampling in (SAMPLINGS if storage == "uint8" else ["uniform"])
} | {
    "windows": ("media/clips.csv", {"cut": "window", "window": 1}),
    "tars": ("archives", {}),
}
LATER_BUILDS = {
    "mp4": ("media/clips.csv", {"storage": "mp4", "audio": True}),
    "keep": ("media/clips.csv", {"resize": "keep", "decoding": "fast"}),
    "zip": ("later/zip/m.csv", {}),
    "gz": ("later/gz/m.csv", {}),
    "parquet": ("later/cells.parquet", {"frames": 1}),
    "photos": ("later/photos/m.csv", {"frames": 1}),
    "sound-first": ("later/sound-first.csv", {}),
}
SELECTION = ("--where", "row != 2", "--dedup")
TRAINING = {"seed": 5, "crop": 12, "flip": True, "frames": 2}


def libraries():
    """The versions that decide the bytes of a frame."""
    return {"av": av.__version__, "simplejpeg": simplejpeg.__version__}


def command(*arguments, status=0):
    """What the command printed. It runs in this process, as a new one would cost a second each time."""
    printed, handler = io.StringIO(), signal.getsignal(signal.SIGTERM)
    argv = mock.patch.object(sys, "argv", ["prep", *map(str, arguments)])
    try:
        with argv, mock.patch.object(gc, "freeze"), redirect_stdout(printed), redirect_stderr(printed):
            runpy.run_module("prep", run_name="__main__")
    except SystemExit as end:
        assert (end.code or 0) == status, printed.getvalue()
    finally:
        signal.signal(signal.SIGTERM, handler)
    return printed.getvalue()


def build_arguments(home, out, like, **changes):
    """The arguments of the command that builds what `BUILDS` calls `like`."""
    source, settings = (BUILDS | LATER_BUILDS)[like]
    arguments = ["build", home / changes.pop("source", source), out, "--tokenizer", home / "tokenizer"]
    for name, value in (SMALL | settings | changes).items():
        arguments += ["--" + name.replace("_", "-")] + ([] if value is True else [value])
    return arguments


def grow(home, out, like):
    """Let the late media arrive, then append the new rows and retry the rejected ones."""
    source, name = ("archives", "archives/1.tar") if like == "tars" else ("media/more.csv", "media/late.mp4")
    (home / name).write_bytes((home / "late" / Path(name).name).read_bytes())
    command(*build_arguments(home, out, like, source=source, append=True, retry_rejected=True))
    return home / name


def info(out):
    return json.loads((out / "dataset.json").read_text())


def keys(out):
    return [item["keys"] for item in prep.Dataset(out, evaluate=True)]


def summary(batch):
    """The means of a corner stand in for the checksum under other versions of the libraries."""
    pixels = batch["pixel_values"]
    return {
        "keys": batch.get("keys"),
        "ids": batch["input_ids"].tolist(),
        "shape": [str(pixels.dtype), *pixels.shape],
        "sha256": hashlib.sha256(pixels.contiguous().numpy().tobytes()).hexdigest()[:16],
        "means": [round(mean, 3) for mean in pixels[..., :6, :6].mean((-3, -2, -1)).flatten().tolist()],
    }


def loaded(out):
    """What each way of loading gives, for evaluation and for a second epoch of training."""
    found = {}
    for mode, options in (("evaluation", {"evaluate": True}), ("training", TRAINING)):
        ways = {
            "Loader": prep.Loader(out, 2, **options),
            "Dataset": prep.Dataset(out, **options),
            "stream": prep.stream(out, **options),
        }
        for name, way in ways.items():
            way.set_epoch(1)
            found[f"{name} for {mode}"] = [summary(batch) for batch in way]
    return found


def state_after_two_steps(out):
    loader = prep.Loader(out, 2, **TRAINING)
    loader.set_epoch(3)
    list(islice(loader, 2))
    return loader.state_dict()


def resumed(out, state):
    """The rest of the state's epoch, and all of the next one."""
    loader = prep.Loader(out, 2, **TRAINING | {"seed": 0})
    loader.load_state_dict(state)
    rest = [summary(batch) for batch in loader]
    loader.set_epoch(state["epoch"] + 1)
    return rest + [summary(batch) for batch in loader]


def processed(home, folder):
    processor = prep.Processor.from_pretrained(folder)
    return [summary(processor("A red wave, rolling!", videos=home / "media/a.mp4"))]


def sides(out, scratch):
    """The keys on each side of some splits."""
    found = {}
    for side, seed in (("train", 0), ("val", 0), ("val", 1), ("val", 2)):
        name = f"{side}-{seed}"
        command("select", out, scratch / name, "--split", side, "--val-share", 0.5, "--seed", seed)
        found[name] = keys(scratch / name)
    return found
