"""What each sampling mode and storage does to X-CLIP. Needs `clips.csv` beside the folder of clips."""

import torch
import transformers

import prep
from benchmarks.harness import Bench

MODEL = "microsoft/xclip-base-patch32"
MODES = {"uniform": {}, "fps": {"fps": 4}, "random": {}, "cheapest": {}, "keyframes": {}}


@torch.inference_mode()
def run(bench: Bench) -> None:
    model, reference = transformers.XCLIPModel.from_pretrained(MODEL), None
    print("\n| Sampling | Storage | Mean cosine to the first row | Text-to-video R@1 | AUC |")
    print("|---|---|--:|--:|--:|")
    for sampling, settings in MODES.items():
        for storage in ("uint8", "float16", "jpeg"):
            out = bench.scratch / f"{sampling}-{storage}"
            prep.build_dataset(
                bench.clips.parent / "clips.csv", out, "xclip", sampling=sampling, storage=storage, **settings
            )
            [batch] = prep.Loader(out, batch_size=100, evaluate=True)
            result = model(input_ids=batch["input_ids"], pixel_values=batch["pixel_values"])
            reference = result.video_embeds if reference is None else reference
            cosine, count = torch.cosine_similarity(result.video_embeds, reference).mean(), len(reference)
            hits = (result.logits_per_text.argmax(dim=1) == torch.arange(count)).sum()
            own = torch.eye(count, dtype=torch.bool)
            auc = (result.logits_per_text[own][:, None] > result.logits_per_text[~own]).float().mean()
            print(f"| {sampling} | {storage} | {cosine:.3f} | {hits}/{count} | {auc:.3f} |", flush=True)
