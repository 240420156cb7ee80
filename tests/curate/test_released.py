"""Curating what release 0.1.0 wrote."""

from prep import build_dataset
from tests.built import samples, write_manifest
from tests.released import usage


def test_a_released_dataset_gains_spellings_and_no_video_changes_sides(copy, home, recorded):
    out, media = copy("spellings"), home / "media"
    names = ["d.mp4", "./d.mp4", (media / "d.mp4").as_uri(), media / "sub/b.mkv", home / "late/late.mp4"]
    manifest = write_manifest(media / "m.csv", [(name, "x", n / 10, 1) for n, name in enumerate(names)])
    build_dataset(manifest, out, append=True, tokenizer=home / "tokenizer", **usage.SMALL)
    videos = {sample["key"]: sample["source"][-5:] for sample in samples(out)}
    assert len(videos) == 10
    for name, keys in usage.sides(out, home / "sides").items():
        before = [videos[key] for key in recorded["sides"]["spellings"][name]]
        assert keys == [key for key, video in videos.items() if video in before]
