"""Random resized crops and transforms, held to torchvision."""

import threading

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import prep
from prep.loader.choices import Chooser
from prep.loader.mixture import Draws
from tests.loader.clips import EVERYTHING, assert_same, epochs, pictures
from tests.loader.numbered import SIZE, clip, numbers

NOISY = v2.Compose(
    [
        v2.RandomOrder([v2.ColorJitter(0.4, 0.4), v2.RandomGrayscale(0.3), v2.RandAugment()]),
        v2.RandomChoice([v2.AugMix(), v2.RandomErasing(1, value="random"), v2.RandomRotation(20)]),
        v2.ToDtype(torch.float32, scale=True),
        v2.GaussianNoise(sigma=0.05),
    ]
)


@pytest.mark.parametrize(
    ("height", "width", "scale"), [(256, 256, (0.08, 1)), (256, 454, (0.5, 1)), (400, 256, (0.7, 0.9))]
)
def test_crops_are_distributed_as_torchvisions(height, width, scale):
    count, chooser = 1500, Chooser([prep.Recipe(size=256)], False, 224, False, None, None, scale, False)
    choices = chooser.choose(Draws(np.zeros(count, int), np.arange(count), *np.zeros((2, count), int)), 0)
    boxes = [chooser.box(choice, height, width) for choice in choices]
    ours = [(rows.start, cols.start, rows.stop - rows.start, cols.stop - cols.start) for rows, cols in boxes]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        crop, frame = v2.RandomResizedCrop(224, scale), torch.empty(3, height, width)
        theirs = [list(crop.make_params([frame]).values()) for _ in range(count)]

    def measures(boxes):
        top, left, rows, columns = np.array(boxes).T
        return np.sort([top, left, rows, columns, rows * columns, columns / rows])

    for one, other in zip(measures(ours), measures(theirs), strict=True):
        # Two samples of one distribution are this far apart once in a thousand (Kolmogorov and Smirnov).
        assert np.abs(one.searchsorted(other) - other.searchsorted(other)).max() / count < 0.072


@pytest.mark.parametrize("storage", ["uint8", "float16"])
def test_a_clip_has_one_crop_that_is_resampled_as_torchvision_does(stored, storage):
    loader = prep.Loader(stored[storage], 23, crop=32, scale=(0.2, 1))
    ((draws, _),), (batch,), chooser = (
        loader._order(loader._progress).batches(),
        loader,
        loader._items.chooser,
    )
    for choice, pixels in zip(chooser.choose(draws, 0), batch["pixel_values"], strict=True):
        rows, columns = chooser.box(choice, SIZE, SIZE)
        box = rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start
        whole = torch.from_numpy(clip(choice.number)).permute(0, 3, 1, 2)
        assert torch.equal(pictures(pixels), v2.functional.resized_crop(whole, *box, [32, 32]))


@pytest.mark.parametrize(
    "transform",
    [v2.Grayscale(), v2.Resize((20, 30)), v2.UniformTemporalSubsample(2), v2.RandomInvert(1)],
    ids=lambda transform: type(transform).__name__,
)
def test_a_transform_gets_the_clip_before_it_is_normalized(out, transform):
    (batch,) = prep.Loader(out, 23, transform=transform)
    for sample, pixels in zip(numbers([batch])[0], batch["pixel_values"], strict=True):
        wanted = transform(torch.from_numpy(clip(sample)).permute(0, 3, 1, 2))
        assert torch.equal(pictures(pixels), wanted.expand(-1, 3, -1, -1))


def test_a_transform_draws_once_for_a_clip_and_anew_for_each_sample_and_epoch(images):
    loader = prep.Loader({images: 1}, 3, frames=2, fps=1, transform=lambda clip: clip * 0 + torch.rand(1))
    levels = [pictures(item["pixel_values"]).unique().item() for item in epochs(loader, 4)]
    assert len(set(levels)) >= 11


def test_a_transform_is_the_same_in_threads_and_leaves_the_global_generator_to_its_owner(clips):
    options, stop, taken = EVERYTHING | {"transform": NOISY}, threading.Event(), []
    wanted = list(epochs(prep.Loader(clips, 2, **options), 4))

    def model():
        while not stop.wait(0.001):
            taken.append(torch.rand(1).item())

    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        (thread := threading.Thread(target=model)).start()
        try:
            found = list(epochs(prep.Loader(clips, 2, num_workers=3, **options), 4))
        finally:
            stop.set()
            thread.join()
        taken.append(torch.rand(1).item())
    generator = torch.Generator().manual_seed(1)
    assert taken == [torch.rand(1, generator=generator).item() for _ in taken]
    for one, other in zip(found, wanted, strict=True):
        assert_same(one, other)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])]),
            "loader normalizes",
        ),
        (v2.ToDtype(torch.float32), "floats from 0 to 1"),
        (lambda clip: clip[0], r"gave \[3, 48, 48\]; it must give frames"),
        (v2.RandomResize(8, 40), "a batch needs one shape"),
    ],
)
def test_a_transform_that_cannot_be_batched_is_refused(out, transform, message):
    with pytest.raises(prep.UsageError, match=message):
        list(prep.Loader(out, 23, transform=transform))
