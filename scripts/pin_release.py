"""Make the fixtures of tests/released with a release: python scripts/pin_release.py CHECKOUT

CHECKOUT has no tests of its own: make it with `git archive COMMIT prep configs tokenizers`.
It writes format-N.tar.xz, with tiny datasets and what the release loaded from them, and interface.json, with
the release's names, arguments and flags. It needs the extras `score` and `train-tokenizer`.
"""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

if len(sys.argv) != 2 or not Path(sys.argv[1], "prep/__init__.py").is_file():
    sys.exit(__doc__)
CHECKOUT, REPOSITORY = Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[1]
sys.path[:0] = [str(CHECKOUT), str(REPOSITORY)]

import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402
from PIL import Image  # noqa: E402

import prep  # noqa: E402
from tests.built import write_manifest  # noqa: E402
from tests.media import paint, write_video  # noqa: E402
from tests.released import interface, usage  # noqa: E402
from tests.released.usage import BUILDS, LATER_BUILDS, SELECTION, SMALL, build_arguments, command  # noqa: E402

HOME = usage.MADE_IN
ROWS = [
    ("a.mp4", "a red wave rolls in"),
    ("late.mp4", "a video that comes late"),
    ("sub/b.mkv", "green stripes drift", 0.5, 1.5),
    ("a.mp4", "squares blink on a wave"),
    ("sub/b.mkv", "the stripes go on", 1, 2),
    ("broken.mp4", "not a video at all"),
    ("./c_000001_000003.mp4", "синие волны"),
    ("a.mp4", ""),
    ("a.mp4", "a short moment", 0.5, 0.6),
]
NEW_ROWS = [("d.mp4", "one more wave"), ("d.mp4", "the end of one more wave", 1, 2)]

# The command, killed just before its second shard gets its name, once the file in argv[1] is there.
KILLED = """
import os, re, runpy, signal, sys, time
awaited = sys.argv.pop(1)
def watch(event, arguments):
    if event == "os.rename" and (shard := re.search(r"shards/0*([1-9]\\d*)\\.tar$", str(arguments[1]))):
        while shard[1] != "1" or not os.path.exists(awaited):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
runpy.run_module("prep", run_name="__main__")
"""


def write_inputs() -> None:
    for folder in ("media/sub", "late", "archives", "temporary"):
        (HOME / folder).mkdir(parents=True)
    names = "media/a.mp4", "media/sub/b.mkv", "media/c_000001_000003.mp4", "media/d.mp4", "late/late.mp4"
    options = {"g": "6", "crf": "34", "preset": "veryfast"}
    videos = [
        write_video(HOME / name, 24, fps=12, size=(48, 32), first=1111 * number, options=options)
        for number, name in enumerate(names)
    ]
    (HOME / "media/broken.mp4").write_text("This is not a video.\n" * 10)
    write_manifest(HOME / "media/clips.csv", ROWS)
    write_manifest(HOME / "media/more.csv", ROWS + NEW_ROWS)
    spellings = [videos[0], "sub/b.mkv", "./c_000001_000003.mp4", "sub/../d.mp4", "../late/late.mp4"]
    write_manifest(HOME / "media/spellings.csv", [(name, "a wave") for name in spellings])
    write_tar(HOME / "archives/0.tar", videos)
    write_tar(HOME / "late/1.tar", videos[:2])
    write_later_inputs(videos)
    (HOME / "captions.txt").write_text("\n".join(row[1] for row in ROWS + NEW_ROWS))
    command("tokenizer", "train", HOME / "captions.txt", HOME / "tokenizer", "--vocab-size", 70)


def write_later_inputs(videos: list[Path]) -> None:
    """The containers that format 2 added, photos, and a video whose picture starts after its sound."""
    folders = {name: HOME / "later" / name for name in ("zip", "gz", "photos")}
    for folder in folders.values():
        folder.mkdir(parents=True)
    rows = [(video.name, f"a wave in {video.stem}") for video in videos]
    with (
        zipfile.ZipFile(folders["zip"] / "v.zip", "w") as zipped,
        tarfile.open(folders["gz"] / "v.tar.gz", "w:gz") as tar,
    ):
        for video in videos:
            zipped.write(video, video.name)
            tar.add(video, video.name, filter=anonymous)
    for name in ("zip", "gz"):
        write_manifest(folders[name] / "m.csv", rows)
    for number in range(8):
        Image.fromarray(paint(1111 * number, 48, 32)).save(folders["photos"] / f"{number}.jpg")
    write_manifest(
        folders["photos"] / "m.csv", [(f"{n}.jpg", "a wave") for n in range(8)], ("image", "caption")
    )
    cells = [(folders["photos"] / f"{number}.jpg").read_bytes() for number in range(4)]
    pq.write_table(pa.table({"image": cells, "caption": ["a wave"] * 4}), HOME / "later/cells.parquet")
    late = (
        "-f",
        "lavfi",
        "-i",
        "sine=d=3:r=8000",
        "-itsoffset",
        "1",
        "-i",
        videos[0],
        "-c:v",
        "copy",
        "-b:a",
        "8k",
    )
    subprocess.run(["ffmpeg", "-v", "error", *late, HOME / "later/sound-first.mkv"], check=True)
    write_manifest(HOME / "later/sound-first.csv", [("sound-first.mkv", "a wave", 1, 1.5)])


def write_tar(path: Path, videos: list[Path]) -> None:
    with tarfile.open(path, "w") as tar:
        for number, video in enumerate(videos):
            members = {video.suffix: video.read_bytes(), ".txt": f"wave {number} of {path.stem}".encode()}
            for suffix, data in members.items():
                member = tarfile.TarInfo(f"{number}{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def score(out: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    folder = HOME / "tiny-clip"
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=small, vision_config=small)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessor().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("microsoft/xclip-base-patch32").save_pretrained(folder)
    command("score", out, "--model", folder)
    command("embed", out, "--model", folder)
    shutil.rmtree(folder)


def kill(awaited: Path, *arguments: object) -> None:
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "TMPDIR": str(HOME / "temporary")}
    line = [sys.executable, "-c", KILLED, *map(str, (awaited, *arguments))]
    ended = subprocess.run(line, env=environment, cwd=HOME, timeout=60)
    assert ended.returncode == -signal.SIGKILL and list(awaited.parents[1].rglob("*.partial"))


def write_datasets() -> None:
    for name in BUILDS | LATER_BUILDS:
        command(*build_arguments(HOME, HOME / name, name))
    command(*build_arguments(HOME, HOME / "spellings", "jpeg-uniform", source="media/spellings.csv"))
    score(shutil.copytree(HOME / "jpeg-uniform", HOME / "scored"))
    command("select", HOME / "scored", HOME / "selected", *SELECTION)

    command("select", HOME / "photos", HOME / "train", "--split", "train", "--val-share", 0.5)
    command("rewrite", HOME / "photos", HOME / "rewritten", "--context-length", 8)
    kill(HOME / "killed-gz/receipts/000000.json", *build_arguments(HOME, HOME / "killed-gz", "gz"))

    out = HOME / "killed-selection"
    kill(out / "shards/000000.tar", "select", HOME / "scored", out, *SELECTION)
    for name, like in (("killed", "jpeg-uniform"), ("killed-tars", "tars"), ("killed-windows", "windows")):
        kill(HOME / name / "receipts/000000.json", *build_arguments(HOME, HOME / name, like))
        assert list((HOME / name).glob("plan/claims/*"))
    command(*build_arguments(HOME, HOME / "stopped", "jpeg-uniform", max_rejected=1), status=1)
    assert 0 < len(list(HOME.glob("stopped/shards/*.tar"))) < len(usage.info(HOME / "jpeg-uniform")["shards"])

    for name in ("jpeg-uniform", "uint8-uniform", "float16-uniform", "windows", "tars"):
        usage.grow(HOME, shutil.copytree(HOME / name, HOME / f"{name}-grown"), name).unlink()
    recipe = prep.Recipe(
        tokenizer=str(HOME / "tokenizer"), size=20, frames=2, resize="pad", context_length=16
    )
    prep.Processor(recipe).save_pretrained(HOME / "processor")


def record() -> dict[str, object]:
    grown = HOME / "jpeg-uniform-grown"
    finished = (
        "jpeg-uniform",
        "uint8-uniform",
        "float16-uniform",
        "scored",
        "selected",
        grown.name,
        "mp4",
        "keep",
    )
    state = usage.state_after_two_steps(grown)
    return {
        "libraries": usage.libraries(),
        "loaded": {name: usage.loaded(HOME / name) for name in finished},
        "state": state,
        "resumed": usage.resumed(grown, state),
        "processed": {name: usage.processed(HOME, HOME / name) for name in ("processor", "jpeg-uniform")},
        "sides": {
            name: usage.sides(HOME / name, HOME / "scratch" / name) for name in ("spellings", "tars-grown")
        },
    }


def list_interface() -> dict[str, object]:
    """`build_dataset` takes the flags of `prep build` and the keys of a recipe; each is given its default."""
    keywords: dict[str, object] = {}
    for flag, (takes_value, default) in interface.flags("build").items():
        if flag not in ("-h", "--help", "--config", "--dry-run", "--quiet") and not flag.startswith("--no-"):
            value = int(default) if default and default.isdigit() else default
            keywords[flag[2:].replace("-", "_")] = value if takes_value else False
    keywords |= prep.Recipe().model_dump() | {"part": "0/1"}
    given = keywords | SMALL | {"tokenizer": HOME / "tokenizer"}
    result = prep.build_dataset(HOME / "media/clips.csv", HOME / "scratch/keywords", **given)
    return interface.listing(HOME, result) | {"keywords of build_dataset": keywords}


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main() -> None:
    target = REPOSITORY / "tests/released"
    if HOME.exists():
        sys.exit(f"{HOME} is in the way: the fixtures are made there")
    try:
        write_inputs()
        write_datasets()
        (HOME / "recorded.json").write_text(json.dumps(record()))
        (target / "interface.json").write_text(json.dumps(list_interface(), indent=1) + "\n")
        shutil.rmtree(HOME / "scratch")
        with tarfile.open(
            target / f"format-{usage.info(HOME / 'mp4')['format_version']}.tar.xz", "w:xz"
        ) as archive:
            for path in sorted(HOME.iterdir()):
                archive.add(path, path.name, filter=anonymous)
    finally:
        shutil.rmtree(HOME)


if __name__ == "__main__":
    main()
