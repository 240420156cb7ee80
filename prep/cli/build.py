"""`prep build`."""

from typing import Annotated, Any

import typer
from typer import Option

from prep.cli.output import say

_Text = str | None
_Texts = list[str] | None
_Int = int | None
_Number = float | None


def _flag(help: str, metavar: str | None = None, default: object = None) -> Any:
    """The default is only shown: a flag that is not given leaves the recipe's or the function's own."""
    suffix = "" if default is None else f"  [default: {default}]"
    return Option(help=help + suffix, metavar=metavar, show_default=False)


def build(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(help="A manifest (CSV, TSV, JSON, Parquet) or a dataset's folder.")
    ],
    out: Annotated[str, typer.Argument(help="The dataset's folder or URL.")],
    config: Annotated[
        str, Option(metavar="NAME|FILE", help="A recipe: clips, xclip, siglip, openai-clip, ruclip or TOML.")
    ] = "default",
    dry_run: Annotated[bool, _flag("Show what was recognised and the expected size; write nothing.")] = False,
    # The manifest
    media_root: Annotated[
        _Text, _flag("Where relative names and ids are.", "DIR|ARCHIVE|GLOB", "the manifest's folder")
    ] = None,
    layout: Annotated[_Text, _flag("Force a layout, such as webvid or panda70m.", "NAME")] = None,
    media_column: Annotated[_Text, _flag("The column of file names, ids or URLs.", "NAME")] = None,
    caption_column: Annotated[_Texts, _flag("A column of captions. Repeat it for several.", "NAME")] = None,
    caption_template: Annotated[_Texts, _flag('Make captions, as in "a video of {label}".', "TEXT")] = None,
    start_column: Annotated[_Text, _flag("The column of start times.", "NAME")] = None,
    end_column: Annotated[_Text, _flag("The column of end times.", "NAME")] = None,
    encoding: Annotated[_Text, _flag("The manifest's text encoding.", "NAME", "utf-8")] = None,
    split: Annotated[_Text, _flag("Take only the rows of this split.", "NAME")] = None,
    limit: Annotated[_Int, _flag("Take only the first rows.", "N")] = None,
    merge_cues: Annotated[
        _Number, _flag("Merge subtitle cues into clips up to this long.", "SECONDS")
    ] = None,
    language: Annotated[_Text, _flag("Which subtitles to take, such as en.", "CODE")] = None,
    # The recipe
    frames: Annotated[_Int, _flag("Frames in a sample.", "N", "8; 1 for stills")] = None,
    size: Annotated[_Int, _flag("A frame's side in pixels.", "N", 224)] = None,
    sampling: Annotated[
        _Text, _flag("uniform, fps, random, cheapest or keyframes.", "MODE", "uniform")
    ] = None,
    fps: Annotated[_Number, _flag("The rate for --sampling fps.", "RATE")] = None,
    seed: Annotated[_Int, _flag("The seed for --sampling random.", "N", 0)] = None,
    short_clips: Annotated[
        _Text, _flag("repeat or interpolate, for too few frames.", "HOW", "repeat")
    ] = None,
    resize: Annotated[_Text, _flag("crop, pad, stretch, or keep the aspect.", "HOW", "crop")] = None,
    interpolation: Annotated[_Text, _flag("bicubic or bilinear.", "FILTER", "bicubic")] = None,
    decoding: Annotated[_Text, _flag("exact, or fast with slightly other pixels.", "HOW", "exact")] = None,
    storage: Annotated[_Text, _flag("jpeg, uint8, float16, or mp4 for whole clips.", "KIND", "jpeg")] = None,
    store_fps: Annotated[_Number, _flag("The rate of a stored clip.", "RATE", 8)] = None,
    audio: Annotated[bool | None, Option("--audio", help="Keep a stored clip's sound.")] = None,
    jpeg_quality: Annotated[_Int, _flag("From 1 to 100.", "N", 90)] = None,
    tokenizer: Annotated[_Text, _flag("A tokenizer's folder or hub id.", "FOLDER|ID", "english")] = None,
    context_length: Annotated[_Int, _flag("Tokens in a caption, with padding.", "N", 77)] = None,
    shard_size: Annotated[_Int, _flag("Planned samples in a shard.", "N", 1000)] = None,
    shuffle: Annotated[_Int, _flag("Mix the samples with this seed.", "SEED")] = None,
    cut: Annotated[_Text, _flag("Split videos: none, window or scenes.", "HOW", "none")] = None,
    window: Annotated[_Number, _flag("A clip's length for --cut window.", "SECONDS")] = None,
    stride: Annotated[_Number, _flag("From one window's start to the next.", "SECONDS", "--window")] = None,
    min_clip: Annotated[_Number, _flag("The shortest clip that cutting gives.", "SECONDS")] = None,
    max_clip: Annotated[_Number, _flag("The longest clip that cutting gives.", "SECONDS")] = None,
    min_duration: Annotated[_Number, _flag("Reject shorter spans.", "SECONDS")] = None,
    max_duration: Annotated[_Number, _flag("Reject longer spans.", "SECONDS")] = None,
    min_resolution: Annotated[_Int, _flag("Reject a smaller short side.", "PIXELS")] = None,
    max_resolution: Annotated[_Int, _flag("Reject a larger short side.", "PIXELS")] = None,
    min_aspect: Annotated[_Number, _flag("Reject a lower width / height.", "RATIO")] = None,
    max_aspect: Annotated[_Number, _flag("Reject a higher width / height.", "RATIO")] = None,
    min_fps: Annotated[_Number, _flag("Reject a lower frame rate.", "RATE")] = None,
    max_fps: Annotated[_Number, _flag("Reject a higher frame rate.", "RATE")] = None,
    min_caption: Annotated[_Int, _flag("Reject captions with fewer characters.", "N")] = None,
    max_caption: Annotated[_Int, _flag("Reject captions with more characters.", "N")] = None,
    # The run
    decoder: Annotated[
        _Text, _flag("pyav, torchcodec, vali or nvdec.", "NAME", "pyav; torchcodec on CUDA")
    ] = None,
    device: Annotated[_Text, _flag("cpu, cuda or cuda:N.", "NAME", "cpu")] = None,
    workers: Annotated[_Int, _flag("Files decoded at once.", "N", "one a core")] = None,
    engine: Annotated[_Text, _flag("local or ray.", "NAME", "local")] = None,
    address: Annotated[_Text, _flag("The Ray cluster.", "HOST:PORT", "start one here")] = None,
    part: Annotated[_Text, _flag("Build one of N parts, as a task of a job array.", "I/N")] = None,
    timeout: Annotated[_Number, _flag("The limit for one sample, or one download.", "SECONDS", 300)] = None,
    max_memory: Annotated[_Number, _flag("The limit for one CPU worker.", "GB", 8)] = None,
    max_rejected: Annotated[_Number, _flag("Stop past this count, or this share below 1.", "N")] = None,
    download: Annotated[bool, _flag("Fetch http(s) media.")] = False,
    connections: Annotated[_Int, _flag("Downloads at once from one host.", "N", 16)] = None,
    max_download: Annotated[
        _Number, _flag("The limit for one download, or one member of an archive.", "GB", 4)
    ] = None,
    ignore_noai: Annotated[bool, _flag("Also download what its server marks as noai or noimageai.")] = False,
    append: Annotated[bool, _flag("Add the rows that the dataset does not have yet.")] = False,
    retry_rejected: Annotated[bool, _flag("Try again what failed for a reason that can pass.")] = False,
    quiet: Annotated[bool, _flag("Show no progress.")] = False,
) -> None:
    """Build a dataset, or carry on with one that was stopped."""
    from prep.build.api import BuildRequest

    given = {name: value for name, value in context.params.items() if value is not None}
    for name in ("source", "out", "config", "dry_run", "quiet"):
        del given[name]
    with BuildRequest.open(source, config, **given) as request:
        from prep.cli import summary

        if dry_run:
            summary.show_preview(request.manifest, request.preview())
            return
        result = request.build(out, progress=not quiet)
    rate = f"{result.built:,} clips in {result.seconds:.1f} s ({result.built / result.seconds:,.1f} clips/s)"
    if result.built or not result.notes:
        say(f"Built {rate}." if result.built else "Nothing was left to build.")
    if result.dataset:
        summary.show_dataset(out, result.dataset)
    else:
        say(f"Part {part} is done. The last part to finish publishes the dataset.")
    for note in result.notes:
        say(note, error=True)
