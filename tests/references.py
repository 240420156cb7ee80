"""What other programs make of a video: the expected values of the tests."""

import csv
import subprocess
from io import BytesIO

import av
import numpy as np
from PIL import Image
from torchvision.transforms import CenterCrop, InterpolationMode, Resize


def ffmpeg(*arguments):
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def ffmpeg_frames(path, indices, filters="null"):
    """The FFmpeg command's upright RGB pictures with these numbers, as PIL images."""
    distinct = sorted(set(indices))
    select = "+".join(f"eq(n\\,{index})" for index in distinct)
    graph = f"select={select},{filters},scale=flags=bicubic+accurate_rnd+full_chroma_int,format=rgb24"
    output = "-vsync", "0", "-frames:v", len(distinct), "-f", "image2pipe", "-c:v", "ppm", "-"
    data = BytesIO(ffmpeg("-threads", 1, "-i", path, "-vf", graph, *output))
    pictures = {}
    for index in distinct:
        _, size, _ = data.readline(), tuple(map(int, data.readline().split())), data.readline()
        pictures[index] = Image.frombytes("RGB", size, data.read(3 * size[0] * size[1]))
    return [pictures[index] for index in indices]


def clip_crop(image, size=224, interpolation=InterpolationMode.BICUBIC):
    """CLIP's geometry, by torchvision and Pillow."""
    return np.asarray(CenterCrop(size)(Resize(size, interpolation)(image)))


def pictures_in_order(path):
    """Every picture of a plain decode from the first packet to the last."""
    with av.open(str(path)) as container:
        stream = container.streams.best("video")
        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:  # before the first keyframe
                continue


def corpus_videos(corpus):
    """Each video's path, and the number of pictures that FFmpeg decodes from it."""
    with (corpus / "SOURCES.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        return {corpus / row["file"]: int(row["decoded_frames"]) for row in rows if row["decoded_frames"]}
