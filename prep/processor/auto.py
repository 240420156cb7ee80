"""The files through which transformers' `AutoProcessor` finds a saved processor."""

import json

from prep.text.folder import Folder
from prep.text.settings import PREPROCESSOR_FILE, PROCESSOR_FILE

# transformers takes a class of another package only from code in the folder, under `trust_remote_code`.
_MODULE, _CLASS = "processing_prep", "PrepProcessor"
_CODE = f'''"""With prep installed, AutoProcessor loads this folder under trust_remote_code=True."""

from prep import Processor as {_CLASS}
'''


def auto_files(folder: Folder) -> dict[str, bytes]:
    """A processor of transformers' own that is in the folder keeps its settings, and stays the default."""
    config = folder.read_json(PROCESSOR_FILE) or {}
    config["auto_map"] = {"AutoProcessor": f"{_MODULE}.{_CLASS}"} | (config.get("auto_map") or {})
    if folder.read(PREPROCESSOR_FILE) is None:
        config.setdefault("processor_class", _CLASS)
    return {f"{_MODULE}.py": _CODE.encode(), PROCESSOR_FILE: (json.dumps(config, indent=2) + "\n").encode()}
