"""Train X-CLIP with the Trainer on stored clips and images, kill it, resume it, and serve what it saved."""

import csv
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import av
import torch
import transformers
from shapes import make_clips
from torchvision.transforms import v2

import prep

FRAMES, CROP, SCALE, CONTEXT = 4, 48, (0.5, 1.0), 12
STEPS, SAVE_EVERY, KILL_AT = 14, 6, 8  # An epoch has 4 steps, so the run resumes in the middle of the second.


def build(folder: Path) -> None:
    settings = {"resize": "keep", "size": 56, "context_length": CONTEXT, "workers": 1}
    videos = make_clips(folder / "media", 12, side=96)
    prep.build_dataset(videos, folder / "clips", storage="mp4", **settings)
    for name, caption in list(csv.reader(videos.read_text().splitlines()))[1:]:
        with av.open(videos.with_name(name)) as video:
            (picture := folder / "pictures" / name).parent.mkdir(exist_ok=True)
            next(video.decode()).to_image().save(picture.with_suffix(".png"))
        picture.with_suffix(".txt").write_text(caption.partition(" moves")[0])
    prep.build_dataset(folder / "pictures", folder / "images", **settings)


def tiny_xclip(vocab_size: int) -> transformers.XCLIPModel:
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"vocab_size": vocab_size, "max_position_embeddings": CONTEXT}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    vision = small | {f"mit_{key}": value for key, value in small.items()}
    vision |= {"image_size": CROP, "patch_size": 16, "num_frames": FRAMES, "attention_dropout": 0.1}
    config = transformers.XCLIPConfig(
        text_config=text, vision_config=vision, projection_dim=32, prompt_layers=1
    )
    return transformers.XCLIPModel(config)


class PowerCut(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == KILL_AT:
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder: Path, run: str, *callbacks: transformers.TrainerCallback) -> list[float]:
    """Goes on from the run's last checkpoint if it has one, and gives the loss of every step."""
    dataset = prep.Dataset(
        {folder / "clips": 3, folder / "images": 1},
        frames=FRAMES,
        crop=CROP,
        scale=SCALE,
        transform=v2.ColorJitter(brightness=0.3),
    )
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        folder / run,
        per_device_train_batch_size=6,
        max_steps=STEPS,
        learning_rate=1e-3,
        save_steps=SAVE_EVERY,
        logging_steps=1,
        use_cpu=True,  # A GPU's kernels need not repeat their own sums to the last bit.
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        tiny_xclip(dataset.processor.vocab_size),
        arguments,
        train_dataset=dataset,
        data_collator=lambda items: prep.collate(items) | {"return_loss": True},
        processing_class=dataset.processor,  # The Trainer saves it with every checkpoint.
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=any((folder / run).glob("checkpoint-*")))
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def serve(folder: Path, run: str) -> float:
    """The least PSNR between a source video through the saved processor and its clip through the loader."""
    processor = transformers.AutoProcessor.from_pretrained(folder / run, trust_remote_code=True)
    model = transformers.XCLIPModel.from_pretrained(folder / run)
    options = {"evaluate": True, "frames": FRAMES, "crop": CROP, "scale": SCALE}
    [batch] = prep.Loader(folder / "clips", batch_size=12, columns=["source", "caption"], **options)
    inputs = processor(text=batch["caption"], videos=[folder / "media" / name for name in batch["source"]])
    assert torch.equal(inputs["input_ids"], batch["input_ids"])
    print(f"The saved model scores {list(model(**inputs).logits_per_video.shape)} videos and captions.")
    errors = (inputs["pixel_values"] - batch["pixel_values"]) * torch.tensor(processor.recipe.std).view(
        3, 1, 1
    )
    return -10 * errors.square().flatten(1).mean(1).max().log10().item()


def main(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    build(folder)
    doomed = multiprocessing.get_context("fork").Process(target=train, args=(folder, "killed", PowerCut()))
    doomed.start()
    doomed.join()
    left = [checkpoint.name for checkpoint in (folder / "killed").glob("checkpoint-*")]
    print(f"Killed by {signal.Signals(-doomed.exitcode).name} at step {KILL_AT}, leaving {', '.join(left)}")
    print("Losses, resumed:", *train(folder, "killed"))
    print("Losses, unbroken:", *train(folder, "unbroken"))
    print(f"PSNR of the served pixels to the stored ones, in dB: {serve(folder, 'killed'):.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
