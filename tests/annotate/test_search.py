import json

import numpy as np
import pytest

from tests.annotate.tiny import their_results
from tests.built import frames, samples
from tests.commands import prep_here as prep


def test_search_ranks_by_the_cosine_of_one_models_stored_embeddings(out, tiny, no_decoding):
    assert "run `prep embed`" in prep("search", out, "a red dog", status=2)
    for kind in ("siglip", "dinov2"):
        prep("embed", out, "--model", tiny(kind))
    assert "choose one with --model" in prep("search", out, "a red dog", status=2)
    assert "sees only pictures" in prep("search", out, "a red dog", "--model", tiny("dinov2"), status=2)
    assert "run `prep embed`" in prep("search", out, "a red dog", "--model", tiny("clip"), status=2)
    assert "some words" in prep("search", out, " ", status=2)

    no_decoding()
    command = "search", out, "a red dog", "--model", tiny("siglip"), "--top", 5
    found, by_key = json.loads(prep(*command, "--json")), {one["key"]: one for one in samples(out)}
    cosines = their_results(tiny("siglip"), map(frames, by_key.values()), ["a red dog"])[1][:, 0]
    assert [match["similarity"] for match in found] == pytest.approx(np.sort(cosines)[::-1][:5], abs=1e-5)
    for match in found:
        assert match["similarity"] == pytest.approx(cosines[list(by_key).index(match["key"])], abs=1e-5)
        assert match["caption"] == by_key[match["key"]]["captions"][0]
    assert [line.split()[1] for line in prep(*command).splitlines()] == [match["key"] for match in found]
