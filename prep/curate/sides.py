"""Which samples are of one video, and which side of a split each video is on."""

import posixpath
import re
from bisect import bisect_right
from hashlib import blake2b

import numpy as np

from prep.builder.plan.inherited import lineage
from prep.curate.table import SampleTable
from prep.media.ref import resolve

_SPAN_IN_ID = re.compile(r"_\d{6}_\d{6}(\.\w+)?$")  # VATEX and Kinetics name a clip after its video


def video_ids(table: SampleTable) -> np.ndarray:
    """For each sample, a number that all spellings of its video share, in any dataset."""
    _, plannings = lineage(table.reader)
    firsts, roots = [one.first_row for one in plannings], ["/", *(one.source.media_root for one in plannings)]
    digests = bytearray()
    for batch in table.batches("row, source"):
        for row, source in zip(*batch.to_pydict().values(), strict=True):
            video = _SPAN_IN_ID.sub("", resolve(source, roots[bisect_right(firsts, row)]))
            digests += blake2b(video.encode(), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def held_out(table: SampleTable, numbers: np.ndarray, share: float, seed: int) -> np.ndarray:
    """For each of these samples, whether it is in the validation split.

    A video's side follows from its name in its first row, so it stays the same as a dataset grows.
    """
    videos = video_ids(table)
    order = np.lexsort((table.ranks("--split", "row"), videos))
    namers, places = np.unique(order[videos[order].searchsorted(videos[numbers])], return_inverse=True)
    draws = bytearray()
    for batch in table.batches("source", namers):
        for source in batch[0].to_pylist():
            name = _SPAN_IN_ID.sub("", posixpath.normpath(source.replace("\\", "/")))
            draws += blake2b(f"{seed} {name}".encode(), digest_size=4).digest()
    return (np.frombuffer(draws, "<u4") < share * 2**32)[places]
