"""Loading a tokenizer with the settings saved beside it, and the files that save both."""

import json
from typing import Any

from prep.errors import UsageError
from prep.recipe import VIDEO_FRAMES, Recipe
from prep.text.folder import Folder, find_folder, read_file
from prep.text.settings import CONFIG_FILE, TOKENIZER_CONFIG_FILE, read_settings, saved_config_file, to_config
from prep.text.tokenizer import Tokenizer, Vocabulary
from prep.text.yttm import MODEL_FILE, YttmVocabulary

JSON_FILE = "tokenizer.json"
_PIECES_FILE = "spiece.model"
TOKENIZER_FILES = (MODEL_FILE, JSON_FILE, _PIECES_FILE, TOKENIZER_CONFIG_FILE)


def folder_of(recipe: Recipe) -> Folder | None:
    """None when the recipe names a YouTokenToMe file alone."""
    return None if recipe.tokenizer.endswith(".model") else find_folder(recipe.tokenizer)


def load_pretrained(recipe: Recipe, folder: Folder | None = None) -> tuple[Recipe, Tokenizer]:
    """Resolve `recipe.tokenizer`. The folder's settings fill the keys that the recipe did not set."""
    vocabulary: Vocabulary
    if (folder := folder or folder_of(recipe)) is None:
        vocabulary = load_yttm(recipe.tokenizer)
    else:
        if (model := folder.read(MODEL_FILE)) is not None:
            vocabulary = _parse_yttm(model, folder.path(MODEL_FILE))
            recipe = _fill(recipe, folder, hugging_face=False)
        elif (model := folder.read(JSON_FILE)) is not None:
            # An open_clip model borrows a Hugging Face folder's vocabulary, and nothing else of that model.
            if recipe.text_style != "open_clip" or saved_config_file(folder):
                recipe = _fill(recipe, folder, hugging_face=True)
            vocabulary = _parse_hugging_face(JSON_FILE, model, folder, recipe.text_style)
        elif (model := folder.read(_PIECES_FILE)) is not None:
            recipe = _fill(recipe, folder, hugging_face=True)
            vocabulary = _parse_hugging_face(_PIECES_FILE, model, folder, recipe.text_style)
        else:
            raise UsageError(
                f"{folder.name} has no tokenizer: neither {MODEL_FILE} nor {JSON_FILE} nor {_PIECES_FILE}"
                " is there"
            )
    if recipe.text_style == "open_clip" and isinstance(vocabulary, YttmVocabulary):
        raise UsageError(
            f"text_style 'open_clip' needs CLIP's {JSON_FILE}, and {recipe.tokenizer!r} has a {MODEL_FILE}"
        )
    return recipe, Tokenizer(vocabulary, recipe.context_length)


def load_for_build(recipe: Recipe) -> tuple[Recipe, Tokenizer, int]:
    """As `load_pretrained`, but `frames` stays as given. The number is how many a video gets by default.

    A folder with one frame describes photos, and says nothing of videos.
    """
    filled, tokenizer = load_pretrained(recipe)
    for_videos = filled.frame_count if filled.frame_count > 1 else VIDEO_FRAMES
    return filled.replace(frames=recipe.frames), tokenizer, recipe.frames or for_videos


def pretrained_files(recipe: Recipe, tokenizer: Tokenizer, view: Any = None) -> dict[str, bytes]:
    """The files of a folder that `load_pretrained` reads back."""
    config = to_config(recipe) | ({"view": view} if view else {})
    return {CONFIG_FILE: (json.dumps(config, indent=2) + "\n").encode()} | tokenizer.vocabulary.files


def takes_attention_mask(recipe: Recipe, tokenizer: Tokenizer) -> bool:
    """Whether the model was trained with its padding masked. SigLIP, ruCLIP and open_clip's were not."""
    if recipe.text_style == "open_clip" or isinstance(tokenizer.vocabulary, YttmVocabulary):
        return False
    names = json.loads(tokenizer.vocabulary.files.get(TOKENIZER_CONFIG_FILE, "{}")).get("model_input_names")
    return not isinstance(names, list) or "attention_mask" in names


def load_yttm(location: str) -> YttmVocabulary:
    model = read_file(location)
    if model is None:
        raise UsageError(f"{location} is missing")
    return _parse_yttm(model, location)


def _fill(recipe: Recipe, folder: Folder, *, hugging_face: bool) -> Recipe:
    settings = read_settings(folder, hugging_face=hugging_face)
    if "sampling" in recipe.model_fields_set:
        settings.pop("fps", None)  # The rate belongs to the folder's sampling mode.
    if recipe.stores_clips:  # The loader chooses a whole clip's frames.
        settings = {key: settings[key] for key in settings.keys() - {"sampling", "fps", "short_clips"}}
    elif not recipe.holds_any_shape and settings.get("resize") == "keep":
        settings["resize"] = "crop"  # Arrays are square, and this is the square that evaluation takes.
    return recipe.replace(**{key: settings[key] for key in settings.keys() - recipe.model_fields_set})


def _parse_yttm(model: bytes, name: str) -> YttmVocabulary:
    try:
        return YttmVocabulary(model)
    except ValueError as error:
        raise UsageError(f"{name} is damaged or not a YouTokenToMe model: {error}") from None


def _parse_hugging_face(file: str, model: bytes, folder: Folder, text_style: str) -> Vocabulary:
    from prep.text.huggingface import choose_vocabulary, read_backend
    from prep.text.siglip import SiglipJsonVocabulary, SiglipPieceVocabulary

    files = {file: model}
    config = folder.read_json(TOKENIZER_CONFIG_FILE) or {}
    if config:
        files[TOKENIZER_CONFIG_FILE] = json.dumps(config, indent=2).encode()
    kind, pad = str(config.get("tokenizer_class")).removesuffix("Fast"), _pad_token(config)
    siglip = kind == "SiglipTokenizer" and text_style == "native"
    try:
        if file == _PIECES_FILE:
            if not siglip:
                raise ValueError(f"only SigLIP's is read without a {JSON_FILE}, and with text_style 'native'")
            return SiglipPieceVocabulary(files, model, pad)
        # SigLIP 2 was trained on lower-case text. It says so in this setting, and not in Gemma's normalizer.
        lower_case = kind in ("GemmaTokenizer", "Siglip2Tokenizer") and bool(config.get("do_lower_case"))
        backend = read_backend(model, lower_case=lower_case)
        if siglip:
            return SiglipJsonVocabulary(files, backend, pad)
        return choose_vocabulary(files, backend, pad, text_style)
    except ValueError as error:
        raise UsageError(f"{folder.path(file)} cannot be used: {error}") from None


def _pad_token(config: dict[str, Any]) -> str | None:
    pad = config.get("pad_token")
    pad = pad.get("content") if isinstance(pad, dict) else pad
    return None if pad is None else str(pad)
