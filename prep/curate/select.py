"""`select_dataset`, which is `prep select`: it writes what the steps have kept as a view, or as a copy."""

import hashlib
import os
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.columns.sources import AnnotatedColumns, history_of
from prep.columns.table import SampleTable
from prep.curate.choose import Sieve
from prep.curate.copying import ADDED_CAPTIONS, Columns, Copy, Source, new_dataset, rows_held, write_copy
from prep.curate.options import SelectOptions
from prep.dataset.annotations import Annotation
from prep.dataset.caption_lists import CAPTIONS
from prep.dataset.history import command, without_secrets
from prep.dataset.info import FORMAT_VERSION, INFO_FILE, PAIRS_FILE, DatasetInfo, ShardInfo
from prep.dataset.lock import DatasetLock, require_own_folder
from prep.dataset.origin import Origin
from prep.dataset.reader import Selection, ahead, arrow_numbers
from prep.dataset.view import KEYS_FILE, CaptionFiles, parent_of
from prep.errors import PrepError, UsageError
from prep.media.locations import absolute
from prep.media.store import Store
from prep.progress import Progress

Location = str | os.PathLike[str]
_KEYS = pa.schema({"key": pa.string(), "place": pa.uint32()})
_SHARDS_IN_A_GROUP = 256


@dataclass(frozen=True)
class SelectResult:
    dataset: DatasetInfo | None  # what the new dataset.json holds; None after a dry run
    kept: int
    dropped: dict[str, int]  # by each step, in their order
    pairs: pa.Table  # each sample that was dropped as a copy, and its match
    notes: tuple[str, ...]  # what the command would print beside its summary

    @property
    def summary(self) -> str:
        steps = "".join(f"; {step} dropped {count:,}" for step, count in self.dropped.items())
        total = self.kept + sum(self.dropped.values())
        return f"{'Kept' if self.dataset else 'Would keep'} {self.kept:,} of {total:,} samples{steps}."

    def __repr__(self) -> str:
        return "\n".join([self.summary, *self.notes])


def select_dataset(
    out: Location, new: Location | None = None, *, progress: bool = False, **flags: Any
) -> SelectResult:
    """Choose samples of the dataset `out` for `new`. The keywords are the flags of `prep select`."""
    options = SelectOptions(**flags)
    options = options.replace(not_in=tuple(map(absolute, options.others)))
    reader, shown, info = Selection(out), Progress(progress), None
    if new is not None:
        require_own_folder(Store(new), "select")
    elif not options.dry_run:
        raise UsageError("name a new folder for the selected samples, or pass --dry-run")
    parent = parent_of(Store(new), reader.store) if options.view and new is not None else None
    files = reader.pretrained_files()
    with ExitStack() as stack:
        scratch = Store(stack.enter_context(tempfile.TemporaryDirectory(prefix="prep-")))
        table = stack.enter_context(closing(SampleTable(reader, shown, keep=not options.dry_run)))
        sieve = Sieve(table, options, scratch, stack)
        if sieve.dropped_captions:
            shown.tell(f"Single captions dropped: {sieve.dropped_captions:,}.")
        if sieve.bequest and sieve.bequest.count:
            shown.tell(f"Captions taken over from copies of the same media: {sieve.bequest.count:,}.")
        if new is not None and not options.dry_run:
            if not len(sieve.numbers):
                steps = ", ".join(f"{step} dropped {count:,}" for step, count in sieve.dropped.items())
                raise PrepError(f"no sample of {reader.store.root} is left ({steps}), so nothing was written")
            info = reader.info.model_copy(update=_how_made(sieve, options) | {"view": parent})
            with new_dataset(Store(new), "select", shown) as lock:
                if options.dedup or options.not_in or len(sieve.pairs):
                    with lock.store.create(PAIRS_FILE) as file:
                        pq.write_table(sieve.pairs, file, compression="zstd")
                info = (_write_view if options.view else _write_copy)(lock, table, sieve, info, files)
    return SelectResult(info, len(sieve.numbers), sieve.dropped, sieve.pairs, tuple(shown.notes))


def _how_made(sieve: Sieve, options: SelectOptions) -> dict[str, Any]:
    root, given = sieve.reader.store.root, options.given()
    history = [*history_of(sieve.reader), command("select", [root, "NEW"], given)]
    given.pop("view", None)
    if options.not_in:
        given["not_in"] = list(map(without_secrets, options.others))
    if similar := sieve.similar:
        given |= {"similar": similar.cosine, "model": similar.model}
        given |= {"not_in_similar": similar.not_in_cosine} if options.not_in else {}
    record = {key: without_secrets(one) if isinstance(one, str) else one for key, one in given.items()}
    return {
        "history": history,
        "selection": {"from": without_secrets(root), **record, "dropped": sieve.dropped},
    }


def _columns(sieve: Sieve, chosen: Selection, source: AnnotatedColumns, *, inherited: bool = True) -> Columns:
    """An annotation of the chosen samples. Without `inherited`, only where it is not the parent's."""
    annotation = Annotation(chosen, source.prefix)
    starts = dict(zip((one.name for one in chosen.shards), chosen.starts, strict=False))
    bequest = sieve.bequest if CAPTIONS in source.schema.names else None

    def read(shard: ShardInfo) -> tuple[Origin, pa.Table] | None:
        numbers = sieve.numbers[starts[shard.name] :][: shard.samples]
        found = bequest.scored(source.prefix, numbers) if bequest else None
        return found or (annotation.read(shard) if inherited else None)

    return read


def _write_copy(
    lock: DatasetLock, table: SampleTable, sieve: Sieve, info: DatasetInfo, files: dict[str, bytes]
) -> DatasetInfo:
    chosen = sieve.reader.only(sieve.numbers, sieve.captions)
    annotations = {one.prefix: _columns(sieve, chosen, one) for one in table.annotations}
    names = sieve.fence.names_for(sieve.videos, chosen)
    return write_copy(lock, Copy([Source(table, chosen, annotations)], info, files, sieve.fence, names))


def _write_view(
    lock: DatasetLock, table: SampleTable, sieve: Sieve, info: DatasetInfo, files: dict[str, bytes]
) -> DatasetInfo:
    new, parent, old = lock.store, sieve.reader, sieve.reader.info.counts
    chosen = parent.only(sieve.numbers, sieve.captions)
    one_each = old.captions == old.samples and not old.uncaptioned and not chosen.changes_captions

    def examine(shard: ShardInfo) -> tuple[ShardInfo, np.ndarray, np.ndarray]:
        index = chosen.index(shard)
        facts = {"index_sha256": parent.content_digest(shard, index), "bytes": int(index["size"].sum())}
        captions = np.ones(len(index)) if one_each else chosen.columns(shard, ["captions"])[0].to_numpy()
        return shard.model_copy(update=facts), index["key"], captions

    shards, held, counts, listed = [], [], Counter[str](), pa.BufferOutputStream()
    deltas = {"key": "DELTA_BYTE_ARRAY", "place": "DELTA_BINARY_PACKED"}
    with (
        lock.progress.stage("Listing samples", "shards", len(chosen.shards)) as stage,
        pq.ParquetWriter(
            listed, _KEYS, compression="zstd", use_dictionary=False, column_encoding=deltas
        ) as writer,
    ):
        for shard, keys, captions in stage.counting(ahead(chosen, examine, chosen.shards)):
            shards.append(shard)
            held.append(keys)
            counts.update(captions=int(captions.sum()), uncaptioned=int((captions == 0).sum()))
            if len(held) == _SHARDS_IN_A_GROUP or len(shards) == len(chosen.shards):
                places = np.concatenate([chosen.places(one) for one in shards[-len(held) :]])
                columns = [_arrow_texts(np.concatenate(held)), arrow_numbers(places).cast(pa.uint32())]
                writer.write_table(pa.Table.from_arrays(columns, schema=_KEYS))
                held = []
            if shard.table_sha256:
                new.write(CaptionFiles.file(shard), sieve.captions.store.read(CaptionFiles.file(shard)))
    for source in table.annotations if sieve.bequest else ():
        own = _columns(sieve, chosen, source, inherited=False)
        for shard in chosen.shards:
            if found := own(shard):
                Annotation(new, source.prefix).write(shard, *found)
    sieve.fence.names.write(new)
    files = files | {KEYS_FILE: listed.getvalue().to_pybytes()}
    for name, data in files.items():
        new.write(name, data)

    # Only the shards have the tokens, so a view's are its parent's in proportion.
    share = counts["captions"] / max(old.captions, 1)
    counts.update(
        {name: round(share * getattr(old, name)) for name in ("tokens", "unknown_tokens", "cut_captions")}
    )
    rows = min(counts["captions"] + counts["uncaptioned"], rows_held(parent.info))
    counts.update(samples=len(chosen), unselected=old.unselected + rows_held(parent.info) - rows)
    added = counts["captions"] + counts["uncaptioned"] - rows
    changes = {
        "format_version": FORMAT_VERSION,
        "counts": old.model_copy(update=counts),
        "selection": info.selection
        | ({ADDED_CAPTIONS: added} if added else {})
        | sieve.fence.write(new, chosen, is_view=True),
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        "shards": shards,
    }
    info = info.model_copy(update=changes)
    lock.check()
    new.write(INFO_FILE, info.model_dump_json(indent=2).encode() + b"\n")
    return info


def _arrow_texts(texts: np.ndarray) -> pa.Array:
    """From NumPy's padded bytes, with no Python object for each."""
    offsets = np.append(0, np.strings.str_len(texts).cumsum()).astype(np.int32)
    data = texts.view(np.uint8)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(data[data != 0]))
