"""The loop that all annotators share, driven by functions, which need no model."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import prep as library
from prep import PrepError, UsageError
from prep.dataset.lock import locked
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


def test_a_function_that_was_typed_anew_at_a_prompt_does_not_resume(out):
    data, text = library.open(out), "lambda batch: [{} for _ in batch['keys']]"
    assert [data.annotate(eval(text.format(1)), name="typed").annotated for _ in range(2)] == [7, 0]
    with pytest.raises(UsageError, match="with other code"):
        data.annotate(eval(text.format(2)), name="typed")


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
import sys, prep
from prep.engines.engine import open_ray

data, offset, on_ray = prep.open(sys.argv[1]), 5, {"engine": "ray", "workers": 1}
engine = open_ray(None, 1)
engine.has_gpu()
data.embed(sys.argv[2], name="far", **on_ray)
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
