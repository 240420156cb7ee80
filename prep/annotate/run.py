"""The loop that runs any annotator a shard at a time, so that a stopped run keeps what it has."""

import json
import re
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

import duckdb
import pyarrow as pa

from prep.annotate.annotator import Annotator, RunOptions
from prep.annotate.task import shard_columns, shards_on_ray
from prep.dataset.annotations import SCORE, Annotation, Origin, annotations_of, model_name, same_model
from prep.dataset.info import ShardInfo
from prep.dataset.lock import locked
from prep.dataset.reader import DatasetReader
from prep.dataset.table import SampleRow
from prep.errors import UsageError
from prep.progress import Progress, Stage
from prep.values import Part


@dataclass(frozen=True)
class AnnotationResult:
    name: str
    annotated: int  # samples that this call wrote columns for
    complete: bool  # False while other parts are still to run
    notes: tuple[str, ...] = ()  # what the command would print beside its summary


def annotate_dataset(
    reader: DatasetReader, annotator: Annotator, options: RunOptions, progress: Progress
) -> AnnotationResult:
    """Write the columns of this part's shards that lack them."""
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", annotator.name, re.ASCII):
        raise UsageError(
            f"name is {annotator.name!r}; it must be up to 100 letters, digits and _, and start with a letter"
        )
    if annotator.name == SCORE and annotator.origin["kind"] != "score":
        raise UsageError(f"the name {SCORE!r} is kept for `prep score`: choose another --name")
    annotation, part = Annotation(reader.store, annotator.name), Part.parse(options.part)
    with locked(reader.store, annotator.verb, progress, part) as lock:
        taken = _taken_names(reader, annotation)
        _require_free(annotator.columns, taken, annotator.origin)
        stored = annotation.origins(reader.shards)
        origin = _origin_to_write(annotation, annotator.origin, stored.values(), replace=options.replace)
        own = [reader.shards[number] for number in part.share(range(len(reader.shards)))]
        # Where old values cannot be told from new ones, they must go, or a stopped run would leave a mix.
        outdated = [s for s in own if s.name in stored and options.replace and not annotator.repeatable]
        shards = [shard for shard in own if outdated or stored.get(shard.name) != origin]
        done = (shard for shard in reader.shards if stored.get(shard.name) == origin and not options.replace)
        schema = next((found[1].schema for found in map(annotation.read, done) if found), None)
        count, total = (sum(shard.samples for shard in some) for some in (shards, own))
        with (
            progress.stage(annotator.activity, "samples", total, total - count) as stage,
            closing(_results(reader, annotator, shards, options, stage)) as results,
        ):
            for shard, table in results:
                _require_free(table.column_names[1:], taken, origin)
                schema = _joined_schema(schema, shard, table.schema)
                lock.check()
                while outdated:
                    annotation.remove(outdated.pop())
                annotation.write(shard, origin, table)
        complete = annotation.origin(reader.shards) == origin
    return AnnotationResult(annotator.name, count, complete, tuple(progress.notes))


def _results(
    reader: DatasetReader, annotator: Annotator, shards: list[ShardInfo], options: RunOptions, stage: Stage
) -> Generator[tuple[ShardInfo, pa.Table], None, None]:
    def advance(samples: int) -> None:
        stage.done += samples

    if not shards:
        return
    if options.engine == "ray":
        yield from shards_on_ray(reader, annotator, shards, options, advance)
    else:
        work = annotator.load(reader, options)
        yield from ((shard, shard_columns(reader, shard, work, advance)) for shard in shards)


def _joined_schema(earlier: pa.Schema | None, shard: ShardInfo, new: pa.Schema) -> pa.Schema:
    """The shards' columns are read as one table, so a shard that would not fit in it must not be written."""
    if earlier is None:
        with closing(duckdb.connect()) as database:
            for field in new:
                try:
                    database.from_arrow(pa.Table.from_batches([], pa.schema([field])))
                except duckdb.Error:
                    raise UsageError(
                        f"the column {field.name!r} holds {field.type}, which prep cannot store"
                    ) from None
        return new
    with suppress(pa.ArrowException):
        if set(earlier.names) == set(new.names):
            return pa.unify_schemas([earlier, new], promote_options="permissive")
    now, before = (", ".join(f"{one.name} ({one.type})" for one in list(each)[1:]) for each in (new, earlier))
    raise UsageError(
        f"{shard.name} has the columns {now}, and other shards have {before}:"
        " give every column for every batch, in one type, with None where a sample has no value"
    )


def _origin_to_write(
    annotation: Annotation, new: Origin, stored: Iterable[Origin], *, replace: bool
) -> Origin:
    """A run that carries on keeps the record that it finds, so that all shards have the same one."""
    distinct = list({repr(origin): origin for origin in stored}.values())
    for old in distinct:
        if not _carries_on(old, new) and not (replace and old.get("kind") == new["kind"]):
            remedy = "pass --replace to overwrite them, or " * (old.get("kind") == new["kind"])
            raise UsageError(
                f"{annotation.store.root} has {old.get('kind')}s named {annotation.name} from"
                f" {_describe(old, new)}: {remedy}choose another --name"
            )
    return new if replace or not distinct else distinct[0]


def _carries_on(old: Origin, new: Origin) -> bool:
    # The first release knew a model's folder by its path alone.
    same = same_model(old, new) or ("weights" not in old and old.get("model") == new.get("model"))
    unnamed = {"model": None, "weights": None, "table": None}
    return same and old | unnamed == new | unnamed


def _describe(old: Origin, new: Origin) -> str:
    source = next((old[key] for key in ("model", "table", "function") if key in old), "the manifest")
    if source != new.get("model", new.get("table", new.get("function"))):
        return model_name(old) if "model" in old else source
    changed = (key for key in new if old.get(key) != new[key])
    return f"{source}, with other {' and '.join(changed)}"


def _taken_names(reader: DatasetReader, annotation: Annotation) -> dict[str, str]:
    """Who has each column, by its name in lower case, because expressions do not tell the cases apart."""
    taken = dict.fromkeys((*SampleRow._fields, "number"), "every dataset")
    for other in annotations_of(reader.store):
        found = other.name != annotation.name and next(filter(None, map(other.read, reader.shards)), None)
        if found and found[0].get("kind") != "manifest":
            taken |= {column.lower(): other.folder for column in found[1].column_names[1:]}
    # Any dataset can be given `score`, as in the first release, whatever columns its manifest has.
    if annotation.name != SCORE:
        for number in range(0, len(reader), -(-len(reader) // 16)):
            extra = json.loads(reader.sample(number).description()["extra"][0])
            taken |= dict.fromkeys(map(str.lower, extra), "the manifest")
    return taken


def _require_free(columns: Iterable[str], taken: dict[str, str], origin: Origin) -> None:
    own: dict[str, str] = {}
    for column in columns:
        if owner := taken.get(column.lower()) or own.get(column.lower()):
            remedies = {
                "table": "pass --prefix or --column",
                "function": "rename it in the function's dict, or with name=",
            }
            remedy = remedies.get(origin["kind"], "choose another --name")
            raise UsageError(f"the name {column!r} is taken by a column of {owner}: {remedy}")
        own[column.lower()] = "the same annotation"
