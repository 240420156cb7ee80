"""The verifier, fed by a decoder that misbehaves in one way at a time."""

from fractions import Fraction

import numpy as np
import pytest

from prep.video.decode.plan import Output, plan, verified
from prep.video.index.frame_index import FOREVER, FrameIndex, UntrustedIndex

PTS = np.array([0, 2, 1, 4, 3])  # in decoding order: I P B P B


def results(wanted, outputs, *, flagged=(), damaged_packets=()):
    """Each wanted frame's picture, which is its timestamp, or the reason for its error."""
    packets, last_use = np.arange(5), np.array([FOREVER, FOREVER, 2, FOREVER, 4])
    damaged = np.isin(packets, damaged_packets)
    index = FrameIndex(Fraction(1), packets, 5, np.argsort(PTS), PTS, PTS, last_use, 0 * PTS, damaged)
    [run] = plan(index, wanted)
    found = verified(
        index, run, (Output(pts, pts, pts in flagged) for pts in outputs), lambda picture: picture
    )
    return [getattr(result, "reason", result) for _, result in found]


def test_a_sound_decode_passes():
    assert results([1, 3], [0, 1, 2, 3, 4]) == [1, 3]


@pytest.mark.parametrize(
    "outputs",
    [[0, 2, 1, 3, 4], [0, 1, 1, 2, 3, 4], [0, 1, 3, 4], [0, 1, 2, 3], [0, 1, 7, 2, 3, 4]],
    ids=["out of order", "twice", "a reference missing", "ends early", "unknown time"],
)
def test_pictures_that_the_index_does_not_predict_end_the_trust_in_it(outputs):
    with pytest.raises(UntrustedIndex):
        results([1, 3], outputs)


def test_a_b_frame_waits_for_the_reference_that_comes_out_after_it():
    assert results([0, 1], [0, 1, 2], flagged=[2]) == [0, "damaged"]


def test_damage_spoils_only_the_frames_that_depend_on_it():
    assert results([1, 3], [0, 1, 2, 3, 4], flagged=[1]) == ["damaged", 3]
    assert results([1, 3], [0, 1, 2, 3, 4], damaged_packets=[3]) == [1, "damaged"]


def test_after_damage_a_picture_that_never_came_out_is_damage_too():
    assert results([1, 3], [0, 1, 2, 3], flagged=[1]) == ["damaged", "damaged"]
