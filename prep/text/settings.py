"""The recipe keys in a pretrained folder, as prep, ruCLIP or transformers saved them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prep.errors import UsageError
from prep.recipe import Recipe
from prep.text.folder import Folder

CONFIG_FILE = "config.json"
# A saved processor's settings have a file of their own, because a model saved beside it takes config.json.
PREP_CONFIG_FILE = "prep_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
PROCESSOR_FILE = "processor_config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
_RUCLIP_KEYS = {"image_resolution": "size", "context_length": "context_length", "mean": "mean", "std": "std"}
_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}

# What a model sees. Storage, cutting and filters belong to one dataset and are not passed on.
MODEL_KEYS = frozenset({
    "frames", "sampling", "fps", "seed", "short_clips", "size", "resize", "crop", "interpolation", "tonemap",
    "deinterlace", "mean", "std", "context_length", "text_style",
})  # fmt: skip


def to_config(recipe: Recipe) -> dict[str, Any]:
    """ruCLIP's keys, and the others under "recipe", where they cannot collide with a model's own keys."""
    rest = recipe.model_dump(mode="json")
    return {theirs: rest.pop(ours) for theirs, ours in _RUCLIP_KEYS.items()} | {"recipe": rest}


def is_own_config(config: dict[str, Any]) -> bool:
    """Whether this is what `to_config` makes, with no model's keys among it."""
    return config.keys() - _RUCLIP_KEYS.keys() - {"view"} == {"recipe"}


def saved_config_file(folder: Folder) -> str | None:
    """The file that holds the settings which prep saved in the folder, if it saved any."""
    config = folder.read_json(CONFIG_FILE) or {}
    if not is_own_config(config) and folder.read(PREP_CONFIG_FILE) is not None:
        return PREP_CONFIG_FILE
    return CONFIG_FILE if "recipe" in config else None


def read_view(folder: Folder) -> Any:
    """What a loader's processor saved as its view. A dataset of whole clips has the view of its loader."""
    config = (folder.read_json(file) or {}) if (file := saved_config_file(folder)) else {}
    built = _section(config, "recipe")
    whole = {key: built[key] for key in ("storage", "store_fps") if key in built}
    return config.get("view", {"stored": whole} if whole.get("storage") == "mp4" else {})


def read_settings(folder: Folder, *, hugging_face: bool) -> dict[str, Any]:
    saved = saved_config_file(folder)
    if hugging_face and not saved:
        recipe = _read_transformers(folder)
    else:
        file = saved or CONFIG_FILE
        if (config := folder.read_json(file)) is None:
            raise UsageError(
                f"{folder.path(file)} is missing; for the tokenizer alone, name {folder.path('bpe.model')}"
            )
        with _naming(folder, file):
            recipe = Recipe(**_from_config(config))
    return recipe.model_dump(include=set(MODEL_KEYS), exclude_unset=True, exclude_none=True)


def _read_transformers(folder: Folder) -> Recipe:
    # transformers 5 nests the image settings in the processor's file, and prefers them to the older file.
    file, processor = PROCESSOR_FILE, folder.read_json(PROCESSOR_FILE) or {}
    with _naming(folder, file):
        images = _section(processor, "image_processor") or None
    if images is None:
        file, images = PREPROCESSOR_FILE, folder.read_json(PREPROCESSOR_FILE)
    if images is None:
        raise UsageError(f"{folder.path(file)} is missing, and no {PROCESSOR_FILE} has the image settings")
    with _naming(folder, file):
        recipe = Recipe(**_from_preprocessor(images))

    model = folder.read_json(CONFIG_FILE)
    if model is None and str(images.get("image_processor_type")).startswith("Siglip"):
        # SigLIP reads its embedding at the last place of a row, so a processor saved without its model must
        # still pad to the model's length. SigLIP 2's tokenizer gives 1e30, which stands for no length.
        length = (folder.read_json(TOKENIZER_CONFIG_FILE) or {}).get("model_max_length")
        with _naming(folder, TOKENIZER_CONFIG_FILE):
            return recipe.replace(context_length=length if isinstance(length, int) and length < 1e20 else 64)
    with _naming(folder, CONFIG_FILE):
        return recipe.replace(**_from_model_config(model or {}))


@contextmanager
def _naming(folder: Folder, file: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{folder.path(file)}: {error}") from None


def _from_config(config: dict[str, Any]) -> dict[str, Any]:
    for key in ("image_resolution", "context_length"):
        if config.get(key) is None:
            raise UsageError(f"{key} is missing")
    rest = (
        _section(config, "recipe") if "recipe" in config else {"crop": "ruclip", "interpolation": "bilinear"}
    )
    return rest | {ours: config[key] for key, ours in _RUCLIP_KEYS.items() if config.get(key) is not None}


def _from_preprocessor(config: dict[str, Any]) -> dict[str, Any]:
    settings = _geometry(config)
    resample = config.get("resample", 3)
    if resample not in list(_PILLOW_FILTERS):
        raise UsageError(f"resample is {resample!r}; it must be 2 (bilinear) or 3 (bicubic)")
    settings["interpolation"] = _PILLOW_FILTERS[resample]
    factor = config.get("rescale_factor", 1 / 255)
    if not config.get("do_rescale", True) or not isinstance(factor, float) or abs(255 * factor - 1) > 1e-6:
        raise UsageError("pixels must be rescaled by 1/255")
    if not config.get("do_normalize", True):
        return settings | {"mean": (0, 0, 0), "std": (1, 1, 1)}
    return settings | {key: config[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in config}


def _geometry(config: dict[str, Any]) -> dict[str, Any]:
    if "max_num_patches" in config:
        raise UsageError("NaFlex models take patches at each picture's own aspect, and prep makes squares")
    size, crop = config.get("size", 224), config.get("crop_size", 224)
    crops = config.get("do_center_crop", "crop_size" in config or not isinstance(size, dict))
    if isinstance(size, dict) and "shortest_edge" not in size:
        side = _square(size)
        fits, settings = not crops or _square(crop) == side, {"resize": "stretch"}
    else:
        side = size["shortest_edge"] if isinstance(size, dict) else size
        fits, settings = crops and _square(crop) == side, {"resize": "crop", "crop": "transformers"}
    if side is None or not fits or not config.get("do_resize", True):
        raise UsageError(
            f"size {size!r} with crop_size {crop!r} is neither a stretch to a square"
            " nor a resize of the short side and a square crop of that side"
        )
    return settings | {"size": side}


def _square(size: Any) -> Any:
    if not isinstance(size, dict):
        return size
    return size.get("height") if size.get("height") == size.get("width") else None


def _from_model_config(config: dict[str, Any]) -> dict[str, Any]:
    settings = {"frames": _section(config, "vision_config").get("num_frames")}
    # transformers leaves out values that are its model's defaults.
    default = 64 if str(config.get("model_type")).startswith("siglip") else 77
    length = _section(config, "text_config").get("max_position_embeddings", default)
    return settings | {"context_length": length}


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise UsageError(f"{key} is {section!r}; it must be an object")
    return section
