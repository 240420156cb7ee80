import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from prep.annotate import layers
from prep.annotate.encoders import load_encoder, loaded
from prep.annotate.options import ModelOptions
from prep.dataset.reader import Selection
from prep.progress import Progress
from tests.annotate.tiny import stored, their_results
from tests.built import frames, samples
from tests.commands import prep_here as prep

CPU = torch.device("cpu")


def precisions(out, name):
    files = sorted((out / "annotations" / name).glob("*.parquet"))
    return [json.loads(pq.read_schema(file).metadata[b"prep"])["precision"] for file in files]


def errors(out, name, model):
    """How far each sample's vector is from that of transformers in float32."""
    return np.abs(stored(out, name)[name] - their_results(model, map(frames, samples(out)))[0]).max(1)


@pytest.fixture
def machine(monkeypatch):
    """Call it with the precisions that are quicker than float32, and the cosine that tiny models need."""
    monkeypatch.setattr(layers, "_FIRST", "none")  # They have only one block.

    def become(*quicker, cosine=0.98):
        monkeypatch.setattr(loaded, "quicker_precisions", lambda *_: list(quicker))
        monkeypatch.setattr(loaded, "_LEAST_COSINE", cosine)
        monkeypatch.setattr(loaded, "_FEW", 0)

    return become


@pytest.mark.parametrize("on_x86", {layers._ON_X86, False})
@torch.no_grad()
def test_int8_survives_huge_channels_and_ignores_the_batch(on_x86, monkeypatch):
    monkeypatch.setattr(layers, "_ON_X86", on_x86)
    torch.manual_seed(0)
    layer, tokens = nn.Linear(512, 64), torch.randn(40, 512)
    tokens[:, 7], layer.weight[:, 7] = 100, 0  # A plain scale would leave the other channels two bits.
    tokens[1], tokens[2] = 0, tokens[2] / 1000
    quick, exact = layers.Int8Linear(layer), layer(tokens)
    found = quick(tokens)
    assert quick._weights[0].is_mkldnn == on_x86
    assert torch.equal(found[1], layer.bias)
    assert torch.cosine_similarity(found - layer.bias, exact - layer.bias)[2:].min() > 0.985
    assert torch.equal(quick(tokens[5:8]), found[5:8])


@torch.no_grad()
def test_no_sum_of_int8_products_is_clipped():
    """Rotated, these tokens and weights are all at their largest, with many orders of signs."""
    layer, tokens = nn.Linear(64, 32, bias=False), torch.eye(32).repeat(1, 2)
    layer.weight[:] = tokens
    torch.testing.assert_close(layers.Int8Linear(layer)(tokens), layer(tokens), atol=0.02, rtol=0)


def test_int8_spares_the_end_of_the_first_mlp():
    blocks = (nn.ModuleDict({"up": nn.Linear(32, 64), "down": nn.Linear(64, 32)}) for _ in range(2))
    layers.use_int8(model := nn.ModuleDict({"blocks": nn.ModuleList(blocks)}))
    changed = [name for name, one in model.named_modules() if isinstance(one.forward, layers.Int8Linear)]
    assert changed == ["blocks.0.up", "blocks.1.up", "blocks.1.down"]


@torch.no_grad()
def test_each_stand_in_is_used_only_where_it_is_quicker(monkeypatch):
    layer, tokens = nn.Linear(64, 32), torch.randn(2, 100, 64)
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.ModuleDict({"fc": layer})])})
    exact, threads = layer(tokens), torch.get_num_threads()
    assert layers._seconds("int8", 64) > 0 and torch.get_num_threads() == threads
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(layers, "_seconds", lambda kind, _: seconds[kind])
    seconds = {"float32": 10, "packed": 11, "bfloat16": 5, "int8": 3}
    assert layers.quicker_precisions(model, CPU) == []  # It is small.
    monkeypatch.setattr(layers, "_SMALL", 0)
    monkeypatch.setattr(layers, "_ON_X86", True)
    for times, expected in (((5, 3), ["int8", "bfloat16"]), ((3, 2.9), ["bfloat16"]), ((90, 9), [])):
        seconds["bfloat16"], seconds["int8"] = times
        assert layers.quicker_precisions(model, CPU) == expected
    for seconds["packed"], is_packed in ((11, False), (9, True)):
        layers.use_packed_weights(model)
        torch.testing.assert_close(layer(tokens), exact)
        assert ("_packed" in getattr(layer.forward, "__dict__", ())) == is_packed


@pytest.mark.parametrize("kind", ["clip", "xclip"])
def test_auto_takes_the_first_precision_that_agrees_with_float32(kind, out, tiny, machine):
    for name, quicker, cosine, expected in (
        ("a", ["int8", "bfloat16"], 0.98, "int8"),
        ("b", ["bfloat16"], 0.98, "bfloat16"),
        ("c", ["int8", "bfloat16"], 1 - 1e-6, "float32"),
    ):
        machine(*quicker, cosine=cosine)
        prep("embed", out, "--model", tiny(kind), "--name", name)
        assert precisions(out, name) == [expected] * 3
        found = errors(out, name, tiny(kind))
        assert found.max() < 1e-5 if expected == "float32" else 1e-4 < found.min() <= found.max() < 0.1
        np.testing.assert_allclose(np.linalg.norm(stored(out, name)[name], axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("kind", ["clip", "bert"])
def test_a_text_is_padded_alike_beside_any_other(kind, seven_clips, tiny, machine):
    options, widths = ModelOptions(precision="int8"), []
    encoder = load_encoder(tiny(kind), Selection(seven_clips), options, Progress(False), frames=False)
    words = next(one for one in encoder._model.modules() if getattr(one, "num_embeddings", 0) == 64)
    words.register_forward_pre_hook(lambda _, inputs: widths.append(tuple(inputs[0].shape)))
    texts = ["a dog", "a " * 9, "the green cat sleeps", "the blue boat sinks the red cat"]
    together = encoder.texts(texts)
    assert widths == [(2, 8), (2, 12)]
    encoder._forget()
    np.testing.assert_allclose([encoder.texts([one])[0] for one in texts], together, atol=1e-6)


def test_a_run_resumes_in_its_precision_on_any_machine(out, tiny, machine):
    command = "embed", out, "--model", tiny("clip"), "--name"
    prep(*command, "slow", "--part", "0/3")
    machine("int8")
    prep(*command, "slow")
    prep(*command, "quick", "--part", "0/3")
    machine()
    assert "precision (int8)" in prep(*command, "quick", "--precision", "float32", status=2)
    assert "Embedded 4 samples" in prep(*command, "quick")
    assert errors(out, "slow", tiny("clip")).max() < 1e-5 < errors(out, "quick", tiny("clip")).min()
    prep(*command, "quick", "--precision", "float32", "--replace")
    assert errors(out, "quick", tiny("clip")).max() < 1e-5


def test_parts_that_start_together_on_unlike_machines_agree(out, tiny, machine, monkeypatch):
    command = "embed", out, "--model", tiny("clip"), "--name", "v", "--part"

    def overtaken(*_):
        machine("int8")
        prep(*command, "0/2")
        return []

    machine()
    monkeypatch.setattr(loaded, "quicker_precisions", overtaken)
    assert "once all parts are" not in prep(*command, "1/2").split("Embedded")[-1]
    assert precisions(out, "v") == ["int8"] * 3 and errors(out, "v", tiny("clip")).min() > 1e-4


def test_scores_check_their_texts_and_record_the_embeddings_that_they_read(out, tiny, machine, no_decoding):
    command = "score", out, "--model", tiny("clip")
    prep("embed", out, "--model", tiny("clip"), "--precision", "bfloat16")
    no_decoding()
    machine("int8")
    prep(*command, "--name", "quick")
    machine("int8", cosine=1 - 1e-6)
    prep(*command, "--part", "0/3")
    prep(*command)
    assert (
        precisions(out, "quick") + precisions(out, "score")
        == ["int8+bfloat16"] * 3 + ["float32+bfloat16"] * 3
    )
    assert "other precision" in prep(*command, "--precision", "float32", status=2)
