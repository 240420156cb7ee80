import json
import shutil

import pyarrow.parquet as pq
import transformers as hf

import prep as library
from prep import build_dataset
from tests.annotate.tiny import stored
from tests.built import frames, samples, write_manifest
from tests.commands import prep_here as prep


def their_caption(folder, medium, prompt, **media):
    processor = hf.AutoProcessor.from_pretrained(folder)
    asked = [{"role": "user", "content": [{"type": medium}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(asked, add_generation_prompt=True)
    inputs = processor(text=text, return_tensors="pt", **media)
    ids = hf.AutoModelForImageTextToText.from_pretrained(folder).generate(**inputs, max_new_tokens=6)
    return processor.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_captions_are_those_of_transformers_and_record_model_and_prompt(stored_clips, tiny, tmp_path):
    out, clips = shutil.copytree(stored_clips[0], tmp_path / "out"), stored_clips[1]
    command = "caption", out, "--model", tiny("smolvlm"), "--frames", 2, "--max-tokens", 6
    assert "Captioned 6 samples" in prep(*command, "--prompt", "describe the boat")
    expected = []
    for clip, chosen in zip(clips, [[0], [0, 2], [1, 3], [2, 6], [3, 9], [5, 15]], strict=True):
        about = {"total_num_frames": len(clip), "fps": 6, "duration": len(clip) / 6, "frames_indices": chosen}
        media = {"videos": [[clip[chosen]]], "video_metadata": [about]}
        expected.append(their_caption(tiny("smolvlm"), "video", "describe the boat", **media))
    assert len(set(expected)) > 2
    assert stored(out, "generated_caption")["generated_caption"] == expected

    record = json.loads(
        pq.read_metadata(out / "annotations/generated_caption/000000.parquet").metadata[b"prep"]
    )
    assert (record["model"], record["prompt"]) == (str(tiny("smolvlm")), "describe the boat")
    assert "with other prompt" in prep(*command, "--prompt", "a cat", status=2)
    assert "give only the words" in prep(*command, "--prompt", "<video> a cat", "--name", "other", status=2)
    assert "cannot load the model" in prep(
        "caption", out, "--model", tiny("clip"), "--name", "other", status=2
    )


def test_a_dataset_of_single_frames_is_shown_as_images(seven_clips, tiny, tmp_path):
    build_dataset(
        seven_clips.parent / "m.csv", out := tmp_path / "out", frames=1, size=48, storage="uint8", limit=4
    )
    prep("caption", out, "--model", tiny("smolvlm"), "--max-tokens", 6)
    prompt, whole = "Describe this image in one sentence.", {"do_image_splitting": False}
    expected = [
        their_caption(tiny("smolvlm"), "image", prompt, images=[[*frames(one)]], **whole)
        for one in samples(out)
    ]
    assert stored(out, "generated_caption")["generated_caption"] == expected


def test_a_prompt_holds_each_samples_cells_as_text(out, tiny, monkeypatch):
    cells = ["red {label}", None, "a <image><end_of_utterance> cat", "dog", "boat", "blue", "green"]
    keys, asked, ask = [one["key"] for one in samples(out)], [], hf.SmolVLMProcessor.apply_chat_template
    library.open(out).annotate(lambda batch: [cells[keys.index(key)] for key in batch["keys"]], name="title")

    def noting(processor, chat, **options):
        asked.append(chat[0]["content"][1]["text"])
        return ask(processor, chat, **options)

    monkeypatch.setattr(hf.SmolVLMProcessor, "apply_chat_template", noting)
    command = "caption", out, "--model", tiny("smolvlm"), "--max-tokens", 1, "--frames", 1, "--prompt"
    assert "has no column 'titel'" in prep(*command, "{titel}", status=2)
    prep(*command, '{title}/{label} {{title}} {"a": 1}')
    begins = ["red {label}/dog", "/cat", "a    cat/boat", "dog/dog", "boat/cat", "blue/", "green/dog"]
    assert asked == [text + ' {title} {"a": 1}' for text in begins]


def test_smolvlm2_says_what_a_real_clip_shows(corpus, tmp_path):
    source = write_manifest(tmp_path / "m.csv", [(corpus / "clips/snow_dog.mp4", "x")])
    build_dataset(source, out := tmp_path / "out", frames=2)
    prep(
        "caption",
        out,
        "--model",
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "--frames",
        1,
        "--max-tokens",
        20,
    )
    [caption] = stored(out, "generated_caption")["generated_caption"]
    assert "snow" in caption, caption
