import pytest

from prep import Recipe, UsageError


def test_choices_may_be_typed_in_any_case_or_as_numbers(tmp_path):
    (tmp_path / "r.toml").write_text('sampling = "Cheapest"\nstorage = "JPEG"\njpeg_subsampling = 444\n')
    recipe = Recipe.load(tmp_path / "r.toml")
    assert (recipe.sampling, recipe.storage, recipe.jpeg_subsampling) == ("cheapest", "jpeg", "444")


def test_an_unknown_key_is_refused_with_the_nearest():
    with pytest.raises(UsageError, match=r"'frame' .*did you mean 'frames'"):
        Recipe(frame=4)
