import shutil

import numpy as np
import pytest
import torch

import prep
from tests.annotate.tiny import stored

pytestmark = pytest.mark.gpu


def on_both(call, out, tmp_path):
    """The folders and results of a call on the CPU, and on the device that is chosen when none is named."""
    other = shutil.copytree(out, tmp_path / "other")
    on_cpu = call(prep.open(other), device="cpu")
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    on_gpu = call(prep.open(out))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before + 10
    return other, on_cpu, on_gpu


@pytest.mark.parametrize("kind", ["clip", "siglip", "xclip", "dinov2"])
def test_embeddings_on_a_gpu_are_the_cpus(kind, out, tiny, tmp_path):
    other, *_ = on_both(lambda data, **where: data.embed(tiny(kind), name="v", **where), out, tmp_path)
    np.testing.assert_allclose(stored(out, "v")["v"], stored(other, "v")["v"], atol=2e-5)
    for precision in ("bfloat16", "float16"):
        prep.open(out).embed(tiny(kind), name=precision, precision=precision, batch_size=1)
        np.testing.assert_allclose(stored(out, precision)[precision], stored(other, "v")["v"], atol=0.15)


@pytest.mark.parametrize("kind", ["siglip", "xclip"])
def test_scores_figures_and_matches_on_a_gpu_are_the_cpus(kind, out, tiny, tmp_path):
    def everything(data, **where):
        data.score(tiny(kind), **where)
        data.embed(tiny(kind), **where)
        return data.eval(tiny(kind), **where), [one["similarity"] for one in data.search("a dog", **where)]

    other, on_cpu, on_gpu = on_both(everything, out, tmp_path)
    assert stored(out, "score")["score"] == pytest.approx(stored(other, "score")["score"], abs=2e-5)
    assert on_gpu == (on_cpu[0], pytest.approx(on_cpu[1], abs=2e-5))


def test_captions_on_a_gpu_are_the_cpus(out, tiny, tmp_path):
    other, *_ = on_both(
        lambda data, **where: data.caption(tiny("smolvlm"), max_tokens=6, **where), out, tmp_path
    )
    assert stored(out, "generated_caption") == stored(other, "generated_caption")


def test_a_function_is_told_of_the_gpu(out):
    prep.open(out).annotate(lambda batch: torch.ones(len(batch["keys"]), device=batch["device"]), name="one")
    prep.open(out).annotate(lambda batch: [batch["device"].type] * len(batch["keys"]), name="place")
    assert (stored(out, "one")["one"], stored(out, "place")["place"]) == ([1] * 7, ["cuda"] * 7)
