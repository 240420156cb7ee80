import json
import shutil

import pytest

import prep
from prep import UsageError, build_dataset
from prep.curate.select import select_dataset
from tests.built import write_manifest
from tests.curate.planted import TINY, kept

A, B = "000000005_0000", "000000001_0000"


@pytest.mark.parametrize(
    "text",
    [
        f"My picks,\n,\nnote,KEY\na,{A}\n,\nb, {B}\n",
        f"key\n{A}\n{B}\n",
        f'\n"{A}"\n"{B}"\n',
        json.dumps([{"key": A, "mixed": 1}, {"key": B, "mixed": "b"}]),
        f'{{"key": "{A}"}}\n{{"key": "{B}"}}\n',
    ],
)
def test_keys_come_from_any_table(text, data, tmp_path):
    (tmp_path / "keys").write_text(text)
    assert kept(data, keys=tmp_path / "keys") == [1, 5]


def test_a_line_that_is_no_key_is_named(data, tmp_path):
    (tmp_path / "keys").write_bytes(f"{A}\n\ncaf\xe9\n".encode("latin-1"))
    with pytest.raises(UsageError, match=r"keys, row 3: 'caf\?' is not a key"):
        kept(data, keys=tmp_path / "keys")


def test_keys_come_from_a_dataset_of_the_same_build(data, tmp_path):
    select_dataset(data, tmp_path / "few", keys=[A, B])
    assert kept(data, keys=tmp_path / "few") == kept(data, keys=prep.open(tmp_path / "few")) == [1, 5]


def test_a_dataset_whose_keys_mean_other_media_is_refused(pictures, tmp_path):
    for name, picture in {"one": "0.png", "two": "1.png"}.items():
        (folder := tmp_path / name).mkdir()
        shutil.copy(pictures / picture, folder / "a.png")
        build_dataset(write_manifest(folder / "m.csv", [("a.png", "words")]), folder / "out", **TINY)
    with pytest.raises(UsageError, match="000000000_0000 is another sample"):
        kept(tmp_path / "one/out", keys=tmp_path / "two/out")
