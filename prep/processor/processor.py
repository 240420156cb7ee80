"""Text, images and videos to a model's inputs, exactly as a build prepares them."""

import json
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import ValidationError

from prep.errors import UsageError, require_choice
from prep.media.store import Store
from prep.pixels.normalize import Normalize
from prep.processor.batches import list_images, list_texts, list_videos
from prep.processor.fitting import fit_images, fit_videos
from prep.processor.view import View
from prep.recipe import Recipe
from prep.text.folder import Folder, locate
from prep.text.pretrained import JSON_FILE, folder_of, load_pretrained, pretrained_files, takes_attention_mask
from prep.text.settings import (
    CONFIG_FILE,
    MODEL_KEYS,
    PREP_CONFIG_FILE,
    PREPROCESSOR_FILE,
    PROCESSOR_FILE,
    is_own_config,
    read_view,
)
from prep.text.yttm import MODEL_FILE

# transformers takes a class of another package only from code in the folder, under `trust_remote_code`.
_MODULE, _CLASS = "processing_prep", "PrepProcessor"
_CODE = f'''"""With prep installed, AutoProcessor loads this folder under trust_remote_code=True."""

from prep import Processor as {_CLASS}
'''


class Inputs(dict[str, torch.Tensor]):
    """A model's keyword arguments: `model(**inputs)`. Each is also an attribute."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Like `Tensor.to`, except that ids and masks stay integers."""
        moved = type(self)()
        for name, value in self.items():
            if value.is_floating_point():
                moved[name] = value.to(*args, **kwargs)
            else:
                # An empty tensor lets torch itself say which device the arguments mean.
                device = value.new_empty(0).to(*args, **kwargs).device
                moved[name] = value.to(device, non_blocking=kwargs.get("non_blocking", False))
        return moved

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Processor:
    """Prepares inputs by a recipe, or by the name or path of one.

    A video's path gives the pixels that a loader reads from `uint8` storage. Float pixels must come as
    `Frames`, since their range is never guessed. A photo's path among `videos` is repeated for each frame.

    Text gives `input_ids`, and `attention_mask` for the Hugging Face models that were trained with one.
    SigLIP's captions are lower-cased and lose their punctuation, and SigLIP 2's are lower-cased, as in their
    training. `AutoProcessor` may leave that to its caller.
    """

    def __init__(self, recipe: Recipe | str | PathLike[str] = "default") -> None:
        recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        self._folder = folder_of(recipe)
        recipe, self._tokenizer = load_pretrained(recipe, self._folder)
        # Filters and cutting choose a dataset's samples. They must not refuse what a model is asked about.
        self._recipe = Recipe(**recipe.model_dump(include={*MODEL_KEYS, "tokenizer"}))
        self._view = View.of(recipe, recipe.frames, recipe.size)
        self._normalize = Normalize(recipe.mean, recipe.std)
        self._masks = takes_attention_mask(recipe, self._tokenizer)

    @classmethod
    def from_pretrained(cls, folder_or_hub_id: str | PathLike[str], /, **settings: Any) -> Self:
        """Read a built dataset, a tokenizer folder, a ruCLIP folder or a Hugging Face model.

        `settings` are recipe keys that replace the saved ones, such as `frames=16`.
        """
        name = (
            folder_or_hub_id if isinstance(folder_or_hub_id, str) else str(Path(folder_or_hub_id).absolute())
        )
        if settings.get("_from_auto"):  # AutoProcessor passes on its own options among the settings.
            name = locate(name, settings)
            settings = {key: settings[key] for key in settings.keys() & Recipe.model_fields.keys()}
        recipe = Recipe(**settings).replace(tokenizer=name)
        if idle := sorted(settings.keys() - MODEL_KEYS):
            raise UsageError(f"{', '.join(idle)} would have no effect on this processor")
        processor = cls(recipe)
        saved = read_view(processor._folder) if processor._folder else {}
        try:
            return processor._with_view(View.model_validate(saved).without(settings.keys()))
        except (ValidationError, UsageError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise UsageError(f"{name} has the view {saved!r}, which cannot be used: {cause}") from None

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoProcessor") -> None:
        """`AutoProcessor` calls this. There is nothing to do, as every saved folder names its class."""

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write what `from_pretrained` reads. A model may be saved in the same folder, before or after.

        A model's config.json is never changed. A loader's processor takes the frames and the square that its
        evaluation takes, and applies no `transform`.
        """
        store, name = Store(folder), fspath(folder)
        view = self._view.model_dump(exclude_defaults=True)
        files = pretrained_files(self._recipe, self._tokenizer, view)
        if store.exists("dataset.json"):
            raise UsageError(f"{name} is a built dataset, whose settings must stay as they are")
        for other in {MODEL_FILE, JSON_FILE} - files.keys():
            if store.exists(other):
                raise UsageError(f"{name} holds another kind of tokenizer, {other}")
        files[PREP_CONFIG_FILE] = files[CONFIG_FILE]
        # ruCLIP reads config.json, so the settings go there too, unless that file is a model's.
        present = Folder(name, store.root).read_json(CONFIG_FILE)
        if present and not is_own_config(present):
            del files[CONFIG_FILE]
        for file, data in (files | _auto_files(Folder(name, store.root))).items():
            store.write(file, data)

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def vocab_size(self) -> int:
        """The rows that a model's embedding table needs."""
        return self._tokenizer.vocabulary.size

    def __repr__(self) -> str:
        changed = self._recipe.model_dump(exclude_defaults=True)
        return f"Processor({', '.join(f'{key}={value!r}' for key, value in changed.items())})"

    def __call__(
        self,
        text: str | Sequence[str] | None = None,
        *,
        images: Any = None,
        videos: Any = None,
        spans: Sequence[tuple[float | None, float | None]] | None = None,
        bpe_dropout: float = 0.0,
        seed: int | None = None,
        return_tensors: Literal["pt"] = "pt",
        padding: Literal[True, "max_length"] = "max_length",
        truncation: Literal[True] = True,
    ) -> Inputs:
        """Each of `text`, `images` and `videos` is one item or a batch; the result always has a batch axis.

        `spans` gives each video file a start and an end in seconds. `seed` drives `bpe_dropout` and `random`
        sampling. The last three arguments only let calls written for transformers run unchanged.
        """
        require_choice("return_tensors", return_tensors, ("pt",))
        require_choice("padding", padding, (True, "max_length"))
        require_choice("truncation", truncation, (True,))
        if text is None and images is None and videos is None:
            raise UsageError("give text, images or videos")
        if images is not None and videos is not None:
            raise UsageError("give images or videos, not both: each becomes pixel_values")
        if spans is not None and videos is None:
            raise UsageError("spans need videos")

        inputs = Inputs() if text is None else self._encode(list_texts(text), bpe_dropout, seed)
        if images is not None:
            pixels = fit_images(list_images(images), self._recipe, self._view)
            inputs["pixel_values"] = self._normalize(pixels, "HWC")
        if videos is not None:
            pixels = fit_videos(list_videos(videos), spans, self._recipe, seed, self._view)
            inputs["pixel_values"] = self._normalize(pixels, "THWC")
        return inputs

    def decode_text(self, ids: Any) -> str | list[str]:
        """A string for one row of ids and a list for a batch, without special tokens."""
        rows = ids.tolist() if isinstance(ids, torch.Tensor | np.ndarray) else ids
        try:
            if getattr(ids, "ndim", 0) == 2 or (len(rows) and np.ndim(rows[0])):
                return [self._tokenizer.decode(row) for row in rows]
            return self._tokenizer.decode(rows)
        except TypeError:
            raise UsageError("decode_text takes a row of whole numbers, or a batch of such rows") from None

    def _with_view(self, view: View) -> Self:
        view.recipes(self._recipe)  # This refuses a view that does not fit.
        self._view = view
        return self

    def _encode(self, texts: list[str], dropout: float, seed: int | None) -> Inputs:
        if not 0 <= dropout <= 1:
            raise UsageError(f"bpe_dropout is {dropout}; it must be from 0 to 1")
        if dropout and seed is None:
            raise UsageError("bpe_dropout needs a seed; give another each epoch or step")
        encoded = self._tokenizer.encode(texts, dropout=dropout, seed=seed or 0)
        inputs = Inputs(input_ids=torch.from_numpy(encoded.ids.astype(np.int64)))
        if self._masks:
            mask = np.arange(self._recipe.context_length, dtype=np.int32) < encoded.lengths[:, None]
            inputs["attention_mask"] = torch.from_numpy(mask.astype(np.int64))
        return inputs


def _auto_files(folder: Folder) -> dict[str, bytes]:
    """What `AutoProcessor` finds us by. A processor of transformers' own in the folder stays the default."""
    config = folder.read_json(PROCESSOR_FILE) or {}
    config["auto_map"] = {"AutoProcessor": f"{_MODULE}.{_CLASS}"} | (config.get("auto_map") or {})
    if folder.read(PREPROCESSOR_FILE) is None:
        config.setdefault("processor_class", _CLASS)
    return {f"{_MODULE}.py": _CODE.encode(), PROCESSOR_FILE: (json.dumps(config, indent=2) + "\n").encode()}
