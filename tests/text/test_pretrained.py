import json

import fsspec
import pytest

from prep.errors import UsageError
from prep.recipe import CLIP_MEAN, Recipe
from prep.text.folder import Folder
from prep.text.pretrained import load_for_build, load_pretrained, pretrained_files
from prep.text.settings import read_settings
from tests.text.samples import ruclip_folder, train_model


def resolved(folder, **settings):
    return load_pretrained(Recipe(tokenizer=str(folder), **settings))[0]


def save(folder, recipe):
    for name, data in pretrained_files(*load_pretrained(recipe)).items():
        with fsspec.open(f"{folder}/{name}", "wb") as file:
            file.write(data)


def test_the_default_changes_no_setting():
    assert load_pretrained(Recipe())[0].model_dump() == Recipe().model_dump()


def test_a_ruclip_folder_fills_what_the_recipe_left(tmp_path):
    recipe = resolved(ruclip_folder(tmp_path, mean=[0.1, 0.2, 0.3], std=None), size=224)
    assert (recipe.size, recipe.context_length, recipe.mean) == (224, 24, (0.1, 0.2, 0.3))
    assert (recipe.crop, recipe.interpolation, recipe.std) == ("ruclip", "bilinear", Recipe().std)


def test_the_shipped_recipes(tmp_path):
    xclip = load_pretrained(Recipe.load("xclip"))[0]
    assert (xclip.frames, xclip.crop, xclip.interpolation) == (8, "transformers", "bilinear")
    assert xclip.mean == (0.485, 0.456, 0.406)
    openai = load_pretrained(Recipe.load("openai-clip"))[0]
    assert (openai.frames, openai.crop, openai.interpolation) == (None, "torchvision", "bicubic")
    assert openai.mean == CLIP_MEAN
    ruclip = load_pretrained(Recipe.load("ruclip", tokenizer=str(ruclip_folder(tmp_path))))[0]
    assert (ruclip.size, ruclip.crop, ruclip.interpolation) == (64, "ruclip", "bilinear")


@pytest.mark.parametrize("place", ["{}", "file://{}", "memory://{}"])
def test_saved_files_pass_on_what_a_model_sees_and_nothing_else(tmp_path, place):
    folder = place.format(tmp_path)
    seen = {"frames": 4, "sampling": "fps", "fps": 2.0, "size": 96, "resize": "pad", "context_length": 32}
    save(folder, Recipe(**seen, storage="uint8", min_duration=3, shard_size=5))
    assert resolved(folder).model_dump(exclude_defaults=True) == seen | {"tokenizer": folder}
    assert resolved(folder, sampling="uniform").fps is None


def test_the_saved_config_has_ruclips_keys(tmp_path):
    save(tmp_path, Recipe(size=96, storage="uint8"))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["image_resolution"], config["context_length"]) == (96, 77)
    assert (config["mean"], config["recipe"]["storage"]) == (list(CLIP_MEAN), "uint8")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, r"config\.json is missing; for the tokenizer alone, name .*bpe\.model"),
        ("{", r"config\.json is not valid JSON"),
        ('{"context_length": 77}', r"config\.json: image_resolution is missing"),
        ('{"image_resolution": 0, "context_length": 77}', r"config\.json: size is 0"),
        ('{"image_resolution": 8, "context_length": 77, "std": [1, 0, 1]}', r"config\.json: std is 0"),
        ('{"image_resolution": 8, "context_length": 77, "recipe": 3}', r"config\.json: recipe is 3"),
        ('{"image_resolution": 8, "context_length": 77, "recipe": {"frame": 1}}', "unknown key 'frame'"),
    ],
)
def test_a_missing_or_damaged_config_is_named(tmp_path, config, message):
    train_model(tmp_path)
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UsageError, match=message):
        resolved(tmp_path)


def test_a_config_with_a_byte_order_mark_loads(tmp_path):
    config = ruclip_folder(tmp_path) / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert resolved(tmp_path).size == 64


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("englsh", "not a folder, a URL, a hub id or one of english"),
        ("", "not a folder"),
        ("{}", r"neither bpe\.model nor tokenizer\.json"),
        ("{}/gone/folder", "not a folder"),
        ("{}/gone.model", r"gone\.model is missing"),
        ("nosuchscheme://folder", "cannot read nosuchscheme://"),
    ],
)
def test_a_tokenizer_that_is_not_there(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        resolved(name.format(tmp_path))


def test_a_hub_id_that_cannot_be_fetched(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UsageError, match="'runs/tokenizer' is not a folder, and the hub did not give it"):
        resolved("runs/tokenizer")


def hugging_face_settings(folder, preprocessor, config=None):
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    (folder / "config.json").write_text(json.dumps(config or {}))
    return read_settings(Folder("model", str(folder)), hugging_face=True)


@pytest.mark.parametrize(
    ("preprocessor", "expected"),
    [
        ({"size": 336, "crop_size": 336, "resample": 3}, {"size": 336, "crop": "transformers"}),
        (
            {"size": {"shortest_edge": 96}, "crop_size": {"height": 96, "width": 96}},
            {"size": 96, "resize": "crop"},
        ),
        (
            {"size": {"height": 96, "width": 96}, "resample": 2},
            {"resize": "stretch", "interpolation": "bilinear"},
        ),
        ({"do_normalize": False, "image_mean": [0.5] * 3}, {"mean": (0, 0, 0), "std": (1, 1, 1)}),
    ],
)
def test_hugging_face_preprocessing(tmp_path, preprocessor, expected):
    assert expected.items() <= hugging_face_settings(tmp_path, preprocessor).items()


@pytest.mark.parametrize(
    ("processor", "size"), [({"image_processor": {"size": 96, "crop_size": 96}}, 96), ({}, 224)]
)
def test_image_settings_in_the_processors_file_come_first(tmp_path, processor, size):
    (tmp_path / "processor_config.json").write_text(json.dumps(processor))
    assert hugging_face_settings(tmp_path, {"size": 224})["size"] == size


def test_a_hugging_face_model_gives_frames_and_length(tmp_path):
    config = {"vision_config": {"num_frames": 16}, "text_config": {"max_position_embeddings": 248}}
    settings = hugging_face_settings(tmp_path, {}, config)
    assert (settings["frames"], settings["context_length"]) == (16, 248)


@pytest.mark.parametrize(
    "preprocessor",
    [
        {"size": 256, "crop_size": 224},
        {"size": {"height": 96, "width": 128}},
        {"size": {"shortest_edge": 224}, "do_center_crop": False},
        {"resample": 0},
        {"do_rescale": False},
        {"max_num_patches": 256, "patch_size": 16},
    ],
)
def test_preprocessing_that_a_recipe_cannot_express_is_refused(tmp_path, preprocessor):
    with pytest.raises(UsageError, match=r"model/preprocessor_config\.json: "):
        hugging_face_settings(tmp_path, preprocessor)


def test_a_folders_frames_are_only_a_builds_default_for_videos(tmp_path):
    for saved, given, wanted in [(16, None, 16), (16, 2, 2), (1, None, 8)]:
        for name, data in pretrained_files(*load_pretrained(Recipe(frames=saved, size=32))).items():
            (tmp_path / name).write_bytes(data)
        recipe = Recipe(tokenizer=str(tmp_path), **{"frames": given} if given else {})
        recipe, _, for_videos = load_for_build(recipe)
        assert (recipe.frames, recipe.size, for_videos) == (given, 32, wanted)
