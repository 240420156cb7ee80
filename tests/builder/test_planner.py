"""Any rows give a stored plan that has each of them once, in a place of its own."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep import DatasetError, Recipe
from prep.builder.context import Context
from prep.builder.execution import Execution
from prep.builder.plan.identity import DatasetSettings, RowOrigin
from prep.builder.plan.planner import Planner
from prep.builder.plan.stored import Plan
from prep.builder.plan.survey import Survey
from prep.media.store import Store
from prep.progress import Progress
from tests.built import write_manifest
from tests.manifest.reading import manifest, put

ROWS = st.lists(st.tuples(st.integers(0, 7), st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=40)


def planned(folder, rows, **recipe):
    """A row is a video's number, a start, and which spelling of the video's name it has."""
    spellings = ("{}.mp4", "./{}.mp4", f"{folder}/{{}}.mp4")
    lines = [(spellings[how].format(video), f"row {n}", start) for n, (video, start, how) in enumerate(rows)]
    return plan_of(write_manifest(folder / "m.csv", lines), folder, Recipe(frames=8, **recipe))


def plan_of(table, folder, recipe):
    source = manifest(table)
    chosen = DatasetSettings(recipe=recipe, tokenizer="", decoder="pyav", device="cpu")
    context = Context(source, chosen, 8, "", None, Execution(download=True), None, Progress(False))
    Planner(Plan(Store(folder)), context, RowOrigin.of(source)).add_rows(True)
    return Plan(Store(folder))


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(ROWS, st.integers(1, 5), st.none() | st.integers(0, 3), st.sets(st.integers(0, 9)))
def test_each_span_is_one_sample_and_each_video_one_task(rows, shard_size, shuffle, some):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("prep.manifest.rows.BATCH", 7),
        patch("prep.builder.plan.grouping.BATCH", 3),
    ):
        plan = planned(Path(folder), rows, shard_size=shard_size, shuffle=shuffle)
        tasks, chosen = list(plan.tasks(range(plan.shard_count))), list(plan.tasks(some))
    expected = defaultdict(list)
    for number, (video, start, _) in enumerate(rows):
        expected[f"{folder}/{video}.mp4", start].append(number)
    found = {(task.subject.location, sample.start): sample for task in tasks for sample in task.items}
    assert {span: sample.rows for span, sample in found.items()} == expected
    assert all(sample.captions == [f"row {n}" for n in sample.rows] for sample in found.values())
    assert len(tasks) == len({location for location, _ in expected})
    positions = [sample.position for task in tasks for sample in task.items]
    assert (positions if shuffle is None else sorted(positions)) == list(range(len(expected)))
    assert sum(map(plan.plannings[0].shard_size, range(plan.shard_count))) == len(expected)
    if shuffle is None:
        assert [task.subject.location for task in tasks] == list(dict.fromkeys(name for name, _ in expected))
    in_some = [sample for sample in found.values() if sample.position // shard_size in some]
    assert [sample for task in chosen for sample in task.items] == in_some


@pytest.mark.parametrize(("last", "frames"), [("b.jpg", 1), ("b.mp4?size=1", 8)])
@pytest.mark.parametrize("form", ["{}\ts3://b/{}\n", "caption,image\n{},s3://b/{}\n"])
def test_a_table_of_images_that_names_a_video_is_not_all_stills(tmp_path, monkeypatch, form, last, frames):
    monkeypatch.setattr(Survey, "_look_for", lambda *_: None)
    monkeypatch.setattr(Survey, "_kinds", lambda *_: defaultdict(list))
    table = put(tmp_path, {"m": form.format("one", "a.gif") + form.splitlines()[-1].format("two", last)})
    assert plan_of(table, tmp_path, Recipe()).settings.recipe.frames == frames


def test_media_that_share_a_hash_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("prep.builder.plan.grouping.xxh3_64_digest", lambda _: bytes(8))
    tasks = planned(tmp_path, [(0, 1, 0), (1, 1, 0), (0, 1, 1), (0, 2, 0)]).tasks([0])
    assert [[sample.rows for sample in task.items] for task in tasks] == [[[0, 2], [3]], [[1]]]


def test_a_plan_of_a_later_version_is_refused(tmp_path):
    planned(tmp_path, [(0, 0, 0)])
    fields = json.loads((file := tmp_path / "plan/000.json").read_text())
    file.write_text(json.dumps(fields | {"version": fields["version"] + 1}))
    with pytest.raises(DatasetError, match="upgrade prep"):
        Plan(Store(tmp_path))
