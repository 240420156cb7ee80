"""A dataset written straight from given members, with no media behind it."""

from itertools import islice

from prep.dataset.commit import commit
from prep.dataset.info import Counts, DatasetInfo
from prep.dataset.lock import locked
from prep.dataset.table import SampleRow
from prep.dataset.tar import pack_sample, sample_key
from prep.dataset.writer import ShardWriter
from prep.media.store import Store
from prep.progress import Progress
from prep.recipe import Recipe


def table_row(row, **changes):
    fields = (
        sample_key(row),
        row,
        f"{row}.mp4",
        f"caption {row}",
        1,
        0.0,
        2.0,
        2.0,
        24.0,
        128,
        96,
        4,
        0.5,
        0.1,
    )
    return SampleRow(*fields, phash=f"{row:064x}")._replace(**changes)


def write_dataset(out, samples, recipe=None, *, files=None, rejections=(), rows=table_row):
    """`samples` gives each sample's members by suffix. Shards hold `recipe.shard_size` of them."""
    recipe = recipe or Recipe(frames=8)
    store, shards, numbered = Store(out), [], enumerate(samples)
    while batch := list(islice(numbered, recipe.shard_size)):
        with ShardWriter(store, len(shards)) as writer:
            for number, members in batch:
                row = rows(number)
                writer.add(pack_sample(row.key, members), row)
            shards.append(writer.finish())
    total = sum(shard.samples for shard in shards)
    counts = Counts(rows=total + len(rejections), captions=total)
    info = DatasetInfo(recipe=recipe, decoder="pyav", device="cpu", versions={}, counts=counts, shards=shards)
    with locked(store, "test", Progress(False)) as lock:
        return commit(lock, info, files or {}, rejections)
