"""Build shards from Python and read a batch back: `python scripts/example_build.py SOURCE OUT`."""

import sys

import prep

source, out = sys.argv[1:]
result = prep.build_dataset(source, out, frames=8, sampling="cheapest", shuffle=0, progress=True)
print(f"Built {result.built} samples in {result.seconds:.1f} s; rejected: {result.dataset.counts.reasons}")

batch = next(iter(prep.Loader(out, batch_size=2, evaluate=True)))
print(list(batch["pixel_values"].shape), prep.Processor.from_pretrained(out).decode_text(batch["input_ids"]))
