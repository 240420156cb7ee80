import pickle

import pytest
import torch
from PIL import Image

from prep import Processor, RuCLIPProcessor
from tests.media import paint
from tests.text.samples import ODD, PLAIN, corpus_captions, original_ruclip_processor, ruclip_folder

SIZES = [(128, 96), (97, 131), (64, 64), (301, 40), (30, 45)]


@pytest.fixture(params=[{}, {"mean": [0.5] * 3, "std": [0.25] * 3}], ids=["clip", "own statistics"])
def folder(request, tmp_path):
    return ruclip_folder(tmp_path, **request.param)


def test_ids_and_pixels_are_the_originals(folder):
    theirs, ours = (
        original_ruclip_processor().from_pretrained(str(folder)),
        RuCLIPProcessor.from_pretrained(folder),
    )
    images = [
        Image.fromarray(paint(1, *size)).convert(mode) for size in SIZES for mode in ("RGB", "L", "RGBA")
    ]
    call = {"text": PLAIN + ODD, "images": images}
    expected = theirs(**call, return_tensors="pt", padding=True)
    for processor in (ours, pickle.loads(pickle.dumps(ours)), Processor.from_pretrained(folder)):
        torch.testing.assert_close(dict(processor(**call)), expected, rtol=0, atol=0)


def test_attributes_and_methods_are_the_originals(folder):
    arguments = str(folder / "bpe.model"), 32, 9
    theirs, ours = original_ruclip_processor()(*arguments), RuCLIPProcessor(*arguments)
    assert vars(theirs).keys() <= vars(ours).keys()
    for name in ("eos_id", "bos_id", "unk_id", "pad_id", "mean", "std", "image_size", "text_seq_length"):
        assert getattr(ours, name) == getattr(theirs, name)
    for text in PLAIN:
        assert torch.equal(ids := ours.encode_text(text), theirs.encode_text(text))
        assert ours.decode_text(ids) == theirs.decode_text(ids)
    for length in (3, 9, 20):
        assert torch.equal(
            ours.prepare_tokens(list(range(length))), theirs.prepare_tokens(list(range(length)))
        )


def test_real_captions_with_a_real_model(corpus):
    model, captions = str(corpus / "tokenizers/punctuation_30k.model"), corpus_captions(corpus, 1000)
    expected = original_ruclip_processor()(model)(text=captions)["input_ids"]
    assert torch.equal(RuCLIPProcessor(model)(text=captions)["input_ids"], expected)
