import json

import pytest
import torch
import transformers

from prep import Processor, RuCLIPProcessor, UsageError
from tests.text.samples import PLAIN, original_ruclip_processor, ruclip_folder, xclip_folder

SETTINGS = {"size": 32, "frames": 3, "context_length": 12, "mean": (0.1, 0.2, 0.3)}


def settings(folder):
    return Processor.from_pretrained(folder).recipe.model_dump(include=set(SETTINGS))


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("tokenizer", [lambda: "english", xclip_folder], ids=["bpe.model", "tokenizer.json"])
def test_a_model_and_a_processor_share_a_folder(tmp_path, tokenizer, model_first):
    processor, config = Processor.from_pretrained(tokenizer(), **SETTINGS), transformers.CLIPConfig()
    config.save_pretrained(tmp_path / "alone")
    for one in (config, processor) if model_first else (processor, config):
        one.save_pretrained(tmp_path / "both")
    assert (tmp_path / "both/config.json").read_bytes() == (tmp_path / "alone/config.json").read_bytes()
    assert settings(tmp_path / "both") == SETTINGS
    torch.testing.assert_close(Processor.from_pretrained(tmp_path / "both")(PLAIN), processor(PLAIN))


def test_a_processor_of_transformers_own_in_the_folder_stays_the_default(tmp_path):
    theirs = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(), transformers.AutoTokenizer.from_pretrained(xclip_folder())
    )
    theirs.save_pretrained(tmp_path)
    before = json.loads((tmp_path / "processor_config.json").read_text())
    Processor.from_pretrained(tmp_path, size=32).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "processor_config.json").read_text()).items() > before.items()
    assert isinstance(transformers.AutoProcessor.from_pretrained(tmp_path), transformers.CLIPProcessor)


def test_a_ruclip_models_config_is_left_as_it_is(tmp_path):
    before = (ruclip_folder(tmp_path) / "config.json").read_bytes()
    Processor.from_pretrained(tmp_path, **SETTINGS).save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_bytes() == before
    assert settings(tmp_path) == SETTINGS
    assert RuCLIPProcessor.from_pretrained(tmp_path).image_size == 32


def test_ruclip_reads_a_saved_processor_and_saving_again_replaces_it(tmp_path):
    Processor().save_pretrained(tmp_path)
    (ours := Processor.from_pretrained("english", **SETTINGS)).save_pretrained(tmp_path)
    theirs = original_ruclip_processor().from_pretrained(str(tmp_path))
    assert (theirs.image_size, theirs.mean) == (32, [0.1, 0.2, 0.3])
    assert torch.equal(theirs(text=PLAIN)["input_ids"], ours(PLAIN)["input_ids"])


@pytest.mark.parametrize("models_keys", [{}, {"model_type": "clip", "projection_dim": 512}])
def test_settings_that_stand_in_config_json_alone_load(tmp_path, models_keys):
    """Version 0.1.0 saves a processor this way, among the keys of any model that is there."""
    Processor().save_pretrained(tmp_path)
    (tmp_path / "prep_config.json").unlink()
    saved = {"image_resolution": 32, "context_length": 12, "mean": [0.1, 0.2, 0.3], "recipe": {"frames": 3}}
    (tmp_path / "config.json").write_text(json.dumps(models_keys | saved))
    assert settings(tmp_path) == SETTINGS


def test_a_context_length_past_the_limit_is_refused(tmp_path):
    refused = pytest.raises(UsageError, match=r"context_length is 1000000000: .*65536")
    with refused:
        Processor.from_pretrained("english", context_length=10**9)
    with refused:
        Processor.from_pretrained(ruclip_folder(tmp_path, context_length=10**9))
    processor = RuCLIPProcessor(tmp_path / "bpe.model")
    processor.text_seq_length = 9
    assert processor.encode_text("a dog").shape == (9,)
    processor.text_seq_length = 10**9
    with refused:
        processor.encode_text("a dog")
