"""`merge_datasets`, which is `prep merge`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from prep.builder.fence import Fence
from prep.builder.videos import Names, Videos
from prep.columns.captions import own_captions
from prep.columns.sources import AnnotatedColumns, history_of
from prep.columns.table import SampleTable
from prep.curate.captions import store_captions
from prep.curate.copies import copies_in
from prep.curate.copying import Columns, Copy, CopyResult, Location, Source, new_dataset, write_copy
from prep.curate.options import MergeOptions
from prep.dataset.annotations import Annotation
from prep.dataset.history import command, without_secrets
from prep.dataset.info import ShardInfo
from prep.dataset.lock import require_own_folder
from prep.dataset.origin import Origin, same_model
from prep.dataset.reader import Selection
from prep.dataset.view import Caption, CaptionFiles
from prep.errors import UsageError
from prep.media.store import Store
from prep.progress import Progress

_FREE_KEYS = {"tokenizer", "shard_size", "shuffle"}  # of a recipe; a tokenizer is compared by its files


def merge_datasets(
    datasets: Sequence[Location], new: Location, *, progress: bool = False, **flags: Any
) -> CopyResult:
    """Copy these datasets of one recipe into `new`. The rows of each are numbered after those before it."""
    options, shown = MergeOptions(**flags), Progress(progress)
    if isinstance(datasets, str) or not isinstance(datasets, Sequence) or len(datasets) < 2:
        raise UsageError("merge takes two or more datasets, and then a new folder")
    readers = [Selection(location) for location in datasets]
    first, roots = readers[0], [reader.store.root for reader in readers]
    require_own_folder(Store(new), "merge")
    for reader in readers[1:]:
        _require_one_recipe(first, reader)
    recipe = first.recipe.replace(shard_size=options.shard_size or first.recipe.shard_size)
    first_rows = [0, *accumulate(reader.info.counts.rows for reader in readers[:-1])]
    earlier = dict.fromkeys(line for reader in readers for line in history_of(reader))
    libraries = dict.fromkeys(name for reader in readers for name in reader.info.versions)
    made = {
        "recipe": recipe,
        "versions": {name: _listed([one.info.versions.get(name) for one in readers]) for name in libraries},
        "decoder": _listed([one.info.decoder for one in readers]),
        "device": _listed([one.info.device for one in readers]),
        "history": [*earlier, command("merge", [*roots, "NEW"], options.given())],
        "selection": {
            "from": without_secrets(roots[0]),
            "with": list(map(without_secrets, roots[1:])),
            "first_rows": first_rows,
        },
    }
    with ExitStack() as stack:
        tables = [stack.enter_context(closing(SampleTable(reader, shown))) for reader in readers]
        fence, names = _joined_fence(tables, options)
        chosen = _without_repeats(tables, stack.enter_context(TemporaryDirectory(prefix="prep-")), shown)
        sources = list(map(Source, tables, chosen, _shared_annotations(tables, chosen, shown), first_rows))
        copy = Copy(sources, first.info.model_copy(update=made), first.pretrained_files(), fence, names)
        copy.settings = {"recipe": recipe}
        info = write_copy(stack.enter_context(new_dataset(Store(new), "merge", shown)), copy)
    return CopyResult(info, tuple(shown.notes))


def _listed(values: list[str | None]) -> str:
    return ", ".join(dict.fromkeys(one for value in values if value for one in value.split(", ")))


def _require_one_recipe(first: Selection, other: Selection) -> None:
    both = f"{first.store.root} and {other.store.root} cannot be merged"
    keys = [key for key in type(first.recipe).model_fields if key not in _FREE_KEYS]
    values = {key: (getattr(first.recipe, key), getattr(other.recipe, key)) for key in keys}
    if differences := [
        f"{key} is {ours} and {theirs}" for key, (ours, theirs) in values.items() if ours != theirs
    ]:
        raise UsageError(f"{both}, as their recipes differ: {'; '.join(differences)}. A loader can mix them")
    if first.tokenizer.fingerprint != other.tokenizer.fingerprint:
        raise UsageError(
            f"{both}: they have different tokenizers, {first.recipe.tokenizer_name} and"
            f" {other.recipe.tokenizer_name}."
            " `prep rewrite --tokenizer` makes a copy of one with the other's"
        )


def _shared_annotations(
    tables: list[SampleTable], chosen: list[Selection], progress: Progress
) -> list[dict[str, Columns]]:
    """For each dataset, its part of those that all have. They take the first one's name and record."""
    shared: list[dict[str, Columns]] = [{} for _ in tables]
    left = [source for table in tables for source in table.annotations]
    for ours in tables[0].annotations:
        found = [next(_alike(ours, table), None) for table in tables]
        with suppress(pa.ArrowException):
            if len(sources := [one for one in found if one]) == len(tables):
                schema = pa.unify_schemas([one.schema for one in sources], promote_options="permissive")
                for columns, source, part in zip(shared, sources, chosen, strict=True):
                    columns[ours.prefix] = partial(
                        _read_as, Annotation(part, source.prefix), source, ours.origin, schema.names
                    )
                left = [source for source in left if source not in sources]
    if left:
        names = ", ".join(dict.fromkeys(source.prefix for source in left))
        progress.tell(
            f"Left behind, as not every dataset has it from the same model and in one type: {names}."
        )
    return shared


def _alike(ours: AnnotatedColumns, table: SampleTable) -> Iterator[AnnotatedColumns]:
    """Each dataset has a table of its own, so those need only have the same columns."""
    free = dict.fromkeys(("model", "weights"))
    for theirs in table.annotations:
        if set(theirs.schema.names) == set(ours.schema.names) and (
            theirs.origin.get("kind") == ours.origin.get("kind") == "table"
            or (same_model(ours.origin, theirs.origin) and ours.origin | free == theirs.origin | free)
        ):
            yield theirs


def _read_as(
    annotation: Annotation, source: AnnotatedColumns, origin: Origin, names: list[str], shard: ShardInfo
) -> tuple[Origin, pa.Table] | None:
    found = annotation.read(shard)
    return (origin, found[1].select(names)) if found and found[0] == source.origin else None


def _without_repeats(tables: list[SampleTable], scratch: str, progress: Progress) -> list[Selection]:
    """As in an append, a row is known by its media, span and caption. Each dataset loses those before it."""
    identity = 'coalesce(media_id, source || phash) || (start, "end")::VARCHAR'
    media = [table.groups("merge", identity) for table in tables]
    values, counts = np.unique(np.concatenate([np.unique(one) for one in media]), return_counts=True)
    known, chosen, repeats = dict[int, set[str]](), [], 0
    for at, (reader, own) in enumerate(zip((table.reader for table in tables), media, strict=True)):
        numbers, kept = np.flatnonzero(np.isin(own, values[counts > 1])), np.ones(len(reader), bool)
        shared, files = reader.only(numbers), CaptionFiles(Store(f"{scratch}/{at}"), {})
        added = defaultdict[int, set[str]](set)
        for shard, start in zip(shared.shards, shared.starts, strict=False):
            changed, keys = dict[str, list[Caption]](), shared.index(shard)["key"]
            for number, key, captions in zip(
                numbers[start:], keys, own_captions(shared, shard), strict=False
            ):
                added[own[number]].update(one.text for one in captions)
                if (texts := known.get(own[number])) is not None:
                    new = [one for one in captions if one.text not in texts]
                    kept[number], repeats = bool(new), repeats + (len(captions) - len(new) or not new)
                    changed |= {key.decode(): new} if 0 < len(new) < len(captions) else {}
            store_captions(shared, files, shard, changed)
        known |= {one: texts | known.get(one, set()) for one, texts in added.items()}
        chosen.append(reader.only(np.flatnonzero(kept), files))
    if repeats:
        progress.tell(f"Rows that an earlier dataset has too, and that come once: {repeats:,}.")
    return chosen


def _joined_fence(tables: list[SampleTable], options: MergeOptions) -> tuple[Fence, Names]:
    """What any of the datasets keeps out stays out, unless another of them brings it in."""
    readers = [table.reader for table in tables]
    fences, names, held = [Fence.of(reader) for reader in readers], [], []
    for reader, fence in zip(readers, fences, strict=True):
        videos = Videos(reader.whole)
        names.append(fence.names_for(videos, reader))
        held.append(np.stack(videos.links(reader.numbers_in_whole())))
    splits = [split for fence in fences for split in fence.splits]
    undone = {
        split for split in splits if {split._replace(side=side) for side in ("train", "val")} <= {*splits}
    }
    for reader, fence, known in zip(readers, fences, names, strict=True):
        fence = replace(fence, splits=tuple(set(fence.splits) - undone), names=known)
        for table, theirs in zip(tables, fences, strict=True):
            if table.reader is not reader and (fence.splits or len(fence.barred)):
                _require_no_leak(reader, fence, table, {*fence.apart} - {*theirs.apart}, options)
    joined = Fence(obstacle=next(filter(None, (fence.obstacle for fence in fences)), None))
    joined = joined.within(*(split for split in splits if split not in undone))
    merged = {reader.store.root for reader in readers}
    joined = joined.apart_from(*(one for fence in fences for one in fence.apart if one not in merged))
    barred = np.setdiff1d(np.concatenate([fence.barred for fence in fences]), np.concatenate(held, axis=1))
    return joined.barring(barred), Names.joined(names)


def _require_no_leak(
    fenced: Selection, fence: Fence, table: SampleTable, apart: set[str], options: MergeOptions
) -> None:
    """A dataset of nothing but what was kept out is merged on purpose. A few samples of it are a leak."""
    if options.allow_leaks or len(leaks := fence.outside(table.reader)) == len(table.reader):
        return
    for location in sorted(apart):
        with suppress(UsageError), closing(SampleTable(Selection(location), table.progress)) as other:
            if len(theirs := fence.outside(other.reader)):
                (found,) = copies_in(other, table, np.arange(len(table.reader)), None, theirs)
                leaks = np.union1d(leaks, found.numbers)
    if len(leaks):
        raise UsageError(
            f"{table.reader.store.root} has {len(leaks):,} samples that a split or --not-in kept out of"
            f" {fenced.store.root}, such as {table.reader.sample(int(leaks[0])).description()['source']}."
            " Drop them with `prep select --not-in` and the other side or test set, or pass --allow-leaks"
        )
