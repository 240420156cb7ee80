"""NVDEC and the cores at work on one build."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from prep import Recipe, build_dataset
from prep.builder.execution import NVDEC_WORKERS, Execution
from prep.builder.runner import Runner, TaskSettings
from prep.engines.engine import usable_cores
from tests.built import SMALL


@pytest.mark.parametrize(("decoder", "beside"), [("nvdec", usable_cores()), ("torchcodec", 0)])
def test_each_core_gets_a_worker_beside_those_that_feed_nvdec(decoder, beside):
    engine = SimpleNamespace(workers=lambda job, count: nullcontext([job.settings.decoder] * (count or 4)))
    workers = Runner(engine, TaskSettings(Recipe(), None, decoder, "cuda"), Execution())._workers
    assert workers == [decoder] * (NVDEC_WORKERS if beside else 4) + ["pyav"] * beside


@pytest.mark.gpu
def test_nvdec_and_the_cores_write_the_shards_of_a_cpu_build(manifest, unbroken, tmp_path):
    flags = {"decoder": "nvdec", "device": "cuda", "workers": NVDEC_WORKERS + 1, "shard_size": 4}
    counts = build_dataset(manifest, tmp_path, **flags, **SMALL).dataset.counts
    assert 0 < counts.cpu_fallbacks < 36
    for shard in sorted(unbroken.glob("shards/*.tar")):
        assert (tmp_path / "shards" / shard.name).read_bytes() == shard.read_bytes()
