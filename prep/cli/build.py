"""`prep build`."""

from typing import Annotated, Any

from typer import Argument, Option

from prep.builder.execution import Execution
from prep.cli.flags import with_flags
from prep.cli.output import say
from prep.manifest.options import ManifestOptions
from prep.recipe import Recipe, noun_for


@with_flags(ManifestOptions, Recipe, Execution)
def build(
    source: Annotated[str, Argument(help="A table (CSV, TSV, JSON, Parquet), or a folder of media.")],
    out: Annotated[str, Argument(help="The folder or URL to write the dataset to.")],
    config: Annotated[
        str, Option(metavar="NAME|FILE", help="A recipe: openai-clip, siglip, xclip, ruclip, clips or TOML.")
    ] = "default",
    dry_run: Annotated[
        bool,
        Option(help="Show what was recognised and the expected size; write nothing.", show_default=False),
    ] = False,
    quiet: Annotated[bool, Option(help="Show no progress.", show_default=False)] = False,
    **flags: Any,
) -> None:
    """Build a dataset, or carry on with one that was stopped."""
    from prep.builder.api import BuildRequest

    with BuildRequest.open(source, config, progress=not (quiet or dry_run), **flags) as request:
        from prep.cli import summary

        if dry_run:
            from prep.builder.dry_run import preview

            summary.show_preview(request.context.manifest, preview(request.context))
            return
        result = request.build(out)
    noun = noun_for(result.dataset.recipe) if result.dataset else "samples"
    rate = (
        f"{result.built:,} {noun} in {result.seconds:.1f} s ({result.built / result.seconds:,.1f} {noun}/s)"
    )
    if result.built or not result.notes:
        say(f"Built {rate}." if result.built else "Nothing was left to build.")
    if result.dataset:
        summary.show_dataset(out, result.dataset)
        if noun == "pictures":
            say("A loader gives each picture a frame axis. For a model of images, take pixel_values[:, 0].")
    else:
        say(f"Part {request.context.execution.part} is done. The last part to finish publishes the dataset.")
    for note in result.notes:
        say(note, error=True)
