"""Videos of moving shapes, and their clips.csv: `python scripts/shapes.py FOLDER COUNT [HEIGHT]`."""

import csv
import random
import sys
from itertools import cycle, islice, product
from pathlib import Path

import av
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "white", "purple")
SIDES = {"circle": 32, "square": 4, "triangle": 3}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
KINDS = list(product(COLOURS, SIDES, DIRECTIONS))
FPS = 12


def write_video(path: Path, kind: tuple[str, str, str], side: int, rng: random.Random) -> None:
    colour, shape, direction = kind
    (dx, dy), frames = DIRECTIONS[direction], rng.randint(FPS, 3 * FPS)
    x, y, radius = side * rng.uniform(0.55, 0.8), side * rng.uniform(0.4, 0.6), side * rng.uniform(0.16, 0.2)
    background = tuple(rng.randint(10, 50) for _ in range(3))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast"})
        stream.width, stream.height, stream.thread_count = side * 4 // 3, side, 1
        for number in range(frames):
            picture = Image.new("RGB", (stream.width, side), background)
            way = side * (number / frames - 0.5) / 2
            ImageDraw.Draw(picture).regular_polygon(
                (x + dx * way, y + dy * way, radius), SIDES[shape], fill=colour
            )
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def make_clips(folder: Path, count: int, *, side: int = 240, seed: int = 0) -> Path:
    """Write the videos, and give their manifest. No caption repeats until all have been used."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    with (folder / "clips.csv").open("w", newline="") as file:
        manifest = csv.writer(file)
        manifest.writerow(["video", "caption"])
        for number, kind in enumerate(islice(cycle(rng.sample(KINDS, len(KINDS))), count)):
            write_video(folder / f"{number}.mp4", kind, side, rng)
            manifest.writerow([f"{number}.mp4", "A {} {} moves {}.".format(*kind)])
    return folder / "clips.csv"


if __name__ == "__main__":
    folder, count, height, *_ = *sys.argv[1:], 240
    make_clips(Path(folder), int(count), side=int(height))
