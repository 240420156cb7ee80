"""Where the right answer ranks among all answers, a block of cosines at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prep.progress import Stage

# The same clip gives cosines this far apart in two batches, from rounding alone. That is still a tie.
_TIE = 1e-6
_Z = 1.959964


class RetrievalRanks(NamedTuple):
    of_clips: np.ndarray  # for each caption, the rank of its clip among all clips
    of_captions: np.ndarray  # for each clip, the rank of its best caption among the other clips' captions
    of_texts: np.ndarray  # for each clip, the same among distinct texts, which is what classes are
    best: np.ndarray  # for each clip, the row of `pairs` that has its best caption


def rank_pairs(
    cosines: Callable[[np.ndarray, np.ndarray], np.ndarray],
    views: np.ndarray,
    texts: np.ndarray,
    pairs: np.ndarray,
    block: tuple[int, int],
    stage: Stage,
) -> RetrievalRanks:
    """`pairs` has a row for each caption: its clip, rising, and its place in the distinct `texts`.

    Ranks count from 1, and a tie counts against the model.
    """
    clip_of, text_of = pairs.T
    starts = clip_of.searchsorted(np.arange(len(views) + 1))
    own = np.concatenate(
        [
            cosines(views[at : at + 1], texts[text_of[starts[at] : starts[at + 1]]])[0]
            for at in range(len(views))
        ]
    )
    best = np.maximum.reduceat(own, starts[:-1])
    uses = np.bincount(text_of, minlength=len(texts))
    by_text = np.argsort(text_of, kind="stable")
    text_starts = np.concatenate([[0], uses.cumsum()])
    of_clips = np.ones(len(pairs), np.int64)
    of_captions, of_texts = np.ones((2, len(views)), np.int64)

    for top in range(0, len(views), block[0]):
        clips = slice(top, top + block[0])
        for left in range(0, len(texts), block[1]):
            right = min(left + block[1], len(texts))
            found = cosines(views[clips], texts[left:right])
            captions = by_text[text_starts[left] : text_starts[right]]
            inside = captions[(clip_of[captions] >= top) & (clip_of[captions] < clips.stop)]
            right_answers = clip_of[inside] - top, text_of[inside] - left

            beaten = found >= best[clips, None] - _TIE
            of_captions[clips] += beaten @ uses[left:right]
            np.subtract.at(of_captions, clip_of[inside], beaten[right_answers])
            beaten[right_answers] = False
            of_texts[clips] += beaten.sum(1)

            # One text can be the caption of any number of clips, so these come in blocks too.
            for some in np.array_split(captions, -(-len(captions) // block[1])):
                of_clips[some] += (found[:, text_of[some] - left] >= own[some] - _TIE).sum(0)
            of_clips[inside] -= found[right_answers] >= own[inside] - _TIE
        stage.done += len(found)
    return RetrievalRanks(of_clips, of_captions, of_texts, np.lexsort((-own, clip_of))[starts[:-1]])


def interval(hits: np.ndarray, samples: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval for the share of queries that hit. `samples` has each query's sample.

    The captions of one sample hit or miss together, so they count for fewer queries than they are: as many as
    would give the variance that is seen between samples.
    """
    _, groups = np.unique(samples, return_inverse=True)
    share, count = float(hits.mean()), float(groups.max() + 1)
    if (variance := float((np.bincount(groups, hits - share) ** 2).sum()) / len(hits) ** 2) > 1e-18:
        count = min(len(hits), share * (1 - share) / variance)
    spread = _Z**2 / count
    middle, half = share + spread / 2, (spread * share * (1 - share) + spread**2 / 4) ** 0.5
    return max(0.0, min(share, (middle - half) / (1 + spread))), min(
        1.0, max(share, (middle + half) / (1 + spread))
    )
