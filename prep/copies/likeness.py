"""Whether two samples show the same picture, judged by their stored pixels.

A copy may be mirrored, brighter, softer, or a fraction of a pixel aside. Those are fitted and taken out.
What is left must be as small as compression's noise everywhere, so one word or colour tells two apart.
A drawing is held to more: its mirror image points the other way, and a lossless file of it has no noise.
The benchmark area `copies` measures the limits that stand here.
"""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.pixels.geometry import place
from prep.pixels.measure import measure

SKETCH = 64  # numbers in each half of a sketch
THUMB = 32  # pixels a side of a first look
_SIDE = 112  # and of a close one
FRAMES = 8  # of a clip, at most
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MAX_GAIN = 1.2
LOSSLESS = r"\.(png|bmp|tiff?)$"  # in any case


class Picture(NamedTuple):
    frames: np.ndarray  # uint8 [T, H, W, 3], as stored
    times: np.ndarray  # of the frames, as shares of the span
    box: tuple[float, ...]  # the part of them that is compared
    zoom: np.ndarray  # stored pixels to one of the source's, across and down
    lossless: bool  # the source, going by its name

    @classmethod
    def read(cls, reader: Selection, sample: Sample, square: bool) -> "Picture":
        """Without padding. `square` leaves only what a central crop would have stored."""
        about = sample.description()
        times = (np.array(about["timestamps"]) - about["start"]) / (about["end"] - about["start"] or 1)
        chosen = np.arange(len(times) if about["fps"] else 1)
        if len(chosen) > FRAMES:
            chosen = np.unique(abs(times - (np.arange(FRAMES)[:, None] + 0.5) / FRAMES).argmin(axis=1))
        frames = reader.payload.pictures(sample, chosen.tolist())

        source, stored = np.array([about["width"], about["height"]]), np.array(frames.shape[2:0:-1])
        placed = place((about["width"], about["height"]), reader.recipe)
        zoom = np.array(placed.scaled) / (source.min() if placed.box else source)
        box = np.array([(0, 0), stored])
        if reader.recipe.resize != "crop":
            seen = zoom * (source.min() if square else source)
            box = (placed.corner + (placed.scaled + np.array([-seen, seen])) / 2).clip(0, stored)
        lossless = bool(re.search(LOSSLESS, about["source"], re.IGNORECASE))
        return cls(frames, times[chosen], tuple(box.ravel().tolist()), zoom, lossless)

    @property
    def detail(self) -> float:
        """Pixels a side that are worth comparing. A source's own finest ones are mostly its compression."""
        return float(min(np.subtract(self.box[2:], self.box[:2]) / (self.zoom / 0.75).clip(1)))

    @property
    def is_plain(self) -> bool:
        """Whether it is a still, much of which is evenly coloured."""
        return len(self.frames) == 1 and (np.diff(self.frames[0, ..., 1]) == 0).mean() > 0.4

    @property
    def is_drawn(self) -> bool:
        """Whether the rest is edges, and little is shading. A photo of a dark shirt on white comes close."""
        green = self.planes(56)[0, 1]
        steps = np.maximum(abs(np.diff(green, axis=0))[:, 1:], abs(np.diff(green, axis=1))[1:])
        steps = steps[steps > 1]
        return self.is_plain and (steps < 12).sum() < (0.35 if self.lossless else 0.15) * len(steps)

    def planes(self, side: int) -> np.ndarray:
        """float32 [T, 3, side, side]"""
        small = [
            Image.fromarray(frame).resize((side, side), Image.Resampling.BILINEAR, self.box, 2)  # type: ignore[arg-type]
            for frame in self.frames
        ]
        return np.stack(list(map(np.asarray, small))).transpose(0, 3, 1, 2).astype(np.float32, order="C")

    def phash(self) -> str:
        """Unlike the stored one, it does not depend on how the frames were fitted."""
        return measure(self.planes(_SIDE).transpose(0, 2, 3, 1).astype(np.uint8)).phash

    def thumb(self) -> np.ndarray:
        """uint8 [3, THUMB, THUMB]. A clip's is the mean of its frames."""
        return self.planes(THUMB).mean(axis=0).round().astype(np.uint8)


def intactness(picture: Picture, thumb: np.ndarray) -> float:
    """Higher for the less damaged of two copies, on the scale of the logarithm of a file's size.

    Brightening and darkening both cost contrast. JPEG shows its 8 by 8 blocks, and a video's codec blurs.
    """
    green, blocks = picture.frames[len(picture.frames) // 2, ..., 1].astype(np.int16), 0.0
    for plane, zoom in zip((green, green.T), picture.zoom, strict=True):
        bends = abs(np.diff(plane, 2)).clip(max=6).sum(axis=0, dtype=np.float32)  # more is a real edge
        wave = np.exp(np.arange(len(bends)) * 2j * np.pi / (8 * zoom))
        blocks += abs((bends - bends.mean()) @ wave) / (bends.sum() + plane.size / 8) if len(bends) else 0
    sharpness = (abs(np.diff(green, 2)).sum() + 1) / (green.std() + 1) if len(picture.frames) > 1 else 1
    return float(1.5 * np.log(thumb.max() - thumb.mean() + 4) - 2 * blocks + 2 * np.log(sharpness))


def sketch(thumb: np.ndarray) -> np.ndarray:
    """[2, SKETCH], close for copies. Mirroring leaves the first half alone, and negates the second."""
    peak = float(thumb.max()) + 1
    small = thumb / np.float32(peak)
    # Brightness counts only as far as there is nothing else to go by.
    small = (small - small.mean() + peak / 25600) / (small.std() + 0.03)
    left, right = small[..., : THUMB // 2], small[..., : THUMB // 2 - 1 : -1]
    return np.stack([left + right, left - right]).reshape(2, -1) @ _projection()


def roughly_alike(thumb: np.ndarray, others: np.ndarray, detail: np.ndarray) -> np.ndarray:
    """For each of the other thumbs, whether a close look is worth its reads."""
    a = np.stack([thumb, thumb[..., ::-1]]).reshape(2, -1).astype(np.float32)
    b = others.reshape(len(others), -1).astype(np.float32)
    a = a[(a @ b.T).argmax(axis=0)]
    swap = (a.sum(axis=1) > b.sum(axis=1))[:, None]
    dark, light = np.where(swap, b, a), np.where(swap, a, b)
    unclipped = dark * (light < 240)
    gain = (np.vecdot(unclipped, light) + 1e3) / (np.vecdot(unclipped, dark) + 1e3)
    rest = (dark * gain[:, None].clip(1, _MAX_GAIN**2)).clip(max=255) - light
    return abs(rest).max(axis=1) < 40 + 1400 / detail


def same_picture(a: Picture, b: Picture, marked: bool = False) -> bool:
    """With `marked`, also when a watermark or a line of text covers a part of one."""
    if a.box == b.box and np.array_equal(a.frames, b.frames):
        return True
    excess, evidence = _excess(a, b, not marked and _are_clean(a, b))
    if excess.max() <= 1:
        return True
    agreeing = evidence & (excess <= 0.5)
    return marked and (excess > 1).mean() <= 0.3 and agreeing.mean() >= max(0.3, 0.55 * evidence.mean())


def overlay_agrees(a: Picture, b: Picture) -> bool:
    """A looser test of marked pictures, for those that a model has found alike."""
    excess, evidence = _excess(a, b, clean=False)
    return (excess > 1).mean() <= 0.3 and (evidence & (excess <= 1)).sum() >= 0.55 * evidence.sum()


def _are_clean(a: Picture, b: Picture) -> bool:
    """Whether both are lossless, plain, and of one size and light: no edit explains noise."""
    return (
        all(one.lossless and one.is_plain for one in (a, b))
        and np.array_equal(a.zoom, b.zoom)
        and abs(a.frames.mean() - b.frames.mean()) < 5
    )


def _excess(a: Picture, b: Picture, clean: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each part, the difference over what a copy may have, and whether there is much to see."""
    if len(a.times) > len(b.times):
        a, b = b, a
    side = int(np.clip(min(a.detail, b.detail), 16, _SIDE * (1 + clean))) // 8 * 8
    x, y = a.planes(side), b.planes(side)

    # Where things move, a frame that was taken a moment later differs.
    apart, movement, noise = abs(a.times[:, None] - b.times), np.zeros((side // 4,) * 2, np.float32), 8.0
    if len(y) > 1:
        movement = _around(luma_of(np.diff(y, axis=0)) ** 2)
        if len(x) > 1:
            movement = (movement + _around(luma_of(np.diff(x, axis=0)) ** 2)) / 2
        noise = 10.0
    late = movement * min(0.5 + 8 * apart.min(axis=1).mean() * len(y), 4)
    y = y[apart.argmin(axis=1)]

    if np.vdot(x - x[..., ::-1], y) < 0 and not (a.is_drawn and b.is_drawn):
        x = x[..., ::-1]
    x, y, clipped = _in_one_light(x, y)
    luma = luma_of(x + y) / 2
    texture = (_around(luma**2) - _around(luma) ** 2).clip(0)
    allowed = (noise**2 + 0.12 * texture) * (0.2 if clean else 1)
    allowed += np.minimum(_around(luma_of(clipped)) ** 2, 0.4 * texture) + late
    rest = _aligned(luma_of(y - x), luma) ** 2
    excess = _around(rest) / allowed
    if len(b.times) > 1 and np.median(rest.mean(axis=(1, 2))) > luma.var() + noise**2:
        excess += np.inf  # Where every frame is new, movement would excuse anything.

    # Compression keeps colour at a lower resolution.
    x, y = (
        shrunk(one[:, ::2] - luma_of(one)[:, None], side // 4).reshape(-1, *excess.shape) for one in (x, y)
    )
    colour = (x + y) / 2
    edges = sum(np.square(np.gradient(colour, axis=(1, 2))))
    allowed = (noise**2 + 0.01 * colour**2 + 2 * edges).mean(axis=0) + 0.02 * texture + 0.05 * late
    excess = np.maximum(excess, ((y - x) ** 2).mean(axis=0) / allowed)
    return np.sqrt(excess), (movement if len(b.times) > 1 else texture) > 6**2


def _in_one_light(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both with the darker one brightened to meet the other, and by how much that overshot white."""
    if a.sum() > b.sum():
        a, b = b, a
    if b.std(axis=(2, 3)).max() < 3:  # Nothing says that one flat colour was made from another.
        return a, b, 0 * a
    dark, light = (one[:: (len(one) + 1) // 2, :, 1::4, 1::4].ravel() for one in (a, b))
    # A picture without white may itself be a darkened copy.
    most = _MAX_GAIN * min(255 / max(float(np.sort(dark)[-len(dark) // 50]), 1), _MAX_GAIN)
    gains = np.arange(1, most, 0.0125, dtype=np.float32)
    # On white, adding light could as well turn a black shirt into a grey one.
    lifts = np.arange(0, 48 if (light >= 250).mean() < 0.4 else 0, 3, dtype=np.float32)
    tried = np.vstack([gains[:, None] * dark, lifts[:, None] + dark]).clip(max=255)
    tried -= np.maximum(light, np.append(0 * gains, lifts)[:, None])
    best = (tried**2).clip(max=30**2).sum(axis=1).argmin() - len(gains)
    a, b = (a * gains[best], b) if best < 0 else (a + lifts[best], b.clip(lifts[best]))
    return a.clip(max=255), b, (a - 255).clip(0)


def _aligned(rest: np.ndarray, luma: np.ndarray) -> np.ndarray:
    """The difference without what a slight shift, zoom or blur of the whole picture explains."""
    edged = np.pad(luma, ((0, 0), (1, 1), (1, 1)), "edge")
    up, down, left, right = edged[:, :-2, 1:-1], edged[:, 2:, 1:-1], edged[:, 1:-1, :-2], edged[:, 1:-1, 2:]
    across, along, at = right - left, down - up, np.linspace(-1, 1, luma.shape[-1], dtype=np.float32)
    blur = up + down + left + right - 4 * luma
    causes = np.stack([across, along, across * at, along * at[:, None], blur]).reshape(5, -1)
    amounts = np.linalg.lstsq(causes @ causes.T, causes @ rest.ravel())[0].clip(-0.5, 0.5)
    return rest - (amounts @ causes).reshape(rest.shape)


def luma_of(planes: np.ndarray) -> np.ndarray:
    count, _, height, width = planes.shape
    return (_LUMA @ planes.reshape(count, 3, -1)).reshape(count, height, width)


def _around(planes: np.ndarray) -> np.ndarray:
    """The mean around every fourth pixel, through all frames."""
    return shrunk(planes.mean(axis=0), planes.shape[-1] // 4)


def shrunk(planes: np.ndarray, side: int) -> np.ndarray:
    weights = _weights(planes.shape[-1], side)
    return weights @ planes @ weights.T


@cache
def _weights(before: int, after: int) -> np.ndarray:
    """Each new pixel is a tent over the old ones, and overlaps its neighbours."""
    apart = (np.arange(before) + 0.5) * after / before - (np.arange(after)[:, None] + 0.5)
    weights = (1 - abs(apart)).clip(0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@cache
def _projection() -> np.ndarray:
    """Its scale puts unrelated pictures at a squared distance of about 2."""
    return np.random.default_rng(0).standard_normal((3 * THUMB * THUMB // 2, SKETCH), np.float32) / 600
