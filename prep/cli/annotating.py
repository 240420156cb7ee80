"""`prep embed`, `score` and `caption`, and the summary of any command that writes columns."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from prep.annotate.options import CaptionOptions, EmbedOptions, JobOptions, ScoreOptions
from prep.cli.flags import with_flags
from prep.cli.inspect import Out
from prep.cli.output import say
from prep.errors import UsageError
from prep.progress import Progress

if TYPE_CHECKING:
    import pyarrow as pa

    from prep.annotate.annotator import Annotator
    from prep.annotate.run import AnnotationResult
    from prep.dataset.reader import Selection

Model = Annotated[
    str,
    Option(metavar="FOLDER|ID", help="A model of transformers, or of open_clip as in ViT-B-32:epoch_8.pt."),
]
MoreColumns = Annotated[list[str] | None, Argument(hidden=True, metavar="COLUMN")]


def with_columns(flags: dict[str, Any], more: list[str] | None) -> dict[str, Any]:
    """An option takes one value, so the further columns of `--captions a b` arrive as arguments."""
    if more and len(flags.get("captions", ())) != 1:
        raise UsageError(f"{more[0]!r} is unexpected: several columns go after one --captions")
    return flags | {"captions": [*flags["captions"], *more]} if more else flags


@with_flags(EmbedOptions)
def embed(out: Out, model: Model, more: MoreColumns = None, **flags: Any) -> None:
    """Add a vector for each sample, for `search`, `score`, `eval` and finding near copies."""
    from prep.annotate.embed import embedder
    from prep.dataset.reader import Selection

    options, reader, progress = EmbedOptions(**with_columns(flags, more)), Selection(out), Progress(True)
    run_annotator(reader, embedder(reader, model, options, progress), options, progress, "Embedded")


@with_flags(ScoreOptions)
def score(out: Out, model: Model, more: MoreColumns = None, **flags: Any) -> None:
    """Add how well each caption fits its sample, for `select` and `report`."""
    import numpy as np

    from prep.annotate.embed import scorer
    from prep.dataset.annotations import Annotation
    from prep.dataset.reader import Selection

    options, reader, progress = ScoreOptions(**with_columns(flags, more)), Selection(out), Progress(True)
    if run_annotator(reader, scorer(reader, model, options, progress), options, progress, "Scored").complete:
        stored = Annotation(reader, options.name).stored(reader.shards, [options.name])
        scores = np.concatenate([table[options.name].drop_null().to_numpy() for *_, table in stored])
        if len(scores):
            spread = np.quantile(scores, [0.1, 0.5, 0.9])
            say("10% are below {:.3f}, half below {:.3f} and 90% below {:.3f}.".format(*spread))
        if without := len(reader) - len(scores):
            say(f"Samples without a caption, whose {options.name} is NULL: {without:,}.")


@with_flags(CaptionOptions)
def caption(
    out: Out,
    model: Annotated[
        str, Option(metavar="FOLDER|ID", help="A model that describes pictures and videos, as SmolVLM2 does.")
    ],
    **flags: Any,
) -> None:
    """Add a caption that a model writes for each sample, for `score`, `rewrite` and the loader."""
    from prep.annotate.caption import captioner
    from prep.dataset.reader import Selection

    options, reader, progress = CaptionOptions(**flags), Selection(out), Progress(True)
    run_annotator(reader, captioner(reader, model, options, progress), options, progress, "Captioned")


def run_annotator(
    reader: "Selection", annotator: "Annotator", options: JobOptions, progress: Progress, done: str
) -> "AnnotationResult":
    """`done` is the verb of the summary, such as "Scored"."""
    from prep.annotate.run import annotate_dataset
    from prep.report.facts import counted

    result, origin = annotate_dataset(reader, annotator, options, progress), annotator.origin
    source, samples = origin.get("model") or origin["table"], counted(result.annotated, "sample")
    if result.trial is not None:
        say(f"{done} {samples} with {source}.")
        _show_trial(result.trial, result.name)
    elif result.annotated:
        say(f"{done} {samples} with {source}, as {result.name}.")
    elif result.complete:
        what = {"table": "columns", "text": "text embeddings"}.get(origin["kind"], f"{origin['kind']}s")
        say(f"All samples have {what} from {source}.")
    if not result.complete and result.trial is None:
        say(f"Part {options.part} is done. The columns can be used once all parts are.")
    for note in result.notes:
        say(note)
    return result


def _show_trial(table: "pa.Table", name: str) -> None:
    """Scores and captions. Vectors tell a reader nothing."""
    from prep.dataset.caption_lists import CAPTIONS

    for row in table.select(
        [one for one in ("key", name, CAPTIONS) if one in table.column_names]
    ).to_pylist():
        if isinstance(row.get(name), str):
            say(f"{row['key']}  {row[name]}")
        elif isinstance(row.get(name), float):
            for one in row[CAPTIONS]:
                say(f"{row['key']}  {one['score']:6.3f}  {one['text']:.200}")
