"""Giving each planned sample its place in a shard."""

import random
from collections.abc import Iterable, Iterator

from prep.build.work import Task
from prep.recipe import Recipe

# A video is decoded once, so its clips can be spread only over shards that are open together.
_MEDIA_TO_MIX = 256
_MAX_OPEN_SHARDS = 32


def place(tasks: Iterable[Task], recipe: Recipe, first_shard: int) -> Iterator[tuple[list[Task], int]]:
    """Blocks of tasks that fill whole shards, each with its count of samples. The last may fall short."""
    position = first_shard * recipe.shard_size
    for block, count in _blocks(tasks, recipe):
        places = list(range(position, position + count))
        if recipe.shuffle is not None:
            random.Random(f"{recipe.shuffle} {position}").shuffle(places)
        following = iter(places)
        for task in block:
            task.samples[:] = [sample._replace(position=next(following)) for sample in task.samples]
        position += count
        yield block, count


def _blocks(tasks: Iterable[Task], recipe: Recipe) -> Iterator[tuple[list[Task], int]]:
    size = recipe.shard_size
    enough = 1 if recipe.shuffle is None else min(size, _MEDIA_TO_MIX)
    block: list[Task] = []
    count = 0
    for task in tasks:
        done, joined = 0, False
        while done < len(task.samples):
            samples = task.samples[done : done + size - count % size]
            if joined:
                block[-1].samples.extend(samples)
            else:
                block.append(Task(task.path, task.member, samples))
            done, count, joined = done + len(samples), count + len(samples), True
            if count % size == 0 and (len(block) >= enough or count == size * _MAX_OPEN_SHARDS):
                yield block, count
                block, count, joined = [], 0, False
    if block:
        yield block, count
