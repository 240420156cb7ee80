import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from triton.errors import TritonError

import prep
from prep.pixels.normalize import _triton_runs
from prep.recipe import CLIP_MEAN, CLIP_STD

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def noise(*shape, seed=0):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def expected(channels_first, mean=CLIP_MEAN, std=CLIP_STD):
    return transforms.Normalize(mean, std)(channels_first.cpu().float().div(255))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_all_256_values_equal_torchvision(device, dtype):
    image = np.stack([np.roll(np.arange(256), 50 * c) for c in range(3)], -1).astype(np.uint8)[None]
    wanted = transforms.Normalize(CLIP_MEAN, CLIP_STD)(transforms.ToTensor()(Image.fromarray(image)))
    result = prep.Normalize(dtype=dtype)(torch.from_numpy(image).to(device), "HWC")
    assert (result.dtype, result.device.type) == (dtype, device)
    assert torch.equal(result.cpu(), wanted.to(dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("layout", "shape", "axis_in", "axis_out"),
    [
        ("HWC", (5, 7, 3), -1, -3),
        ("CHW", (3, 5, 7), -3, -3),
        ("THWC", (4, 5, 7, 3), -1, -3),
        ("NCHW", (4, 3, 5, 7), -3, -3),
        ("BTHWC", (2, 4, 37, 41, 3), -1, -3),
        ("BCTHW", (2, 3, 4, 5, 7), -4, -4),
        ("THWC", (2, 2, 2, 4, 5, 7, 3), -1, -3),
    ],
)
def test_layouts(device, memory_format, layout, shape, axis_in, axis_out):
    frames = noise(*shape).to(device)
    normalize = prep.Normalize().to(device)
    result = normalize(frames, layout, memory_format=memory_format)
    assert torch.equal(result.cpu(), expected(frames.movedim(axis_in, -3)).movedim(-3, axis_out))
    assert (result.movedim(axis_out, -1) if memory_format == torch.channels_last else result).is_contiguous()
    assert torch.equal(normalize.inverse(result, layout), frames)


@pytest.mark.parametrize("device", DEVICES)
def test_strided_input_and_out(device):
    frames = noise(6, 20, 30, 4).to(device)[::2, 3:17, 1::3, :3].transpose(1, 2)
    canvas = torch.zeros(3, 3, 12, 28, device=device)
    out = canvas[:, :, 1:11, ::2]
    assert prep.Normalize()(frames, out=out) is out
    assert torch.equal(out.cpu(), expected(frames.movedim(-1, 1)))
    assert canvas.count_nonzero() == out.numel()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("channels", "values"), [(1, 1), (4, 4), (7, 7), (3, 1)])
def test_any_number_of_channels(device, channels, values):
    mean, std = [0.1 * (c + 1) for c in range(values)], [0.2 + 0.1 * c for c in range(values)]
    frames = noise(2, 5, 6, channels).to(device)
    assert torch.equal(prep.Normalize(mean, std)(frames).cpu(), expected(frames.movedim(-1, 1), mean, std))


def test_numpy_input_may_be_flipped_and_read_only():
    frames = noise(2, 5, 6, 3).numpy()[..., ::-1]
    frames.flags.writeable = False
    assert torch.equal(prep.Normalize()(frames), expected(torch.tensor(frames.copy()).movedim(-1, 1)))


def test_a_table_that_a_cast_has_rounded_holds_for_every_pixel():
    frames = noise(2, 5, 70, 3)
    result = prep.Normalize().half().float()(frames)
    assert torch.equal(result, expected(frames.movedim(-1, 1)).half().float())


def test_no_frames():
    assert prep.Normalize()(noise(0, 5, 6, 3)).shape == (0, 3, 5, 6)


def test_threads_share_uneven_rows_and_callers_do_not_collide(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    clips = [noise(7, 401, 400, 3, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for clip, result in zip(clips, pool.map(prep.Normalize(), clips), strict=True):
            assert torch.equal(result, expected(clip.movedim(-1, 1)))


def test_memory_is_reused_only_once_nothing_holds_it():
    normalize, frames = prep.Normalize(), noise(4, 224, 224, 3)
    result = normalize(frames)
    address, corner = result.data_ptr(), result[0, 0].numpy()[:2]
    before = corner.copy()
    del result
    other = normalize(255 - frames)
    assert other.data_ptr() != address
    assert np.array_equal(corner, before)
    del corner
    assert len(pickle.dumps(normalize)) < 10_000
    assert normalize(frames).data_ptr() == address


def test_overwriting_out_before_backward_is_noticed():
    normalize, frames = prep.Normalize(), noise(1, 4, 4, 3)
    out = normalize(frames)
    loss = (torch.ones((), requires_grad=True) * out).sum()
    normalize(frames, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_is_a_module():
    model = copy.deepcopy(torch.nn.Sequential(prep.Normalize(), torch.nn.Conv2d(3, 2, 1))).bfloat16()
    assert list(model.state_dict()) == ["1.weight", "1.bias"]
    with torch.inference_mode():
        assert model(noise(2, 4, 4, 3)).dtype == torch.bfloat16


def test_plain_torch_path_under_a_compiler_and_on_other_devices():
    frames = noise(2, 5, 6, 3)
    compiled = torch.compile(prep.Normalize(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(frames), expected(frames.movedim(-1, 1)))
    assert prep.Normalize()(frames.to("meta")).shape == (2, 3, 5, 6)


def test_inverse_saturates():
    values = torch.tensor([-9.0, 9.0]).expand(3, 1, 2)
    assert prep.Normalize().inverse(values).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prep.Normalize()(torch.zeros(2, 4, 4, 3)), "must be torch.uint8"),
        (lambda: prep.Normalize()(noise(2, 3, 4, 5)), "5 channels under layout 'THWC'"),
        (lambda: prep.Normalize()(noise(4, 3)), "too few axes"),
        (lambda: prep.Normalize()(noise(4, 4, 3), "WHC"), "layout is 'WHC'"),
        (lambda: prep.Normalize()(noise(4, 4, 3), out=torch.empty(3, 4, 5)), r"must be .* \[3, 4, 4\]"),
        (lambda: prep.Normalize([0.5] * 3, [0.5] * 2), "std has 2"),
        (lambda: prep.Normalize([0.5], [0.0]), "above 0"),
        (lambda: prep.Normalize(dtype=torch.int32), "dtype is torch.int32"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(prep.UsageError, match=message):
        call()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_after_the_parent_has_used_threads(start):
    normalize, frames = prep.Normalize(), noise(16, 224, 224, 3)
    wanted = normalize(frames)
    loader = torch.utils.data.DataLoader(
        [frames], None, collate_fn=normalize, num_workers=1, multiprocessing_context=start, timeout=120
    )
    assert torch.equal(next(iter(loader)), wanted)


def test_the_kernel_is_cached_on_disk(tmp_path):
    program = (
        "import numpy; from prep.pixels.lookup.cpu import _kernel;"
        "print(len(_kernel(numpy.dtype('int32')).stats.cache_hits))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [int(subprocess.check_output([sys.executable, "-c", program], env=environment)) for _ in range(2)]
    assert hits == [0, 1]


@pytest.mark.gpu
def test_cuda_uses_the_current_stream_and_never_waits():
    normalize, frames = prep.Normalize(), noise(8, 224, 224, 3)
    on_device, late = frames.cuda(), torch.zeros_like(frames, device="cuda")
    normalize(late)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # on any other stream the kernel would run before the copy
            result = normalize(late.copy_(on_device))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert torch.equal(result.cpu(), expected(frames.movedim(-1, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_cuda_beyond_2_to_the_31_elements(memory_format):
    frames = torch.randint(256, (14_400, 224, 224, 3), dtype=torch.uint8, device="cuda")
    assert frames.numel() > 2**31
    result = prep.Normalize(dtype=torch.float16)(frames, memory_format=memory_format)
    assert torch.equal(result[::1600].cpu(), expected(frames[::1600].movedim(-1, 1)).half())
    assert torch.equal(result[-2:].cpu(), expected(frames[-2:].movedim(-1, 1)).half())


@pytest.mark.parametrize("kind", [RuntimeError, AssertionError, TritonError])
def test_a_triton_that_cannot_build_is_left_unused_with_a_warning(monkeypatch, kind):
    def fail(*_):
        raise kind("Failed to find C compiler")

    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, dtype, device: zeros(*shape, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr("prep.pixels.lookup.cuda.lookup", fail)
    with pytest.warns(UserWarning, match="Failed to find C compiler"):
        assert not _triton_runs.__wrapped__(torch.device("cuda"))


@pytest.mark.gpu
def test_cuda_without_a_c_compiler(tmp_path):
    program = (
        "import prep, torch; frames = torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8);"
        "assert torch.equal(prep.Normalize()(frames.cuda()).cpu(), prep.Normalize()(frames))"
    )
    bare = {name: value for name, value in os.environ.items() if name != "CC"}
    bare |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "slower on CUDA without Triton" in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 224, 224, 3), (2, 50, 42, 3), (2, 37, 41, 3)])
@pytest.mark.parametrize("offset", [0, 1, 4])
def test_cuda_runs_its_kernel_wherever_the_frames_begin(shape, offset):
    frames = noise(*shape)
    shifted = torch.empty(frames.numel() + offset, dtype=torch.uint8, device="cuda")[offset:].view(shape)
    assert torch.equal(prep.Normalize()(shifted.copy_(frames)).cpu(), expected(frames.movedim(-1, 1)))
    assert _triton_runs(shifted.device)
