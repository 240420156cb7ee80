"""`merge_datasets`, which is `prep merge`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from prep.builder.fence import Fence
from prep.builder.videos import Names, Videos
from prep.columns.sources import AnnotatedColumns, history_of
from prep.columns.table import SampleTable
from prep.curate.copying import Columns, Copy, CopyResult, Location, Source, new_dataset, write_copy
from prep.curate.options import MergeOptions
from prep.dataset.history import command, without_secrets
from prep.dataset.info import ShardInfo
from prep.dataset.lock import require_own_folder
from prep.dataset.origin import Origin, same_model
from prep.dataset.reader import Selection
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
    recipe = first.recipe.replace(**options.given())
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
        sources = list(map(Source, tables, readers, _shared_annotations(tables, shown), first_rows))
        fence, names = _joined_fence(readers, shown)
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
            f"{both}: they have different tokenizers, {first.recipe.tokenizer} and {other.recipe.tokenizer}."
            " `prep rewrite --tokenizer` makes a copy of one with the other's"
        )


def _shared_annotations(tables: list[SampleTable], progress: Progress) -> list[dict[str, Columns]]:
    """For each dataset, its part of those that all have. They take the first one's name and record."""
    shared: list[dict[str, Columns]] = [{} for _ in tables]
    left = [source for table in tables for source in table.annotations]
    for ours in tables[0].annotations:
        found = [next(_alike(ours, table), None) for table in tables]
        with suppress(pa.ArrowException):
            if len(sources := [one for one in found if one]) == len(tables):
                schema = pa.unify_schemas([one.schema for one in sources], promote_options="permissive")
                for columns, source in zip(shared, sources, strict=True):
                    columns[ours.prefix] = partial(_read_as, source, ours.origin, schema.names)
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
    source: AnnotatedColumns, origin: Origin, names: list[str], shard: ShardInfo
) -> tuple[Origin, pa.Table] | None:
    found = source.annotation.read(shard)
    return (origin, found[1].select(names)) if found and found[0] == source.origin else None


def _joined_fence(readers: list[Selection], progress: Progress) -> tuple[Fence, Names]:
    """What any of the datasets keeps out stays out, unless another of them brings it in."""
    fences, names, held = [Fence.of(reader) for reader in readers], [], []
    for reader, fence in zip(readers, fences, strict=True):
        videos = Videos(reader.whole)
        names.append(fence.names_for(videos, reader))
        held.append(np.stack(videos.links(reader.numbers_in_whole())))
    splits = [split for fence in fences for split in fence.splits]
    undone = {
        split for split in splits if {split._replace(side=side) for side in ("train", "val")} <= {*splits}
    }
    links = np.concatenate(held, axis=1)
    for reader, fence, known in zip(readers, fences, names, strict=True):
        fence = replace(fence, splits=tuple(set(fence.splits) - undone), names=known)
        if count := int(np.any([fence.keeps_out(some) for some in links], axis=0).sum()):
            progress.tell(
                f"{count:,} of the merged samples are of videos that a split or --not-in had kept out of"
                f" {reader.store.root}."
            )
    joined = Fence(obstacle=next(filter(None, (fence.obstacle for fence in fences)), None))
    joined = joined.within(*(split for split in splits if split not in undone))
    barred = np.setdiff1d(np.concatenate([fence.barred for fence in fences]), links)
    return joined.barring(barred), Names.joined(names)
