import json
import re

import pytest
from huggingface_hub import HfFileSystem

from prep import build_dataset
from prep.dataset import lock
from prep.dataset.reader import Selection
from prep.errors import PrepError, UsageError
from prep.media.listing import Listing
from prep.media.remote import commits
from prep.media.store import Store
from prep.progress import Progress
from tests.built import samples
from tests.commands import prep_here
from tests.hub import running_hub
from tests.media_access.readers import RECIPE, readers
from tests.servers import file_server, wait_for


def pixels(out):
    return {one["captions"][0]: one["members"]["frames.npy"] for one in samples(out)}


def shards(files, folder=""):
    return {
        name.rpartition("/")[2]: data
        for name, data in files.items()
        if re.fullmatch(rf"{folder}shards/.*tar", name)
    }


def local_shards(out):
    return {file.name: file.read_bytes() for file in (out / "shards").glob("*.tar")}


def test_the_hub_s_own_client_agrees_with_ours_about_this_hub(hub):
    files = {f"a/{number}.bin": bytes([number]) * 9 for number in range(7)}
    url, hub.page, theirs = hub.add("one/two", files), 3, HfFileSystem(skip_instance_cache=True)
    listed = {info["name"].rpartition("/")[2]: info["size"] for info in theirs.ls(f"{url}/a")}
    assert Store(url).sizes("a") == listed == {f"{number}.bin": 9 for number in range(7)}
    assert Store(url).read_range("a/3.bin", 2, 4) == theirs.cat_file(f"{url}/a/3.bin", 2, 6) == b"\3" * 4
    assert Store(f"{url}@{hub.repos['one/two'].commit}").read("a/1.bin") == b"\1" * 9
    assert [Store(url).exists(name) for name in ("", "a", "a/1.bin", "a/9.bin", "b/c")] == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("shape", ["manifest", "media root", "folder"])
def test_a_repository_is_a_source(shape, hub, clips, local, tmp_path):
    url, hub.page = hub.add("one/clips", clips, gated=True), 10
    hub.busy.update(tree=1, resolve=1, cdn=1)
    source, options = {
        "manifest": (f"{url}/clips.csv", {}),
        "media root": (clips / "clips.csv", {"media_root": url}),
        "folder": (f"{url}/videos", {}),
    }[shape]
    build_dataset(source, tmp_path, **options, **RECIPE)
    assert pixels(tmp_path) == pixels(local)
    for video in clips.rglob("*.mp4"):
        assert hub.served[video.relative_to(clips).as_posix()] == video.stat().st_size
    assert hub.requests["tree"] <= 9  # one listing in pages of ten, which also looks for archives
    assert (hub.requests.keys() - {"tree", "resolve", "cdn"}, hub.tokens_at_cdn) == (set(), 0)


def test_many_folders_take_few_calls_and_a_new_commit_is_noticed(hub):
    files = {f"videos/{number}/deep/{number}.mp4": b"" for number in range(200)}
    url = hub.add("one/many", files | {"a.txt": b""})
    assert list(Listing(url).starting("videos")) == sorted(files)
    assert hub.requests["tree"] <= 10
    hub.repos["one/many"].files["b.txt"] = b"new"
    assert Store(url).read("b.txt") == b"new"
    assert Store(url).sizes().keys() == {"a.txt", "b.txt", "videos"}


@pytest.mark.parametrize("name", ["in git.txt", "on the cdn.mp4"])
def test_a_version_changes_with_the_file_and_a_fetch_has_it(name, hub):
    store, files = Store(hub.add("one/two", {name: b"first"})), hub.repos["one/two"].files
    before = store.fetch(name).version
    files["other"] = b"another commit"
    assert store.version(name) == before != ""
    files[name] = b"later"
    assert store.version(name) == store.fetch(name).version != before


def test_a_repository_that_is_gated_or_missing_is_called_so(clips, tmp_path):
    with running_hub(token=None) as hub:
        url = hub.add("one/clips", clips, gated=True)
        for arguments, status, message in [
            (("build", f"{url}/clips.csv", tmp_path), 2, "one/clips is gated: ask for access"),
            (("build", clips / "clips.csv", tmp_path, "--media-root", url), 1, "one/clips is gated"),
            (("inspect", url), 1, "one/clips is gated"),
            (("build", "hf://datasets/one/absent", tmp_path), 2, "no dataset one/absent, or it is private"),
            (("build", clips / "clips.csv", "hf://datasets/one/absent"), 1, "must be created first"),
            (("inspect", f"{url}@v2"), 1, "has no revision 'v2'"),
            (("build", "hf://datasets/clips", tmp_path), 2, "has the form hf://datasets/OWNER/NAME"),
        ]:
            printed = prep_here(*arguments, status=status)
            assert (message in printed, printed.count("\n")) == (True, 1), printed


def test_readers_fetch_each_byte_about_once_from_the_hub_and_from_a_server(hub, local, tmp_path):
    size = sum(map(len, local_shards(local).values()))
    for name, read in readers(hub.add("one/built", local), tmp_path).items():
        hub.reset_counts()
        read()
        assert (
            0.95 * size < sum(count for path, count in hub.served.items() if path.endswith(".tar")) <= size
        ), name
        assert hub.served.total() < 1.25 * size, name
    with file_server(local) as (url, served):
        for name, read in readers(url, tmp_path / "web").items():
            served.clear()
            read()
            assert 0.95 * size < sum(count for _, count in served) < 1.25 * size, name


def test_the_cdn_s_address_is_used_until_it_runs_out(hub, local):
    reader, expected = Selection(hub.add("one/built", local)), Selection(local).sample(1).packed
    reader.sample(1)
    hub.reset_counts()
    assert [reader.sample(1).packed for _ in range(3)] == [expected] * 3
    assert hub.requests == {"cdn": 3}
    hub.signature += 1
    assert reader.sample(1).packed == expected


def test_a_build_to_the_hub_takes_one_commit(hub, clips, local, tmp_path):
    url = hub.add("one/out", {"README.md": b"mine"})
    hub.busy.update(commit=1)
    repo = hub.repos["one/out"]
    build_dataset(clips / "clips.csv", f"{url}/v1", **RECIPE)
    assert shards(repo.files, "v1/") == local_shards(local)
    assert (len(repo.history), repo.files["README.md"]) == (1, b"mine")
    assert hub.requests["tree"] <= 10
    assert build_dataset(clips / "clips.csv", f"{url}/v1", **RECIPE).built == 0
    assert len(repo.history) == 1
    prep_here("select", f"{url}/v1", f"{url}/v2", "--where", '"row" < 3')
    prep_here("verify", f"{url}/v2")
    assert (len(Selection(f"{url}/v2")), len(repo.history)) == (3, 2)


@pytest.mark.parametrize(("words", "seconds"), [("about 1 hour", 3600), ("44 minutes", 2640)])
def test_the_limit_on_commits_is_waited_out(words, seconds, hub, pauses, caplog):
    said = "You have exceeded the rate limit for repository commits (128 per hour)."
    said += f" You can retry this action in {words}."
    store, commit = Store(hub.add("one/out")), hub._commit

    def limited(handler, *arguments):
        if sum(pauses) >= seconds:
            return commit(handler, *arguments)
        body = json.dumps({"error": said}).encode()
        return handler.answer(429, body, Content_Type="application/json", RateLimit='"api";r=912;t=80')

    hub._commit = limited
    store.write("a.bin", b"kept")
    assert (hub.repos["one/out"].files, pauses) == ({"a.bin": b"kept"}, [seconds])
    assert f"Waiting {seconds // 60} minutes" in caplog.text


def test_a_build_to_the_hub_resumes_from_a_commit_in_the_middle(hub, clips, local, monkeypatch):
    monkeypatch.setattr(commits, "_MOST_FILES", 5)
    url = hub.add("one/out")
    build_dataset(clips / "clips.csv", url, **RECIPE)
    history = hub.repos["one/out"].history
    for files in history:
        receipts = [name for name in files if name.startswith("receipts/")]
        assert all(f"shards/{name[9:15]}.tar" in files for name in receipts)
    killed = next(files for files in history if any(name.startswith("receipts/") for name in files))
    done = sum(name.startswith("receipts/") for name in killed)
    assert build_dataset(clips / "clips.csv", hub.add("one/again", killed), **RECIPE).built == 8 - 2 * done
    assert hub.repos["one/again"].files == hub.repos["one/out"].files
    assert shards(hub.repos["one/again"].files) == local_shards(local)


def test_the_lock_of_a_repository_beats_without_commits(hub, clips, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT", 0.01)
    store = Store(hub.add("one/out"))
    with lock.locked(store, "build", Progress(False)) as held:
        wait_for(lambda: any(held._claims.sizes(lock.FOLDER).values()))
        with (
            pytest.raises(UsageError, match="another build is running"),
            lock.locked(store, "build", Progress(False)),
        ):
            pass
    assert [list(files) for files in hub.repos["one/out"].history] == [["plan/made-by-prep"]]
    with pytest.raises(PrepError, match="--part cannot write"):
        build_dataset(clips / "clips.csv", store.root, part="0/2")


def test_equal_files_in_one_commit_all_arrive_whole(hub):
    store, files = Store(hub.add("one/out")), {f"{number}.bin": b"the same" for number in range(20)}
    sent, answer = [], hub.answer_at_cdn
    hub.answer_at_cdn = lambda handler: (sent.append(handler.headers["Content-Length"]), answer(handler))
    with store.batched():
        for name, data in files.items():
            store.write(name, data)
    assert (set(sent), hub.repos["one/out"].files) == ({"8"}, files)


def test_a_new_repository_is_empty_enough(hub, local):
    own = {".gitattributes": b"*.tar filter=lfs", "README.md": b"my card"}
    prep_here("select", local, url := hub.add("one/new", own))
    assert (len(Selection(url)), own.items() <= hub.repos["one/new"].files.items()) == (8, True)


def test_more_shards_than_a_folder_holds_are_refused_before_any_work(hub, clips, monkeypatch):
    monkeypatch.setattr("prep.media.store._MOST_IN_A_HUB_FOLDER", 3)
    with pytest.raises(UsageError, match=r"would get 4 shards.*raise --shard-size"):
        build_dataset(clips / "clips.csv", hub.add("one/out"), **RECIPE)
    assert not shards(hub.repos["one/out"].files)
