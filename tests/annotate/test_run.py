"""The loop that all annotators share, driven by functions, which need no model."""

import os
import subprocess
import sys
import threading
import types
from functools import partial

import numpy as np
import pytest
import torch

import prep as library
from prep import PrepError, UsageError
from prep.dataset.annotations import Annotation
from prep.dataset.lock import locked
from prep.dataset.reader import Selection
from prep.media.store import Store
from prep.progress import Progress
from prep.values import Part
from tests.annotate.tiny import stored
from tests.built import frames, samples, snapshot
from tests.commands import prep_here as prep


def redness(batch):
    return [clip[..., 0].mean() for clip in batch["frames"]]


def test_a_function_of_a_batch_becomes_columns(out):
    def several(batch):
        clips = torch.from_numpy(np.stack(batch["frames"])).to(batch["device"]).float()
        return {
            "colour": clips.mean((1, 2, 3)),
            "peak": [clip.max() for clip in clips],
            "said": [" / ".join(group) for group in batch["captions"]],
            "mine": np.array(batch["keys"]),
            "late": [None if key < "000000007" else 1.5 for key in batch["keys"]],
        }

    data, found = library.open(out), samples(out)
    result = data.annotate(redness, batch_size=2)
    assert (result.name, result.annotated, result.complete) == ("redness", 7, True)
    data.annotate(several, batch_size=2)
    table = data.table.to_pydict()
    assert table["redness"] == pytest.approx([frames(one)[..., 0].mean() for one in found])
    np.testing.assert_allclose(table["colour"], [frames(one).mean((0, 1, 2)) for one in found], rtol=1e-5)
    assert table["peak"] == [frames(one).max() for one in found]
    assert table["said"] == [" / ".join(one["captions"]) for one in found]
    assert table["mine"] == table["key"]
    assert table["late"] == [None] * 4 + [1.5] * 3


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1, 2], "has 2 values"),
        ("abc", "one text"),
        (0.5, "not a list"),
        ([1, "a", 2], "one type"),
        (None, "not a list"),
    ],
)
def test_a_result_that_is_no_column_is_refused(result, message, out):
    with pytest.raises(UsageError, match=message):
        library.open(out).annotate(lambda batch: result, name="odd")


@pytest.mark.parametrize(
    ("first", "later"),
    [({"a": 1}, {"a": 1, "b": 2}), ({"a": 1, "b": 2}, {"a": 1}), ({"a": 1}, {"a": "x"})],
)
def test_a_shard_whose_columns_do_not_fit_the_others_is_refused(first, later, out):
    def varying(batch):
        row = first if batch["keys"][0] < "000000006" else later
        return {name: [value] * len(batch["keys"]) for name, value in row.items()}

    for _ in ("in one run", "in the one that resumes it"):
        with pytest.raises(UsageError, match=r"000001\.tar has the columns a \("):
            library.open(out).annotate(varying)
    library.open(out).report()


def test_a_stopped_run_resumes_and_replace_leaves_no_mix(out):
    data, seen, state = library.open(out), [], {"value": 1, "stop": 2}

    def value(batch):
        seen.append(len(batch["keys"]))
        if len(seen) == state["stop"]:
            raise KeyboardInterrupt
        return [state["value"]] * len(batch["keys"])

    for number in (1, 2):
        state["value"], seen[:] = number, []
        with pytest.raises(KeyboardInterrupt):
            data.annotate(value, replace=number == 2)
        assert data.annotate(value).annotated == 4
        assert (seen, stored(out, "value")["value"]) == ([3, 3, 3, 1], [number] * 7)
    assert data.annotate(value).annotated == 0

    def value(batch):
        return [3] * len(batch["keys"])

    with pytest.raises(UsageError, match="with other code"):
        data.annotate(value)


def scaled(batch, factor=1):
    return [factor] * len(batch["keys"])


class Scaler:
    def __init__(self, factor):
        self.factor, self.lock = factor, threading.Lock()

    def __call__(self, batch):
        return scaled(batch, self.factor)


def network(factor):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, factor)
    return torch.no_grad()(lambda batch: layer(torch.ones(len(batch["keys"]), 1)))


def typed(text, **names):
    exec(text, scope := {"__name__": "__main__", "scaled": scaled} | names)
    return scope["f"]


def module(factor):
    (settings := types.ModuleType("settings")).FACTOR = factor
    return settings


FUNCTIONS = {
    "partial": lambda k: partial(scaled, factor=k),
    "closure": lambda k: lambda batch: scaled(batch, k),
    "default": lambda k: lambda batch, k=k: scaled(batch, k),
    "object": Scaler,
    "method": lambda k: Scaler(k).__call__,
    "weights": network,
    "array": lambda k: partial(lambda table, batch: scaled(batch, int(table.max())), np.eye(2000)[0] * k),
    "global": lambda k: typed("f = lambda batch: [K for _ in batch['keys']]", K=k),
    "helper": lambda k: typed(f"def g(): return {k}\nf = lambda batch: scaled(batch, g())"),
    "class": lambda k: typed(f"class C:\n  K = {k}\nf = lambda batch: scaled(batch, C.K)"),
    "module": lambda k: typed("f = lambda batch: scaled(batch, settings.FACTOR)", settings=module(k)),
}


@pytest.mark.parametrize("make", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_are_kept_only_for_a_function_that_would_give_them(make, out):
    data = library.open(out)
    assert [data.annotate(make(1), name="v").annotated for _ in range(2)] == [7, 0]
    with pytest.raises(UsageError, match="replace=True"):
        data.annotate(make(50), name="v")
    data.annotate(make(50), name="v", replace=True)
    assert stored(out, "v")["v"] == [50] * 7


def test_the_user_may_vouch_for_a_changed_function(out):
    data = library.open(out)
    data.annotate(Scaler(1), name="v", part="0/3")
    assert data.annotate(Scaler(1.0), name="v", resume=True).annotated == 4
    done = [data.annotate(Scaler(at), name="w", version="1", part=f"{at}/2").complete for at in range(2)]
    assert done == [False, True]


def test_another_process_has_the_same_fingerprint():
    script = (
        "import logging, re, numpy; from prep.annotate.fingerprint import fingerprint\n"
        "class C:\n  words = {'a', 'b', 'c', 'd'}; log = logging.getLogger('x'); table = numpy.ones(3)\n"
        "print(fingerprint(lambda batch, mark=re.compile('a'): C().words & {'e', 'f', 'g'}))"
    )
    seeded = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", script], env=env) for env in seeded}) == 1


def test_a_releases_values_of_a_function_are_made_again(out):
    data = library.open(out)
    data.annotate(Scaler(1), name="v")
    annotation = Annotation(reader := Selection(out), "v")
    for shard, origin, table in list(annotation.stored(reader.shards)):
        annotation.write(shard, {key: origin[key] for key in ("kind", "function", "code")}, table)
    data.annotate(Scaler(2), name="v")
    assert stored(out, "v")["v"] == [2] * 7


def test_what_a_killed_run_left_is_cleared_but_for_other_parts(out):
    (folder := out / "annotations/other").mkdir(parents=True)
    names = [f"00000{number}.parquet.0123abcd.partial" for number in range(3)] + ["mine.0123abcd.partial"]
    for name in names:
        (folder / name).write_text("half")
    library.open(out).annotate(redness, part="0/3")
    assert sorted(os.listdir(folder)) == names[1:]
    library.open(out).annotate(redness)
    assert os.listdir(folder) == names[3:]


def test_a_trial_shows_its_values_and_stores_nothing(out, tiny):
    before = snapshot(out)
    result = library.open(out).annotate(redness, limit=4)
    assert result.trial["redness"].to_pylist() == [frames(one)[..., 0].mean() for one in samples(out)[:4]]
    printed = prep("score", out, "--model", tiny("clip"), "--limit", 2)
    assert ("the green cat sleeps" in printed, "boat" in printed) == (True, False)
    assert "Embedded 7 samples" in prep("embed", out, "--model", tiny("clip"), "--limit", 99)
    assert "Captioned 1 sample" in prep(
        "caption", out, "--model", tiny("smolvlm"), "--limit", 1, "--max-tokens", 2
    )
    assert snapshot(out) == before


def test_a_users_vectors_serve_as_embeddings(out):
    data = library.open(out)
    data.annotate(lambda batch: [[3.0, 4.0 * (key < "000000003")] for key in batch["keys"]], name="mine")
    np.testing.assert_allclose(data.embeddings(), [[0.6, 0.8]] * 2 + [[1, 0]] * 5)
    assert data.select(dedup=True, similar=0.99, model="mine", dry_run=True).kept == 2


def test_a_function_may_change_its_frames(out):
    def blackened(batch):
        return [np.multiply(clip, 0, out=clip).max() for clip in batch["frames"]]

    library.open(out).annotate(blackened)
    assert stored(out, "blackened")["blackened"] == [0] * 7


def test_parts_run_together_and_keep_other_writers_out(out, tiny):
    command = "embed", out, "--model", tiny("clip")
    with locked(Store(out), "embed", Progress(False), Part(0, 2)):
        assert "Embedded 4 samples" in (printed := prep(*command, "--part", "1/2"))
        assert "Part 1/2 is done" in printed
        assert "another embed is running" in prep(*command, status=2)
    assert "run `prep embed`" in prep("search", out, "a dog", status=2)
    assert "Part" not in prep(*command, "--part", "2/2")
    assert "All samples have embeddings" in prep(*command)


def test_progress_counts_samples_from_where_the_run_stopped(out, monkeypatch, capsys):
    library.open(out).annotate(redness, part="0/3")
    monkeypatch.setattr(Progress, "_log", lambda self, stage, end: end.wait() and self.note(stage.status()))
    library.open(out).annotate(redness, progress=True)
    assert "7/7 samples" in capsys.readouterr().err


def test_a_name_that_is_taken_is_refused(out, tiny):
    data = library.open(out)
    data.annotate(redness)
    for name, owner in [
        ("Motion", "every dataset"),
        ("label", "the manifest"),
        ("REDNESS", "annotations/redness"),
    ]:
        with pytest.raises(UsageError, match=f"taken by a column of {owner}: rename it in the function"):
            data.annotate(lambda batch, name=name: {name: redness(batch)}, name="other")
        assert owner in prep("score", out, "--model", "none", "--name", name, status=2)
    assert "--replace" not in prep(
        "score", out, "--model", "none", "--name", "redness", "--replace", status=2
    )
    for name in ("../up", "_manifest", "a b"):
        assert "letters, digits" in prep("score", out, "--model", "none", "--name", name, status=2)
    with pytest.raises(UsageError, match="kept for `prep score`"):
        data.annotate(redness, name="score")
    with pytest.raises(UsageError, match="no name"):
        data.annotate(lambda batch: batch["keys"])


def test_a_file_that_is_not_ours_is_never_overwritten(out):
    (out / "annotations/redness").mkdir(parents=True)
    for name in ("redness/000001.parquet", "README"):
        (out / "annotations" / name).write_text("mine")
    before = snapshot(out)
    for replace in (False, True):
        with pytest.raises(PrepError, match=r"000001\.parquet is damaged, or prep did not write it"):
            library.open(out).annotate(redness, replace=replace)
    assert snapshot(out).items() >= before.items()


# One cluster serves all the calls, as an engine leaves a connection alone that it did not make.
ON_RAY = """
import sys, prep, prep.progress
from prep.engines.open import open_ray

data, offset, on_ray = prep.open(sys.argv[1]), 5, {"engine": "ray", "workers": 1}
engine = open_ray(None, 1)
engine.has_gpu()
steps, advance = [], prep.progress.Stage.advance
prep.progress.Stage.advance = lambda stage, count: (steps.append(count), advance(stage, count))
data.embed(sys.argv[2], name="far", **on_ray)
assert steps == [0, 1, 1, 1] * 2 + [0, 1], steps  # Each shard says when it begins, and how far it is.
data.annotate(lambda batch: [len(group) + offset for group in batch["captions"]], name="count", **on_ray)
data.annotate(sys.argv[3], **on_ray)
try:
    data.annotate(lambda batch: 1 / 0, name="broken", **on_ray)
except prep.PrepError as error:
    print(error)
engine.close()
assert "torch" not in sys.modules
"""


def test_ray_gives_what_one_process_does(out, tiny, tmp_path):
    (table := tmp_path / "t.csv").write_text(f"key,stars\n{samples(out)[4]['key']},3\n")
    # The engine keeps its cluster on loopback only in a process that has not yet imported Ray.
    script = [sys.executable, "-c", ON_RAY, out, tiny("clip"), table]
    done = subprocess.run(script, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "failed on 000000.tar: ZeroDivisionError" in done.stdout
    library.open(out).embed(tiny("clip"), name="near")
    np.testing.assert_allclose(stored(out, "far")["far"], stored(out, "near")["near"], atol=1e-6)
    assert stored(out, "count")["count"] == [7, 6, 8, 6, 6, 6, 6]
    assert stored(out, "table_t")["stars"] == [None] * 4 + [3] + [None] * 2
