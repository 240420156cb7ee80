import threading
import time
from collections import defaultdict

from prep import build_dataset
from tests.built import SMALL, numbers, rejected, samples, write_manifest
from tests.servers import http_server


def test_each_kind_of_answer(videos, tmp_path):
    video, asked = (videos / "1.mp4").read_bytes(), defaultdict(list)

    def get(handler):
        name = handler.path[1:]
        asked[name].append(time.monotonic())
        first = len(asked[name]) == 1
        if name in ("moved", "loop"):
            handler.answer(302, Location="/plain" if name == "moved" else "/loop")
        elif name in ("404", "503"):
            handler.answer(int(name))
        elif name == "429_once" and first:
            handler.answer(429, Retry_After=1)
        elif name == "cut" or (name == "cut_once" and first):
            handler.answer(200, video[:999], Content_Length=len(video))
        elif name == "stall":
            handler.answer(200, video[:999], Content_Length=len(video))
            time.sleep(3)
        elif name in ("large", "large_unannounced"):
            handler.answer(200, bytes(2 << 20), Content_Length=2 << 20 if name == "large" else None)
        else:
            handler.answer(200, video)

    failing = {"404": "404", "503": "503", "loop": "redirects", "cut": "cut the transfer", "stall": "stalled"}
    failing |= {"large": "--max-download", "large_unannounced": "--max-download"}
    names, out = [*failing, "plain", "moved", "429_once", "cut_once"], tmp_path / "out"
    with http_server(get) as url:
        source = write_manifest(tmp_path / "m.csv", [(f"{url}/{name}", name) for name in names])
        build_dataset(source, out, download=True, timeout=1.5, max_download=0.001, **SMALL)
    assert [numbers(sample) for sample in samples(out)] == [[106, 118, 130, 142]] * 4
    for line, cause in zip(rejected(out), failing.values(), strict=True):
        assert cause in line["message"].removeprefix(line["source"])
    assert (len(asked["404"]), len(asked["503"])) == (1, 4)
    assert asked["429_once"][1] - asked["429_once"][0] >= 1


def test_nothing_is_requested_without_the_flag_and_a_host_gets_few_connections(videos, tmp_path):
    open_now, seen, lock = [], [], threading.Lock()

    def get(handler):
        with lock:
            open_now.append(handler)
            seen.append(len(open_now))
        time.sleep(0.1)
        open_now.remove(handler)
        handler.answer(200, (videos / handler.path[1:]).read_bytes())

    with http_server(get) as url:
        rows = [(videos / "0.mp4", "local"), *((f"{url}/{n}.mp4", "remote") for n in range(1, 12))]
        source, out = write_manifest(tmp_path / "m.csv", rows), tmp_path / "out"
        assert build_dataset(source, out, **SMALL).dataset.counts.reasons == {"needs_download": 11}
        assert seen == []
        build_dataset(source, out, download=True, retry_rejected=True, connections=3, **SMALL)
    assert (len(seen), max(seen)) == (11, 3)
    assert [numbers(sample)[0] for sample in samples(out)] == list(range(6, 1200, 100))
