import json

import pytest

from prep import Recipe, UsageError
from prep.dataset.info import DatasetInfo


def test_choices_may_be_typed_in_any_case_or_as_numbers(tmp_path):
    (tmp_path / "r.toml").write_text('sampling = "Cheapest"\nstorage = "JPEG"\njpeg_subsampling = 444\n')
    recipe = Recipe.load(tmp_path / "r.toml")
    assert (recipe.sampling, recipe.storage, recipe.jpeg_subsampling) == ("cheapest", "jpeg", "444")


def test_an_unknown_key_is_refused_with_the_nearest():
    with pytest.raises(UsageError, match=r"'frame' .*did you mean 'frames'"):
        Recipe(frame=4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cut": "window", "window": 1, "stride": 1e-7}, "stride is 1e-07: it must be at least 0.001"),
        ({"cut": "window", "window": 1e-7}, "window is 1e-07"),
        ({"cut": "scenes", "max_clip": 1e-7}, "max_clip is 1e-07"),
        ({"frames": 1000, "size": 4096}, "the limit is 1,073,741,824"),
    ],
)
def test_settings_past_a_limit_are_refused_unless_a_dataset_already_has_them(settings, words):
    for make in (Recipe, Recipe().replace):
        with pytest.raises(UsageError, match=words):
            make(**settings)
    info = {
        "recipe": settings,
        "decoder": "pyav",
        "device": "cpu",
        "versions": {},
        "counts": {},
        "shards": [],
    }
    stored = DatasetInfo.model_validate_json(json.dumps(info)).recipe
    assert stored.replace(tokenizer="mine", **settings).model_dump(include=set(settings)) == settings
