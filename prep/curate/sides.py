"""Which side of a split each sample is on. All samples of one video are on the same side."""

import json
import posixpath
import re
from bisect import bisect_right
from contextlib import suppress
from hashlib import blake2b

import numpy as np

from prep.curate.table import SampleTable
from prep.dataset.reader import DatasetReader
from prep.errors import PrepError
from prep.media.ref import resolve

_SPAN_IN_ID = re.compile(r"_\d{6}_\d{6}(\.\w+)?$")  # VATEX and Kinetics name a clip after its video


def held_out(reader: DatasetReader, table: SampleTable, share: float, seed: int) -> np.ndarray:
    """For each sample, whether it is in the validation split.

    A video's side follows from its name in its first row, so it stays the same as a dataset grows.
    """
    firsts, roots = zip(*media_roots(reader) or [(0, "/")], strict=True)
    cursor, draws, videos = table.query("SELECT row, source FROM samples"), bytearray(), bytearray()
    while chunk := cursor.fetchmany(1 << 16):
        for row, source in chunk:
            name = _SPAN_IN_ID.sub("", posixpath.normpath(source.replace("\\", "/")))
            draws += blake2b(f"{seed} {name}".encode(), digest_size=4).digest()
            video = _SPAN_IN_ID.sub("", resolve(source, roots[bisect_right(firsts, row) - 1]))
            videos += blake2b(video.encode(), digest_size=8).digest()
    by_row = np.argsort(table.query("SELECT row FROM samples").fetchnumpy()["row"], kind="stable")
    _, first, video_of = np.unique(
        np.frombuffer(videos, "<u8")[by_row], return_index=True, return_inverse=True
    )
    sides = np.empty(len(by_row), bool)
    sides[by_row] = np.frombuffer(draws, "<u4")[by_row[first]][video_of] < share * 2**32
    return sides


def media_roots(reader: DatasetReader) -> list[tuple[int, str]]:
    """The first row of each manifest that went into the dataset, with its media root."""
    selection = reader.info.selection
    if "media_roots" in selection:
        return selection["media_roots"]
    with suppress(PrepError, RecursionError):  # the first release's selections name only their parent
        if selection:
            return media_roots(DatasetReader(selection["from"]))
    names = [f"plan/{name}" for name in reader.store.sizes("plan") if re.fullmatch(r"\d+\.json", name)]
    plannings = map(json.loads, reader.store.read_many(names))
    return sorted((one["first_row"], one["source"]["media_root"]) for one in plannings if one["rows"])
