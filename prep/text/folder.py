"""A pretrained folder, wherever it is: bundled, local, behind an fsspec URL or on the Hugging Face hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.bundled import bundled
from prep.errors import UsageError
from prep.media.store import Store

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_HUB_FILES = [
    "bpe.model",
    "config.json",
    "prep_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
]


@dataclass(frozen=True)
class Folder:
    name: str  # as the user gave it, for messages
    location: str  # a local path or a URL

    def path(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    def read(self, file: str) -> bytes | None:
        return read_file(f"{self.location.rstrip('/')}/{file}")

    def read_json(self, file: str) -> dict[str, Any] | None:
        data = self.read(file)
        if data is None:
            return None
        try:
            content = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self.path(file)} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise UsageError(f"{self.path(file)} does not hold a JSON object")
        return content


def find_folder(name: str) -> Folder:
    shipped = {model.parent.name: model.parent for model in sorted(bundled("tokenizers").glob("*/bpe.model"))}
    local = Path(name).expanduser()
    if name in shipped:
        return Folder(name, str(shipped[name]))
    if "://" in name:
        return Folder(name, name)
    if name and local.is_dir():
        return Folder(name, str(local))
    if local.is_file():
        raise UsageError(
            f"tokenizer {name!r} is a file: give its folder, or a YouTokenToMe file named *.model"
        )
    if _HUB_ID.fullmatch(name):
        return Folder(name, cached_during_outage(name) or _download(name))
    raise UsageError(f"tokenizer {name!r} is not a folder, a URL, a hub id or one of {', '.join(shipped)}")


def locate(name: str, options: dict[str, Any]) -> str:
    """The local folder that transformers means by a name and its options, such as `revision`."""
    if Path(name).is_dir():
        return str(Path(name).absolute())
    return _download(name, **{key: options[key] for key in _HUB_OPTIONS if options.get(key)})


def read_file(location: str) -> bytes | None:
    """The file's bytes, or None when it does not exist."""
    try:
        if "://" not in location:
            return Path(location).expanduser().read_bytes()
        return Store(location).read("")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {location}: {getattr(error, 'strerror', None) or error}") from error


def cached_during_outage(hub_id: str) -> str | None:
    """The model's folder in the hub's cache, when it is there and the hub does not answer.

    The hub's client would spend its retries on each file that the model does not have, and then fail.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if not _HUB_ID.fullmatch(hub_id) or not (folder := _cached(hub_id)):
        return None
    try:
        get_hf_file_metadata(hf_hub_url(hub_id, "config.json"))
    except Exception as error:  # noqa: BLE001  The hub's HTTP client changes between its releases.
        return None if _is_not_found(error) else folder
    return None


def _cached(hub_id: str) -> str | None:
    """The cached folder, unless it lacks a file without which settings would be wrong unnoticed."""
    from huggingface_hub import try_to_load_from_cache

    # The cache gives a path, a marker for a file that the model is known not to have, or None.
    known = {name: found for name in _HUB_FILES if (found := try_to_load_from_cache(hub_id, name))}
    held = {name: Path(found) for name, found in known.items() if isinstance(found, str)}
    needed = {"config.json"} if "bpe.model" in held else {"config.json", "tokenizer_config.json"}
    models = held.keys() & {"bpe.model", "spiece.model", "tokenizer.json"}
    return str(held[models.pop()].parent) if models and needed <= known.keys() else None


def _download(hub_id: str, **options: Any) -> str:
    """Files are asked for by name, because mirrors of the hub may not list a repository."""
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    folder, cause = None, ""
    for name in _HUB_FILES:
        try:
            folder = str(Path(hf_hub_download(hub_id, name, tqdm_class=Silent, **options)).parent)
        except Exception as error:  # noqa: BLE001  The hub's HTTP client changes between its releases.
            cause = str(error).strip().partition("\n")[0]
            # No model has all the files. After any other failure, settings could be missing unnoticed.
            if not (constants.HF_HUB_OFFLINE or options.get("local_files_only") or _is_not_found(error)):
                folder = None if options else _cached(hub_id)
                break
    if folder is None:
        raise UsageError(f"tokenizer {hub_id!r} is not a folder, and the hub did not give it: {cause}")
    return folder


def _is_not_found(error: Exception) -> bool:
    answers = (getattr(one, "response", None) for one in (error, error.__cause__))
    return any(getattr(answer, "status_code", 0) == 404 for answer in answers)
