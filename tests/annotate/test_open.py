"""`prep.open`, and the examples of docs/annotating.md that follow its walk-through."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import prep
from tests.annotate.test_own_models import ImageModel
from tests.annotate.tiny import stored
from tests.built import frames, samples, snapshot
from tests.commands import prep_here
from tests.pages import run_page


def test_the_methods_do_what_the_commands_do(out, tiny, tmp_path):
    typed, model = shutil.copytree(out, tmp_path / "typed"), tiny("clip")
    data = prep.open(out)
    for verb in ("embed", "score"):
        getattr(data, verb)(model)
        prep_here(verb, typed, "--model", model)
    data.caption(tiny("smolvlm"), max_tokens=2)
    prep_here("caption", typed, "--model", tiny("smolvlm"), "--max-tokens", 2)
    assert snapshot(out) == snapshot(typed)
    assert data.search("a dog", top=3) == json.loads(
        prep_here("search", typed, "a dog", "--top", 3, "--json")
    )
    assert data.eval(model) == json.loads(prep_here("eval", typed, "--model", model, "--json"))
    assert np.array_equal(data.embeddings(), stored(out, "embedding_clip")["embedding_clip"])
    assert data.table["score"].to_pylist() == stored(out, "score")["score"]
    assert len(data) == data.info.counts.samples == len(prep.Dataset(data)) == 7

    assert data.select(tmp_path / "cats", where="label = 'cat'").kept == 2
    prep.open(tmp_path / "cats").rewrite(tmp_path / "named", captions="label")
    assert [sample["captions"] for sample in samples(tmp_path / "named")] == [["cat"]] * 2
    assert "the green cat sleeps" in Path(data.report(sort="score")).read_text()
    data.verify()
    (out / "shards/000001.tar").write_bytes(b"")
    with pytest.raises(prep.DatasetError, match=r"000001\.tar"):
        data.verify()


def test_a_sample_has_its_pictures_and_shows_its_text_as_text(out):
    data, found = prep.open(out), samples(out)
    data.annotate(lambda batch: ["<script>"] * len(batch["keys"]), name="note")
    for which, at in ((0, 0), (-1, 6), (np.int64(2), 2), (found[4]["key"], 4)):
        assert np.array_equal(data[which]["frames"], frames(found[at]))
        assert (data[which]["key"], data[which]["captions"]) == (found[at]["key"], found[at]["captions"])
    page = data[2]._repr_html_()
    assert (page.count("<img"), "<script>" in page, "&lt;script&gt;" in page) == (4, False, True)
    assert data[2]["label"] == "boat"
    for which, error in ((7, IndexError), ("absent", KeyError)):
        with pytest.raises(error):
            data[which]


@pytest.mark.parametrize("verb", ["embed", "score", "caption", "search", "eval"])
def test_a_wrong_keyword_is_named(verb, seven_clips):
    with pytest.raises(prep.UsageError, match="did you mean 'device'"):
        getattr(prep.open(seven_clips), verb)("none", devise="cpu")


def test_importing_every_name_leaves_the_builtin_open_alone():
    assert "open" in dir(prep) and "open" not in prep.__all__


def test_the_pages_other_examples_run(out, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = out.rename("raw")
    Path("ratings.csv").write_text("key,aesthetic score\n000000000_0000,6\n000000002_0000,2\n")
    prep.open(out).embed(tiny("siglip"))
    models = {
        "google/siglip-base-patch16-224": tiny("siglip"),
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": tiny("smolvlm"),
    }
    sections = "Caption and score", "Evaluate", "Your own table", "From Python", "Your own model"
    names = {"model": ImageModel(32), "loader": prep.Loader(out, 2, crop=32)}
    run_page("docs/annotating.md", *sections, replacing=models, names=names)
    written = stored(out, "generated_caption")["generated_caption"]
    assert [sample["captions"][0] for sample in samples(Path("recaptioned"))] == written
    assert [sample["key"] for sample in samples(Path("pretty"))] == ["000000000_0000"]
    assert stored(out, "contrast")["contrast"] == pytest.approx([frames(one).std() for one in samples(out)])
