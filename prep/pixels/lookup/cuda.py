"""The table lookup on CUDA, in Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 1024  # pixels for each program


@triton.jit
def lookup_kernel(  # type: ignore[no-untyped-def]
    table, source, out, frames, width, pixels, blocks,
    source_b, source_t, source_h, source_w, source_c,
    out_b, out_t, out_h, out_w, out_c,
    CHANNELS: tl.constexpr, WHOLE_ROWS: tl.constexpr, PACKED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Every offset grows from these 64-bit values, so none wraps at 2**31.
    frame = (tl.program_id(0) // blocks).to(tl.int64)
    first = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    source += frame // frames * source_b + frame % frames * source_t
    out += frame // frames * out_b + frame % frames * out_t
    lanes = tl.arange(0, BLOCK)

    # Each step covers consecutive *output* addresses, which are most of the traffic.
    for step in tl.static_range(CHANNELS):
        if PACKED:
            element = step * BLOCK + lanes
            pixel = first + element // CHANNELS
            channel = (element % CHANNELS).to(tl.int64)
            write = first * CHANNELS + element
            inside = write < tl.cast(pixels, tl.int64) * CHANNELS
        else:
            pixel = first + lanes
            channel = tl.cast(step, tl.int64)
            write = channel * out_c + _place(pixel, width, out_h, out_w, WHOLE_ROWS)
            inside = pixel < pixels
        read = channel * source_c + _place(pixel, width, source_h, source_w, WHOLE_ROWS)
        value = tl.load(source + read, mask=inside, other=0)
        tl.store(out + write, tl.load(table + channel * 256 + value.to(tl.int32)), mask=inside)


@triton.jit
def _place(pixel, width, row_stride, pixel_stride, WHOLE_ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    if WHOLE_ROWS:
        return pixel * pixel_stride
    else:  # noqa: RET505  Triton compiles whatever follows a return
        return pixel // width * row_stride + pixel % width * pixel_stride


def launch_arguments(table: torch.Tensor, source: torch.Tensor, out: torch.Tensor) -> tuple[int, tuple]:
    """The number of programs and the kernel's arguments, for [B, T, H, W, C] tensors of any strides."""
    clips, frames, height, width, channels = source.shape
    blocks = -(-height * width // BLOCK)
    # Without gaps between rows a pixel's place needs no division.
    whole_rows = all(tensor.stride(2) == width * tensor.stride(3) for tensor in (source, out))
    packed = out.stride()[2:] == (width * channels, channels, 1)
    sizes = (frames, width, height * width, blocks)
    constants = (channels, whole_rows, packed, BLOCK)
    return clips * frames * blocks, (table, source, out, *sizes, *source.stride(), *out.stride(), *constants)


def lookup(table: torch.Tensor, source: torch.Tensor, out: torch.Tensor) -> None:
    """Queue `out[..., c] = table[c, source[..., c]]` on the current stream of the current device."""
    programs, arguments = launch_arguments(table, source, out)
    lookup_kernel[(programs,)](*arguments)
