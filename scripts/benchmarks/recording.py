"""What it costs to record the routing trace, beside scoring the same text without."""

import tempfile
from pathlib import Path

import jax
from common import GRANITE, interleaved, table
from flax import nnx

import moe_jax
from moe_jax.analysis.recording import record
from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of
from moe_jax.config import DataConfig
from moe_jax.data.windows import read_windows
from moe_jax.inference.evaluation import scored, scoring_engine, summarise
from moe_jax.offload.loading import Loaded


def small_model():
    config = moe_jax.Config()
    return jax.jit(lambda: moe_jax.Transformer(config.model, config.moe, rngs=nnx.Rngs(0)))()


def measure(source, length, tokens, folder):
    model = source if isinstance(source, moe_jax.Transformer) else moe_jax.load(source)
    windows = list(
        read_windows(DataConfig(), tokenizer_of(open_checkpoint(source)), length, tokens)
    )
    contenders = {
        "plain": lambda: summarise(scored(scoring_engine(Loaded(model), length), windows)),
        "recorded": lambda: record(Loaded(model), windows, length, folder / "trace.parquet"),
    }
    seconds = interleaved(contenders, 5)
    return f"{tokens / seconds['plain']:,.0f}", f"{seconds['recorded'] / seconds['plain'] - 1:+.1%}"


if __name__ == "__main__":
    row = table("Recording a trace", "Model", "Tokens scored a second", "Time added")
    with tempfile.TemporaryDirectory() as folder:
        row("The quick start's", *measure(small_model(), 128, 50_000, Path(folder)))
        row("Granite", *measure(GRANITE, 511, 1022, Path(folder)))
