"""A hub on loopback, which the hub's client finds through HF_ENDPOINT."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from tests.servers import Handler
from tests.text.samples import ruclip_folder, xclip_folder

LOAD = """
import sys
from prep.text.pretrained import Recipe, UsageError, load_pretrained
import huggingface_hub.utils._http as http

http.time = type("Impatient", (), {"sleep": staticmethod(lambda seconds: None)})
for hub_id in sys.argv[1:]:
    try:
        recipe, tokenizer = load_pretrained(Recipe(tokenizer=hub_id))
        print(recipe.context_length, recipe.interpolation, tokenizer.fingerprint)
    except UsageError as error:
        print(error)
"""


class Hub(Handler):
    def do_GET(self):
        self.server.requests.append(self.path)
        _, _, model, *_, name = self.path.split("/")
        if self.server.down:
            return self.answer(503)
        if not (file := self.server.models.get(model, self.server.empty) / name).is_file():
            return self.answer(404)
        data = file.read_bytes()
        headers = {"ETag": hashlib.sha256(data).hexdigest(), "X_Repo_Commit": "a" * 40}
        return self.answer(200, data if self.command == "GET" else b"", Content_Length=len(data), **headers)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models = {"ruclip": ruclip_folder(tmp_path / "ruclip"), "xclip": xclip_folder()}
        server.down, server.requests, server.empty = False, [], tmp_path / "empty"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_cached_model_loads_when_the_hub_answers_503(hub, tmp_path):
    def load(*hub_ids):
        places = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-c", LOAD, *hub_ids]
        return subprocess.check_output(command, text=True, env=os.environ | places).splitlines()

    online = load("some/ruclip", "some/xclip")
    assert [line.split()[:2] for line in online] == [["24", "bilinear"], ["77", "bilinear"]]
    hub.down, hub.requests = True, []
    assert load("some/ruclip", "some/xclip") == online
    assert len([path for path in hub.requests if "/resolve/" in path]) == 2

    # Without this file the padding token could be wrong, so the rest of the cache is not enough.
    [config] = tmp_path.glob("cache/*xclip/snapshots/*/tokenizer_config.json")
    config.unlink()
    refusals = load("some/xclip", "some/other")
    assert ["the hub did not give it" in line for line in refusals] == [True, True]
