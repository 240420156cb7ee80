"""The examples of the pages whose own subject's tests do not run them."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers

import prep
from tests.annotate.tiny import save_model
from tests.built import numbers, samples, write_manifest
from tests.hub import running_hub
from tests.media import read_number, write_video
from tests.pages import run_page
from tests.servers import file_server


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("manual") / "dog.mp4", 60)


@pytest.fixture(autouse=True)
def clips(video, tmp_path, monkeypatch):
    """The reader's folder, with a manifest under both of the manual's names."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(video, "dog.mp4")
    shutil.copy(write_manifest(Path("clips.csv"), [("dog.mp4", "a dog runs")]), "data.csv")


@pytest.fixture(scope="module")
def built(video):
    """A batch of 32 samples, one for each start. Only the odd ones are pretty."""
    header = "video", "caption", "start", "end", "title", "label", "aesthetic score"
    rows = [(video, "a dog", n / 24, n / 24 + 1, f"title {n}", "dog", 5 + n % 2) for n in range(32)]
    source = write_manifest(video.with_name("all.csv"), rows, header)
    prep.build_dataset(source, video.with_name("out"), frames=2, size=32, storage="uint8", workers=1)
    return video.with_name("out")


@pytest.fixture(scope="module")
def siglip(video):
    return save_model("siglip", video.with_name("siglip"))


@pytest.fixture
def out(built, clips):
    return shutil.copytree(built, Path("out"))


def test_readme_and_format():
    run_page("README.md", replacing={"batch_size=16": "batch_size=1"}, names=(names := {}))
    assert names["batch"]["pixel_values"].shape == (1, 8, 3, 224, 224)
    assert "a dog runs" in Path("out/report.html").read_text()
    run_page("docs/format.md", names=names)
    assert (read_number(names["sample"]["000.jpg"]), names["sample"]["txt"]) == (3, "a dog runs")


@pytest.mark.parametrize(
    ("page", "section", "frames"),
    [
        ("inputs", "#", [8]),
        ("scaling", "#", [8]),
        ("recipes", "#", [4]),
        ("recipes", "Cutting", [8, 8]),
    ],
)
def test_builds(page, section, frames):
    run_page(f"docs/{page}.md", section)
    assert [len(numbers(sample)) for sample in samples(Path("out"))] == frames


@pytest.mark.parametrize(
    ("page", "section"), [("library", "Coming from another tool"), ("recipes", "Stored clips")]
)
def test_builds_of_stored_clips(page, section):
    run_page(f"docs/{page}.md", section)
    assert ["mp4" in sample["members"] for sample in samples(Path("out"))] == [True]


def test_remote(tmp_path):
    files = {name: Path(name).read_bytes() for name in ("clips.csv", "dog.mp4")}
    with running_hub() as hub, file_server(files) as (url, _):
        hub.add("OWNER/NAME", files | {"train.csv": files["clips.csv"]})
        write_manifest(Path("urls.csv"), [(f"{url}/dog.mp4", "a dog runs")])
        run_page("docs/scaling.md", "Remote files", replacing={"s3://bucket": tmp_path.as_uri()})
    assert [len(samples(Path(name))) for name in ("out", "from-hub", "downloaded")] == [1, 1, 1]


def test_curation(out, siglip):
    run_page("docs/curation.md", "#", "Columns", replacing={">= 64": ">= 32"})
    assert [sample["rows"] for sample in samples(Path("pretty"))] == [[n] for n in range(1, 32, 2)]
    assert len(prep.open("good")) == 32  # all move, and each shows other frames
    prep.open(out).select("plain", where='"aesthetic score" = 5', view=True)
    swaps = {"google/siglip-base-patch16-224": siglip, "first second": "pretty plain"}
    run_page("docs/curation.md", "Rewrite and merge", replacing=swaps)
    assert samples(Path("titled"))[3]["captions"] == ["a dog", "title 3"]
    assert len(prep.open("both")) == 32


def test_training(out, siglip):
    run_page("docs/training.md", "#", "Resuming", names=(names := {}))
    assert names["batch"]["pixel_values"].shape == (32, 2, 3, 32, 32)
    names["model"] = transformers.AutoModel.from_pretrained(siglip)
    run_page("docs/training.md", "Using the model", names=names)
    assert names["inputs"]["pixel_values"].shape == (1, 2, 3, 32, 32)
    for name in ("clips", "images"):
        shutil.copytree(out, name)
    smaller = {"frames=8, crop=224": "frames=1, crop=16"}
    for section in ("New frames and crops each epoch", "Mixing datasets"):
        run_page("docs/training.md", section, replacing=smaller, names=names)
        assert next(iter(names["loader"]))["pixel_values"].shape == (32, 1, 3, 16, 16)


def test_library(built):
    shutil.copy("dog.mp4", "talk.mp4")
    frames = torch.randint(0, 256, (2, 4, 4, 3), dtype=torch.uint8)
    names = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "uint8_frames": frames, "prompts": ["a", "b"]}
    names["generated"] = np.zeros((2, 3, 2, 32, 32), np.float32)
    names["processor"] = prep.Processor.from_pretrained(built)
    run_page("docs/library.md", "Reading frames", "Normalizing", "Generated videos", names=names)
    assert torch.allclose(names["pixels"].float(), frames.permute(0, 3, 1, 2) / 127.5 - 1, atol=0.01)
    with av.open("first.mp4") as saved:
        assert len(list(saved.decode(video=0))) == 2 * 2**2
