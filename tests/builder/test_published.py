"""The commands of docs/inputs.md, on miniatures of the datasets that they name."""

import io
import json

import datasets
import pyarrow as pa
from PIL import Image

from tests.built import numbers, rejected, samples
from tests.hub import running_hub
from tests.manifest.reading import manifest, put
from tests.media import paint
from tests.packing import in_pieces, parquet, tarred, zipped
from tests.pages import run_page


def miniatures(kite, boat):
    """The files of each dataset. In all of them the first clip shows a kite, and the second a boat."""
    both = {"kite": kite, "boat": boat}
    # These times are those of the YouTube original, far past the end of the clip.
    original = {
        "category": 9,
        "url": "https://www.youtube.com/watch?v=a",
        "start time": 137.7,
        "end time": 149.4,
    }
    msrvtt = [
        {"video_id": name, "video": f"{name}.mp4", "caption": [name, "again"], **original} for name in both
    ]
    openvid = "video,caption,aesthetic score,motion score\nkite.mp4,kite,5,1\nboat.mp4,boat,5,1\n"
    talks = [
        {
            "id": name,
            "conversations": [
                {"from": "human", "value": "<image>\nDescribe it."},
                {"from": "gpt", "value": name},
            ],
            "video": f"academic_source/{name}.mp4",
        }
        for name in both
    ]
    llava, deep = (
        "LLaVA-Video-178K/0_30_s_academic_v0_1/0_30_s_academic",
        "scratch/shared/VGGSound_final/video",
    )
    pe = {}
    for name, video in both.items():
        pe[f"{name}.json"] = json.dumps(
            {"description": "stock", "human_caption": name, "model_caption": "seen" * (name == "kite")}
        )
        pe[f"{name}.mp4"] = video
    stills = []
    for label in range(2):
        Image.fromarray(paint(100 * label)).save(file := io.BytesIO(), "JPEG")
        stills.append({"image": {"bytes": file.getvalue(), "path": None}, "label": label})
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["kite", "rowing_boat"])
    )
    return {
        "MSR-VTT/msrvtt_train_9k.json": json.dumps(msrvtt),
        "MSR-VTT/msrvtt_test_1k.json": json.dumps(msrvtt[:1]),
        "MSR-VTT/MSRVTT_Videos.zip": zipped({f"video/{name}.mp4": video for name, video in both.items()}),
        "OpenVid-1M/data/train/OpenVid-1M.csv": openvid,
        "OpenVid-1M/OpenVid_part0.zip": zipped({"OpenVid_part0/kite.mp4": kite}),
        **in_pieces(
            zipped({"boat.mp4": boat}), [f"OpenVid-1M/OpenVid_part73_parta{letter}" for letter in "ab"]
        ),
        f"{llava}_v0_1_cap_processed.json": json.dumps(talks),
        f"{llava}_oe_v0_1_qa_processed.json": json.dumps(talks),
        f"{llava}_v0_1_videos_1.tar.gz": tarred(
            {"academic_source/boat.mp4": boat, "academic_source/kite.mp4": kite}
        ),
        "VGGSound/vggsound.csv": '---g-f_I2yQ,30,"kite, flying",train\n'
        "---g-f_I2yQ,150,boat,train\n--0PQM4-hqg,0,rain,test\n",
        "VGGSound/vggsound_00.tar.gz": tarred(
            {f"{deep}/---g-f_I2yQ_000150.mp4": boat, f"{deep}/---g-f_I2yQ_000030.mp4": kite}
        ),
        "finevideo/data/train-00000-of-00001.parquet": parquet(
            [
                {"mp4": video, "json": {"content_metadata": {"title": "a title", "description": name}}}
                for name, video in both.items()
            ]
        ),
        "PE-Video/train/000000.tar": tarred(pe, "w"),
        "PE-Video/test/000000.tar": tarred(pe, "w"),
        "UCF-101/FlyingKite/v_FlyingKite_g01_c01.mp4": kite,
        "UCF-101/RowingBoat/v_RowingBoat_g01_c01.mp4": boat,
        "k400/annotations/train.csv": "label,youtube_id,time_start,time_end,split,is_cc\n"
        "kite,a,417,427,train,0\nboat,b,0,10,train,0\n",
        "k400/train/part_0.tar.gz": tarred({"./b_000000_000010.mp4": boat, "./a_000417_000427.mp4": kite}),
        "food101/data/train-00000-of-00001.parquet": parquet(
            pa.Table.from_pylist(stills, features.arrow_schema)
        ),
    }


CAPTIONS = {
    "msrvtt": [["kite", "again"], ["boat", "again"]],
    "openvid": [["kite"], ["boat"]],
    "llava": [["kite"], ["boat"]],
    "vggsound": [["the sound of kite, flying"], ["the sound of boat"]],
    "finevideo": [["kite"], ["boat"]],
    "pe": [["kite", "seen"], ["boat"]],
    "ucf101": [["a video of flying kite"], ["a video of rowing boat"]],
    "kinetics": [["a video of kite"], ["a video of boat"]],
    "food101": [["a photo of kite"], ["a photo of rowing boat"]],
}


def test_the_hub_gives_the_rows_of_the_downloaded_folders(tmp_path):
    put(tmp_path, miniatures(b"kite", b"boat"))
    sources = {
        "MSR-VTT/msrvtt_train_9k.json": {},
        "OpenVid-1M/data/train/OpenVid-1M.csv": {},
        "OpenVid-1M": {},
        "LLaVA-Video-178K/*/*_cap_processed.json": {},
        "PE-Video/train/*.tar": {},
        "UCF-101": {"caption_template": "{label}"},
        "k400/annotations/train.csv": {"media_root": "k400/train/*.tar.gz"},
    }

    def rows(base, source, media_root=None, **options):
        found = manifest(
            f"{base}/{source}", media_root=media_root and f"{base}/{media_root}", **options
        ).rows()
        return [(row.caption, row.media.location.removeprefix(base), row.media.member) for row in found]

    with running_hub() as hub:
        for name in {source.partition("/")[0] for source in sources}:
            hub.add(f"someone/{name}", tmp_path / name)
        for source, options in sources.items():
            assert len(local := rows(str(tmp_path), source, **options)) >= 2
            assert rows("hf://datasets/someone", source, **options) == local


def test_each_command_builds_its_dataset(videos, tmp_path, monkeypatch):
    put(tmp_path, miniatures(*((videos / f"{n}.mp4").read_bytes() for n in range(2))))
    monkeypatch.chdir(tmp_path)
    with running_hub() as hub:
        hub.add("HuggingFaceFV/finevideo", tmp_path / "finevideo", gated=True)
        steps = run_page("docs/inputs.md", "Datasets as they are published")
    assert len(steps) == len(CAPTIONS)
    for name, captions in CAPTIONS.items():
        built = samples(out := tmp_path / "out" / name)
        assert [sample["captions"] for sample in built] == captions, name
        whole = [0] if name == "food101" else [3, 9, 15, 21, 27, 33, 39, 45]
        assert [numbers(sample) for sample in built] == [whole, [100 + n for n in whole]], name
        assert not rejected(out)


def test_the_python_example(videos, tmp_path, monkeypatch):
    put(tmp_path, {"cat.mp4": (videos / "1.mp4").read_bytes()})
    monkeypatch.chdir(tmp_path)
    run_page("docs/inputs.md", "Rows from Python")
    assert [numbers(sample)[0] // 100 for sample in samples(tmp_path / "out")] == [1]
