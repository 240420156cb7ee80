"""Where the recipes and tokenizers that ship with the package are."""

from pathlib import Path
from typing import Literal


def bundled(kind: Literal["configs", "tokenizers"]) -> Path:
    """A wheel carries the data folders inside the package; a checkout has them beside it."""
    package = Path(__file__).parent
    return package / kind if (package / kind).is_dir() else package.parent / kind
