import torch
import transformers

from prep import Loader, Processor, build_dataset
from tests.built import samples
from tests.references import ffmpeg_frames
from tests.text.samples import XCLIP


@torch.inference_mode()
def test_xclip_sees_in_our_shards_what_it_sees_after_its_own_preprocessing(corpus, tmp_path):
    build_dataset(corpus / "clips.csv", tmp_path, "xclip")
    model, theirs = (
        transformers.XCLIPModel.from_pretrained(XCLIP),
        transformers.AutoImageProcessor.from_pretrained(XCLIP),
    )
    built, cosines = {sample["key"]: sample for sample in samples(tmp_path)}, []
    for batch in Loader(tmp_path, batch_size=1, evaluate=True):
        sample = built[batch["keys"][0]]
        frames = ffmpeg_frames(corpus / sample["source"], sample["frame_indices"], "scale=iw*sar:ih")
        pixels = torch.cat([batch["pixel_values"], theirs(frames, return_tensors="pt")["pixel_values"]])
        embeddings = model(input_ids=batch["input_ids"], pixel_values=pixels).video_embeds
        cosines.append(float(torch.cosine_similarity(*embeddings, dim=0)))
    assert len(cosines) == 23
    assert sum(cosines) / 23 >= 0.99

    inputs = Processor.from_pretrained(XCLIP)(["a dog in snow", "yoga"], videos=corpus / "clips/snow_dog.mp4")
    assert inputs.keys() == {"input_ids", "attention_mask", "pixel_values"}
    assert model(**inputs).logits_per_video.argmax() == 0
