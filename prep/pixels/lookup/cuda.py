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


@triton.jit
def rgb_kernel(table, words, out, pixels, blocks, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Packed RGB frames to planes. Loads of single bytes, not memory, would limit the general kernel."""
    frame = (tl.program_id(0) // blocks).to(tl.int64)
    words += frame * (pixels // 4 * 3)
    out += frame * pixels * 3
    # Four pixels lie in three words.
    group = (tl.program_id(0) % blocks) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[:, None]
    pixel = tl.arange(0, 4)[None, :]
    inside = group < pixels // 4
    first = tl.load(words + 3 * group, mask=inside, other=0)
    second = tl.load(words + 3 * group + 1, mask=inside, other=0)
    third = tl.load(words + 3 * group + 2, mask=inside, other=0)
    for channel in tl.static_range(3):
        byte = 3 * pixel + channel
        word = tl.where(byte < 4, first, tl.where(byte < 8, second, third))
        value = tl.load(table + channel * 256 + (word >> byte % 4 * 8 & 255))
        tl.store(out + channel * pixels + 4 * group + pixel, value, mask=inside)


def is_whole_rgb(source: torch.Tensor, out: torch.Tensor) -> bool:
    """Whether these are the usual layouts, with every frame made of whole words."""
    *_, height, width, channels = source.shape
    aligned = height * width % 4 == source.data_ptr() % 4 == source.storage_offset() % 4 == 0
    dense = source.is_contiguous() and out.movedim(-1, 2).is_contiguous()
    return bool(channels == 3 and aligned and dense and 3 * height * width < 2**31)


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
    if is_whole_rgb(source, out):
        clips, frames, height, width, _ = source.shape
        words, blocks = source.view(-1).view(torch.int32), triton.cdiv(height * width, BLOCK)
        rgb_kernel[(clips * frames * blocks,)](table, words, out, height * width, blocks, BLOCK)
        return
    programs, arguments = launch_arguments(table, source, out)
    lookup_kernel[(programs,)](*arguments)
