"""What each way of compressing costs: for Granite, and for a dense model upcycled and trained."""

import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from common import GRANITE, table

from moe_jax.analysis.compression import METHODS, calibrate
from moe_jax.checkpoints.loading import open_checkpoint, read_model, tokenizer_of
from moe_jax.config import DataConfig
from moe_jax.data.windows import hold_out_quarter, read_windows
from moe_jax.training import train
from moe_jax.workflows.compress import score, shrink

LENGTH = 511
TOKENS = 12_000
TRAINING_CHARS = 200_000  # The end of the manual, which is not scored.
UPCYCLING = {
    "init_from": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "moe.num_experts": 4,
    "steps": 30,
    "eval_batches": 1,
    "data.batch_size": 2,
    "data.seq_len": 256,
    "optimizer.learning_rate": 3e-4,
}


def measure(source, keep, text):
    checkpoint = open_checkpoint(source)
    model = read_model(checkpoint)
    data = DataConfig(path=str(text))
    fitted, held_out = hold_out_quarter(
        read_windows(data, tokenizer_of(checkpoint), LENGTH, TOKENS)
    )
    calibration = calibrate(model, fitted, LENGTH)
    before = score(model, held_out).overall.perplexity
    yield f"{before:.2f}"
    for method in METHODS:
        start = time.perf_counter()
        small = shrink(model, calibration, keep, method)[0]
        seconds = time.perf_counter() - start
        yield f"{score(small, held_out).overall.perplexity / before - 1:+,.1%} ({seconds:.0f} s)"


if __name__ == "__main__":
    row = table("Held-out perplexity, and each method's own time", "Model", "Before", *METHODS)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "manual.txt")
        run = Path(folder, "run")
        manual = "\n".join(dict.fromkeys(topics.values()))
        text.write_text(manual[:-TRAINING_CHARS])
        row("Granite, 32 to 24", *measure(GRANITE, 24, text))
        rest = Path(folder, "rest.txt")
        rest.write_text(manual[-TRAINING_CHARS:])
        train(UPCYCLING | {"data.path": str(rest)}, run)
        row("SmolLM2-135M upcycled, 4 to 2", *measure(run, 2, text))
