"""The Triton kernel without a GPU: run by Triton's interpreter, and compiled for an H100."""

import importlib.util
import mmap
import re

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from prep.pixels.lookup import cpu, cuda


@pytest.fixture
def interpreted(monkeypatch):
    """A second copy of the module, since Triton picks the interpreter when a kernel is defined."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    module = importlib.util.module_from_spec(cuda.__spec__)
    module.__spec__.loader.exec_module(module)
    return module


def noise(*shape, dtype=torch.uint8):
    return torch.randint(
        torch.iinfo(dtype).max, shape, dtype=dtype, generator=torch.Generator().manual_seed(0)
    )


def planar(shape, dtype):
    return torch.zeros(shape, dtype=dtype).movedim(-1, 2).contiguous().movedim(2, -1)


def packed(shape, dtype):
    return torch.zeros(shape, dtype=dtype)


def gapped(shape, dtype):
    return torch.zeros([size + 1 for size in shape], dtype=dtype)[1:, 1:, 1:, 1:, 1:]


@pytest.mark.parametrize("make_out", [planar, packed, gapped])
@pytest.mark.parametrize("make_source", [planar, packed, gapped])
@pytest.mark.parametrize(("channels", "bits"), [(3, torch.int32), (1, torch.int16), (5, torch.int16)])
def test_interpreter_equals_the_cpu_kernel(interpreted, make_source, make_out, channels, bits):
    shape = (2, 2, 37, 41, channels)
    table, source = noise(channels, 256, dtype=bits), make_source(shape, torch.uint8).copy_(noise(*shape) + 1)
    out, wanted = make_out(shape, bits), packed(shape, bits)
    interpreted.lookup(table, source, out)
    cpu.lookup(table.numpy(), source.numpy(), wanted.numpy())
    assert torch.equal(out, wanted)
    assert torch.empty(0, dtype=bits).set_(out.untyped_storage()).count_nonzero() == wanted.count_nonzero()


@pytest.mark.parametrize("bits", [torch.int32, torch.int16])
def test_interpreter_reads_whole_rgb_frames_by_the_word(interpreted, bits):
    shape = (2, 2, 38, 42, 3)
    table, source, out = noise(3, 256, dtype=bits), noise(*shape) + 1, planar(shape, bits)
    interpreted.lookup_kernel = None  # the general kernel must not be the one that runs
    interpreted.lookup(table, source, out)
    assert torch.equal(out, table[torch.arange(3), source.long()])


@pytest.mark.parametrize("far_axis", range(5))
def test_interpreter_reaches_offsets_beyond_2_to_the_31(interpreted, far_axis):
    # The far stride fits in 32 bits and its double does not. Untouched pages cost nothing.
    shape, strides = (3, 3, 3, 3, 3), [81, 27, 9, 3, 1]
    strides[far_axis] = 2**30 + 243
    source, out = (
        torch.frombuffer(mmap.mmap(-1, (2**31 + 1000) * dtype.itemsize), dtype=dtype).as_strided(
            shape, strides
        )
        for dtype in (torch.uint8, torch.int16)
    )
    table = noise(3, 256, dtype=torch.int16)
    interpreted.lookup(table, source.copy_(noise(*shape)), out)
    assert torch.equal(out, table[torch.arange(3), source.long()])


@pytest.mark.parametrize(
    ("make_source", "make_out", "bits"),
    [(packed, planar, torch.int32), (packed, packed, torch.int16), (gapped, gapped, torch.int32)],
)
def test_it_compiles_for_sm_90(make_source, make_out, bits, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    shape, kernel = (1, 2, 224, 224, 3), cuda.lookup_kernel
    _, arguments = cuda.launch_arguments(
        noise(3, 256, dtype=bits), make_source(shape, torch.uint8), make_out(shape, bits)
    )
    # Specialise as a launch does: a 1 is a constant, and pointers and multiples of 16 are marked as aligned.
    signature, constants, aligned = {}, {}, {}
    for position, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if torch.is_tensor(value):
            signature[parameter.name] = "*u8" if value.itemsize == 1 else f"*i{8 * value.itemsize}"
        elif parameter.is_constexpr or value == 1:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        else:
            signature[parameter.name] = "i32"
        if (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0:
            aligned[position,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]
    if make_out is not gapped:
        assert set(re.findall(r"st\.global\S*", compiled.asm["ptx"])) == {"st.global.v4.b32"}


def test_the_rgb_kernel_compiles_for_sm_90_to_wide_loads_and_stores(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = dict.fromkeys(("table", "words", "out"), "*i32") | dict.fromkeys(("pixels", "blocks"), "i32")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(4)}
    source = triton.compiler.ASTSource(
        cuda.rgb_kernel, signature | {"BLOCK": "constexpr"}, {"BLOCK": cuda.BLOCK}, aligned
    )
    ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
    assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {"ld.global.b32", "st.global.v4.b32"}
