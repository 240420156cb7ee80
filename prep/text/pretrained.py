"""Loading a tokenizer with the settings saved beside it, and the files that save both."""

import json

from prep.errors import UsageError
from prep.recipe import Recipe
from prep.text.folder import Folder, find_folder, read_file
from prep.text.settings import CONFIG_FILE, read_settings, to_config
from prep.text.tokenizer import Tokenizer, Vocabulary
from prep.text.yttm import MODEL_FILE, YttmVocabulary

JSON_FILE = "tokenizer.json"
_JSON_CONFIG_FILE = "tokenizer_config.json"


def load_pretrained(recipe: Recipe) -> tuple[Recipe, Tokenizer]:
    """Resolve `recipe.tokenizer`. The folder's settings fill the keys that the recipe did not set."""
    vocabulary: Vocabulary
    if recipe.tokenizer.endswith(".model"):
        vocabulary = load_yttm(recipe.tokenizer)
    else:
        folder = find_folder(recipe.tokenizer)
        if (model := folder.read(MODEL_FILE)) is not None:
            vocabulary = _parse_yttm(model, folder.path(MODEL_FILE))
            recipe = _fill(recipe, folder, hugging_face=False)
        elif (model := folder.read(JSON_FILE)) is not None:
            # An open_clip model borrows a Hugging Face folder's vocabulary, and nothing else of that model.
            if recipe.text_style != "open_clip" or "recipe" in (folder.read_json(CONFIG_FILE) or {}):
                recipe = _fill(recipe, folder, hugging_face=True)
            vocabulary = _parse_json(model, folder, recipe.text_style)
        else:
            raise UsageError(f"{folder.name} has no tokenizer: neither {MODEL_FILE} nor {JSON_FILE} is there")
    if recipe.text_style == "open_clip" and isinstance(vocabulary, YttmVocabulary):
        raise UsageError(
            f"text_style 'open_clip' needs CLIP's {JSON_FILE}, and {recipe.tokenizer!r} has a {MODEL_FILE}"
        )
    return recipe, Tokenizer(vocabulary, recipe.context_length)


def pretrained_files(recipe: Recipe, tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files of a folder that `load_pretrained` reads back."""
    return {
        CONFIG_FILE: (json.dumps(to_config(recipe), indent=2) + "\n").encode()
    } | tokenizer.vocabulary.files


def load_yttm(location: str) -> YttmVocabulary:
    model = read_file(location)
    if model is None:
        raise UsageError(f"{location} is missing")
    return _parse_yttm(model, location)


def _fill(recipe: Recipe, folder: Folder, *, hugging_face: bool) -> Recipe:
    settings = read_settings(folder, hugging_face=hugging_face)
    if "sampling" in recipe.model_fields_set:
        settings.pop("fps", None)  # it belongs to the folder's sampling mode
    return recipe.replace(**{key: settings[key] for key in settings.keys() - recipe.model_fields_set})


def _parse_yttm(model: bytes, name: str) -> YttmVocabulary:
    try:
        return YttmVocabulary(model)
    except ValueError as error:
        raise UsageError(f"{name} is damaged or not a YouTokenToMe model: {error}") from None


def _parse_json(model: bytes, folder: Folder, text_style: str) -> Vocabulary:
    from prep.text.huggingface import read_vocabulary

    files = {JSON_FILE: model}
    config = folder.read_json(_JSON_CONFIG_FILE) or {}
    if config:
        files[_JSON_CONFIG_FILE] = json.dumps(config, indent=2).encode()
    pad = config.get("pad_token")
    pad = pad.get("content") if isinstance(pad, dict) else pad
    try:
        return read_vocabulary(files, None if pad is None else str(pad), text_style)
    except ValueError as error:
        raise UsageError(f"{folder.path(JSON_FILE)} cannot be used: {error}") from None
