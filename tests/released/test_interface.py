"""Programs and scripts that were written against the release keep working."""

import json
from pathlib import Path

import prep
from tests.released.interface import listing
from tests.released.usage import SMALL, keys

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())
# CHANGELOG.md has the upgrade step for each.
CHANGED = {
    f"`prep {verb}` takes --precision as float32 by default" for verb in ("caption", "embed", "eval", "score")
}


def test_every_released_name_argument_and_flag_is_kept(released, tmp_path):
    keywords = RELEASED["keywords of build_dataset"] | SMALL | {"tokenizer": released / "tokenizer"}
    result = prep.build_dataset(released / "media/clips.csv", tmp_path / "out", **keywords)
    assert keys(tmp_path / "out") == keys(released / "jpeg-uniform")

    today = listing(released, result)
    assert sorted(set(RELEASED["facts"]) - set(today["facts"]) - CHANGED) == []
    newly_required = [
        f"{owner} requires {name}"
        for owner, names in RELEASED["required"].items()
        for name in today["required"][owner]
        if name not in names
    ]
    assert newly_required == []
