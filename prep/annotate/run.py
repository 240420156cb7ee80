"""The loop that runs any annotator a shard at a time, so that a stopped run keeps what it has."""

import json
import re
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import duckdb
import numpy as np
import pyarrow as pa

from prep.annotate.annotator import PRECISION, Annotator
from prep.annotate.options import JobOptions, RunOptions
from prep.annotate.task import shard_columns, shards_on_ray
from prep.dataset.annotations import SCORE, Annotation, annotations_of
from prep.dataset.caption_lists import sample_fields
from prep.dataset.info import ShardInfo
from prep.dataset.lock import DatasetLock, locked
from prep.dataset.origin import Origin, model_name, same_model
from prep.dataset.reader import Selection
from prep.dataset.table import SampleRow
from prep.errors import UsageError
from prep.progress import Progress
from prep.values import Part


@dataclass(frozen=True)
class AnnotationResult:
    annotated: int  # samples that this call made columns for
    complete: bool  # False after a trial, and while other parts are still to run
    name: str
    notes: tuple[str, ...] = ()  # what the command would print beside its summary
    trial: pa.Table | None = field(default=None, repr=False)  # with `limit`, the values, which are not stored


def annotate_dataset(
    reader: Selection, annotator: Annotator, job: JobOptions, progress: Progress
) -> AnnotationResult:
    """Write the columns of this part's shards that lack them."""
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", annotator.name, re.ASCII):
        raise UsageError(
            f"name is {annotator.name!r}; it must be up to 100 letters, digits and _, and start with a letter"
        )
    if annotator.name == SCORE and annotator.origin["kind"] != "score":
        raise UsageError(f"the name {SCORE!r} is kept for `prep score`: choose another --name")
    options = (
        job
        if isinstance(job, RunOptions)
        else RunOptions(**job.model_dump(by_alias=True, include={*JobOptions.model_fields}))
    )
    if options.limit:
        return _trial(reader, annotator, options, progress)
    annotation, part = Annotation(reader, annotator.name), Part.parse(options.part)
    with locked(reader.store, annotator.verb, progress, part) as lock:
        own = [reader.shards[number] for number in part.share(range(len(reader.shards)))]
        for one in annotations_of(reader):
            one.remove_drafts(own)
        taken = _taken_names(reader, annotation)
        _require_free(annotator.columns, taken, annotator.origin)
        stored = annotation.origins(reader.shards)
        origin = _origin_to_write(annotation, annotator.origin, stored.values(), options)
        resumed = origin in stored.values()
        if resumed and (PRECISION in origin or options.precision == "auto") and "model" in origin:
            options = options.model_copy(update={"precision": origin.get(PRECISION, "float32")})
        # A function may read what prep cannot see, so its old values go, or a stopped run would leave a mix.
        # The same goes for a balance, whose record does not hold the captions.
        anew = options.overwrite and origin["kind"] in ("function", "balance")
        outdated = [shard for shard in own if anew and shard.name in stored]
        shards = [shard for shard in own if anew or stored.get(shard.name) != origin]
        head = annotation.first_head([one for one in reader.shards if stored.get(one.name) == origin])
        schema = head[1] if head and not anew else None
        count, total = (sum(shard.samples for shard in some) for some in (shards, own))
        written, make = origin, partial(_results, reader, annotator, progress=progress, total=total)
        with closing(_in_one_precision(make, shards, options, origin, annotation, reader, lock)) as results:
            for shard, written, table in results:
                if origin["kind"] == "score" and "captions" not in origin:  # Releases stored only the mean.
                    table = table.select(["key", annotator.name])
                _require_free(sample_fields(origin, table.schema), taken, origin)
                schema = _joined_schema(schema, shard, table.schema)
                lock.check()
                while outdated:
                    annotation.remove(outdated.pop())
                annotation.write(shard, written, table)
        names = {shard.name for shard in own}
        others = [shard for shard in reader.shards if shard.name not in names]
        complete = not others or annotation.origin(others) == written
    return AnnotationResult(count, complete, annotator.name, tuple(progress.notes))


def _in_one_precision(
    make: Callable[[list[ShardInfo], RunOptions], Generator[tuple[ShardInfo, pa.Table], None, None]],
    shards: list[ShardInfo],
    options: RunOptions,
    origin: Origin,
    annotation: Annotation,
    reader: Selection,
    lock: DatasetLock,
) -> Generator[tuple[ShardInfo, Origin, pa.Table], None, None]:
    """Under `auto`, parts and workers may choose differently. The first shard that is stored settles it."""
    left, is_shared = {shard.name: shard for shard in shards}, Part.parse(options.part).of > 1
    while left:
        with closing(make([*left.values()], options)) as results:
            for shard, table in results:
                made = (table.schema.metadata or {}).get(PRECISION.encode(), b"").decode()
                chosen = made if options.precision == "auto" else ""
                with ExitStack() as until_stored:
                    if chosen and PRECISION not in origin and is_shared:
                        until_stored.enter_context(lock.alone())
                        others = (old for old, _ in annotation.heads(reader.shards) if PRECISION in old)
                        origin = next((old for old in others if not _differences(old, origin)), origin)
                    if chosen and (origin := {PRECISION: chosen} | origin)[PRECISION] != chosen:
                        options = options.model_copy(update={"precision": origin[PRECISION]})
                        break
                    yield left.pop(shard.name), origin, table


def _trial(
    reader: Selection, annotator: Annotator, options: RunOptions, progress: Progress
) -> AnnotationResult:
    some = reader.only(np.arange(min(options.limit or 0, len(reader))))
    with progress.stage("Loading the model"):
        work = annotator.load(some, options)
    with progress.stage(annotator.activity, "samples", len(some)) as stage:
        tables = [shard_columns(some, shard, work, stage.advance) for shard in some.shards]
    seconds = round((time.monotonic() - stage.started) * len(reader) / len(some))
    progress.tell(
        f"This trial stored nothing. At its rate, all {len(reader):,} take {timedelta(seconds=seconds)}."
    )
    table = pa.concat_tables(tables, promote_options="permissive")
    return AnnotationResult(len(some), False, annotator.name, tuple(progress.notes), table)


def _results(
    reader: Selection,
    annotator: Annotator,
    shards: list[ShardInfo],
    options: RunOptions,
    progress: Progress,
    total: int,
) -> Generator[tuple[ShardInfo, pa.Table], None, None]:
    with progress.stage("Loading the model" if "model" in annotator.origin else "Starting"):
        work = None if options.engine == "ray" else annotator.load(reader, options)
    before = total - sum(shard.samples for shard in shards)
    with progress.stage(annotator.activity, "samples", total, before) as stage:
        if work is None:
            stage.detail = "starting workers" + " and loading the model" * ("model" in annotator.origin)
            yield from shards_on_ray(reader, annotator, shards, options, stage.advance)
        else:
            yield from ((shard, shard_columns(reader, shard, work, stage.advance)) for shard in shards)


def _joined_schema(earlier: pa.Schema | None, shard: ShardInfo, new: pa.Schema) -> pa.Schema:
    """The shards' columns are read as one table, so a shard that would not fit in it must not be written."""
    if earlier is None:
        with closing(duckdb.connect()) as database:
            for one in new:
                try:
                    database.from_arrow(pa.Table.from_batches([], pa.schema([one])))
                except duckdb.Error:
                    raise UsageError(
                        f"the column {one.name!r} holds {one.type}, which prep cannot store"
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
    annotation: Annotation, new: Origin, stored: Iterable[Origin], options: RunOptions
) -> Origin:
    """A run that carries on keeps the record that it finds, so that all shards have the same one."""
    if options.precision != "auto" and "model" in new:
        new = new | {PRECISION: options.precision}
    distinct = list({repr(origin): origin for origin in stored}.values())
    for old in distinct:
        same_kind = old.get("kind") == new["kind"]
        if not same_kind or (_differences(old, new) and not options.overwrite):
            remedy = "pass --replace to overwrite them, or " * same_kind
            if same_kind and new["kind"] == "function":
                remedy = "pass replace=True to overwrite them, resume=True if its values are the same, or "
            raise UsageError(
                f"{annotation.store.root} has {old.get('kind')}s named {annotation.name} from"
                f" {_describe(old, new)}: {remedy}choose another --name"
            )
    # Releases recorded less. Their values are kept unless others are asked for, or cannot be vouched for.
    needed = new.keys() if options.overwrite else new.keys() & {"state"}
    return next((old for old in distinct if not _differences(old, new) and needed <= old.keys()), new)


def _differences(old: Origin, new: Origin) -> list[str]:
    """Models and tables may move, and a release's record lacks some keys."""
    old = {"captions": ["caption"]} | old if old.get("kind") == "score" else old
    ignored = {"table", *({PRECISION} - (old.keys() & new.keys())), *({"weights", "state"} - old.keys())}
    ignored |= {"model"} if "model" in old and same_model(old, new) else set()
    ignored |= {"code"} if "state" in old else set()  # The state holds the code, but not its comments.
    return [key for key in new | old if key not in ignored and old.get(key) != new.get(key)]


def _describe(old: Origin, new: Origin) -> str:
    source = next((old[key] for key in ("model", "table", "function") if key in old), "the manifest")
    if source != new.get("model", new.get("table", new.get("function"))):
        return model_name(old) if "model" in old else source
    words = {"state": "code, arguments or weights", PRECISION: f"precision ({old.get(PRECISION)})"}
    return f"{source}, with other {' and '.join(words.get(key, key) for key in _differences(old, new))}"


def _taken_names(reader: Selection, annotation: Annotation) -> dict[str, str]:
    """Who has each column, by its name in lower case, because expressions do not tell the cases apart."""
    taken = dict.fromkeys((*SampleRow._fields, "number"), "every dataset")
    for other in annotations_of(reader):
        found = other.name != annotation.name and other.first_head(reader.shards)
        if found and found[0].get("kind") != "manifest":
            taken |= {column.lower(): other.folder for column in sample_fields(*found)}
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
