"""The record of what made some stored columns, and what tells one model from another."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json")

# What made the columns: a `kind` (embedding, text, score, caption, table, function or manifest), and what
# tells it from others of that kind. For a model, that is what `model_record` gives.
Origin = dict[str, Any]


def model_record(model: str | os.PathLike[str]) -> Origin:
    """A hub's model, or one on disk with a digest of its `weights`, as training replaces those in place."""
    prefix, path = "", os.fspath(model)
    if not os.path.exists(path) and (named := re.fullmatch(r"([\w.-]+:)(.+)", path)):
        prefix, path = named.groups()  # open_clip's `local-dir:FOLDER`, or `ARCHITECTURE:CHECKPOINT`
    if os.path.isdir(path) and prefix in ("", "local-dir:"):
        of_transformers = not prefix and os.path.exists(f"{path}/config.json")
        patterns = _MODEL_FILES + (() if of_transformers else ("*.bin", "*.pth"))
        files = sorted({file for pattern in patterns for file in Path(path).glob(pattern)})
    elif os.path.isfile(path):
        files = [Path(path)]
    else:
        return {"model": os.fspath(model)}
    digest = hashlib.sha256(prefix.removeprefix("local-dir:").encode())
    for name in files:
        with name.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return {"model": prefix + os.path.abspath(path), "weights": digest.hexdigest()[:16]}


def model_name(origin: Origin) -> str:
    """Two models have the same name only when they are the same. A user's function or table counts as one."""
    name = origin.get("model") or origin.get("function") or origin["table"]
    return name + (f"@{digest}" if (digest := _digest(origin)) else "")


def same_model(one: Origin, other: Origin) -> bool:
    """A folder that was moved holds the same model."""
    return (_digest(one) or one.get("model")) == (_digest(other) or other.get("model"))


def _digest(origin: Origin) -> str | None:
    return next((origin[key] for key in ("weights", "state", "code", "content") if key in origin), None)
