"""Tiny random models of the real classes, which need no network, and transformers' own results with them."""

from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
import transformers as hf
from PIL import Image
from torch.nn.functional import normalize

_PHRASES = "a video of the red green blue dog cat boat runs sleeps sinks describe frame from 0 00 01 02 03"
WORDS = _PHRASES.split()
_SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _SMALL | {"image_size": 32, "patch_size": 8}
_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_TEXT = _SMALL | _IDS | {"vocab_size": 64, "max_position_embeddings": 12}
_CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_MARKS = ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]


def save_model(kind, folder, seed=0):
    torch.manual_seed(seed)
    model, *others = _MAKERS[kind]()
    for weights in model.parameters():
        if weights.ndim > 1:  # As they start, the models give nearly the same vector for every input.
            torch.nn.init.normal_(weights, std=0.3)
    for part in (model, *others):
        part.save_pretrained(folder)
    return folder


def _tokenizer(template="<s> $A </s>", **options):
    vocabulary = {word: at for at, word in enumerate(["<pad>", "<unk>", "<s>", "</s>", *_MARKS, *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(_MARKS)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, None, [("<s>", 2), ("</s>", 3)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", **options
    )


def _clip():
    config = hf.CLIPConfig(text_config=_TEXT, vision_config=_VISION, projection_dim=8)
    return hf.CLIPModel(config), _tokenizer(), hf.CLIPImageProcessor(**_CROP)


def _siglip():
    model = hf.SiglipModel(hf.SiglipConfig(text_config=_TEXT, vision_config=_VISION))
    images = hf.SiglipImageProcessor(size=_CROP["crop_size"])
    return model, _tokenizer("$A </s>", model_input_names=["input_ids"]), images


def _xclip():
    frames = {
        "num_frames": 2,
        "mit_hidden_size": 16,
        "mit_intermediate_size": 16,
        "mit_num_attention_heads": 2,
    }
    config = hf.XCLIPConfig(
        text_config=_TEXT, vision_config=_VISION | frames, projection_dim=16, prompt_alpha=1.0
    )
    return hf.XCLIPModel(config), _tokenizer(), hf.CLIPImageProcessor(**_CROP)


def _dinov2():
    images = hf.BitImageProcessor(**_CROP | {"size": {"shortest_edge": 37}})
    return hf.Dinov2Model(hf.Dinov2Config(**_VISION)), images


def _bert():
    return hf.BertModel(hf.BertConfig(**_TEXT)), _tokenizer()


def _smolvlm():
    size = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    template = hf.models.smolvlm.processing_smolvlm.DEFAULT_CHAT_TEMPLATE
    parts = hf.SmolVLMImageProcessor(**size), _tokenizer("$A"), hf.SmolVLMVideoProcessor(**size)
    text = _TEXT | {"model_type": "llama", "max_position_embeddings": 256, "vocab_size": 9 + len(WORDS)}
    config = hf.SmolVLMConfig(text_config=text, vision_config=_VISION, image_token_id=4, pad_token_id=0)
    return hf.SmolVLMForConditionalGeneration(config), hf.SmolVLMProcessor(*parts, 4, template)


_MAKERS = {
    "clip": _clip,
    "siglip": _siglip,
    "xclip": _xclip,
    "dinov2": _dinov2,
    "bert": _bert,
    "smolvlm": _smolvlm,
}


@cache
def _theirs(folder):
    return hf.AutoModel.from_pretrained(folder), hf.AutoImageProcessor.from_pretrained(folder, backend="pil")


@torch.no_grad()
def their_results(folder, clips, texts=("a",)):
    """Each clip's embedding, and the cosines `[clips, texts]`, by the model's own `forward`."""
    (model, images), vectors, cosines = _theirs(folder), [], []
    if (kind := model.config.model_type) != "dinov2":
        options = {"padding": "max_length", "max_length": 12, "return_tensors": "pt"}
        words = hf.AutoTokenizer.from_pretrained(folder)(list(texts), **options)
    for clip in clips:
        pixels = images(list(map(Image.fromarray, clip)), return_tensors="pt").pixel_values
        if kind == "dinov2":
            vectors.append(normalize(normalize(model(pixels).pooler_output).mean(0), dim=0))
        elif kind == "xclip":  # It takes two frames: the middle of each half.
            output = model(**words, pixel_values=pixels[None, [len(clip) // 4, 3 * len(clip) // 4]])
            vectors.append(output.video_embeds[0])
            cosines.append(output.logits_per_video[0] / model.logit_scale.exp())
        else:
            output = model(**words, pixel_values=pixels)
            vectors.append(normalize(output.image_embeds.mean(0), dim=0))
            cosines.append(output.text_embeds @ vectors[-1])
    return torch.stack(vectors).numpy(), torch.stack(cosines).numpy() if cosines else None


def stored(out, name):
    """An annotation's columns, read by pyarrow alone."""
    files = sorted((out / "annotations" / name).glob("*.parquet"))
    return pa.concat_tables(map(pq.read_table, files), promote_options="permissive").to_pydict()
