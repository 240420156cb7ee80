"""Datasets whose size costs nothing to make."""

import os

from prep.dataset.info import INFO_FILE, shard_files, shard_name
from prep.dataset.reader import DatasetReader


def repeat_first_shard(out, count):
    info = DatasetReader(out).info
    for number in range(1, count):
        for first, link in zip(shard_files(0), shard_files(number), strict=True):
            os.link(out / first, out / link)
    shards = [info.shards[0].model_copy(update={"name": shard_name(number)}) for number in range(count)]
    (out / INFO_FILE).write_text(info.model_copy(update={"shards": shards}).model_dump_json())
