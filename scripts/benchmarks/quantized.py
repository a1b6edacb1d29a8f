"""Granite in int4 and int8, and in llama.cpp's own files, against a llama.cpp for this processor.

Arguments choose among its parts. It keeps 11 GB of GGUF files in the cache.
"""

import sys
import time
from pydoc_data.topics import topics

import gguf
import jax
import numpy as np
from common import GRANITE, table
from contenders import llama_peer, ours, speeds_in_turns
from llama import as_gguf

from moe_jax import load
from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of
from moe_jax.data.windows import read_windows, text_config
from moe_jax.inference.comparison import outputs_for
from moe_jax.kernels.conversion import converted
from moe_jax.offload.loading import Loaded
from moe_jax.quantization import is_quantized
from moe_jax.trees import count_bytes, named_leaves

KINDS = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "iq4_nl", "iq4_xs", "mxfp4_moe")
CASES = {  # Sequences, prompt tokens, tokens decoded.
    "Decode, one sequence": (1, 32, 48),
    "Decode, batch of 8": (8, 32, 24),
    "Decode, one sequence after 4,096 tokens": (1, 4096, 32),
    "Prefill, 16 tokens": (1, 16, 0),
    "Prefill, 512 tokens": (1, 512, 0),
}
CHECKPOINT = open_checkpoint(GRANITE)
TOKENIZER = tokenizer_of(CHECKPOINT)


def file_of(kind):
    return as_gguf(CHECKPOINT.folder, kind)


def files():
    """Every weight but those whose rows llama.cpp reorders equals what `gguf` dequantises."""
    row = table("llama.cpp's files", "File", "MB", "In memory, MB", "Seconds to load", "Formats")
    for kind in KINDS:
        path = file_of(kind)
        start = time.perf_counter()
        model = jax.block_until_ready(load(path))
        seconds = time.perf_counter() - start
        checkpoint = open_checkpoint(path)
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        weights = {name: own for name, own in named_leaves(model).items() if is_quantized(own)}
        for name, weight in weights.items():
            if not (stored := checkpoint.tensors_of(name)[0]).rows:
                tensor = tensors[stored.name]
                expected = gguf.dequantize(tensor.data, tensor.tensor_type)
                assert np.array_equal(converted(weight, np.float32), expected), name
        sizes = (f"{size / 1e6:,.0f}" for size in (path.stat().st_size, count_bytes(model)))
        formats = sorted({weight.dtype.name for weight in weights.values()})
        row(kind, *sizes, f"{seconds:.1f}", ", ".join(formats))


def accuracy():
    windows = [window.tokens for window in read_windows(text_config(""), TOKENIZER, 512, 4096)]
    bounds = np.cumsum([len(window) - 1 for window in windows])[:-1]

    def in_ours(model):
        outputs = outputs_for(Loaded(model), windows)
        logits = [np.asarray(outputs.logits(own[None])) for own in np.split(outputs.hidden, bounds)]
        return count_bytes(model), logits

    def in_llama(kind):
        run = llama_peer(file_of(kind))
        logits = [run.logits_for(window[None, :-1], 0, True).copy() for window in windows]
        return file_of(kind).stat().st_size, logits

    contenders = {
        "bfloat16": lambda: in_ours(load(GRANITE)),
        "int8": lambda: in_ours(load(GRANITE, "int8")),
        "int4": lambda: in_ours(load(GRANITE, "int4")),
        "Q4_K_M in moe-jax": lambda: in_ours(load(file_of("q4_k_m"))),
        "Q4_K_M in llama.cpp": lambda: in_llama("q4_k_m"),
        "Q4_0 in llama.cpp": lambda: in_llama("q4_0"),
    }
    row = table(
        "On 4,096 tokens of Python's library and manual", "Weights", "MB", "Perplexity", "KL"
    )
    targets = np.concatenate([window[1:] for window in windows])
    reference = None
    for name, measure in contenders.items():
        size, logits = measure()
        log_probs = jax.nn.log_softmax(np.concatenate(logits))
        reference = log_probs if reference is None else reference
        perplexity = np.exp(-log_probs[np.arange(len(targets)), targets].mean())
        kl = (np.exp(reference) * (reference - log_probs)).sum(1).mean()
        row(name, f"{size / 1e6:,.0f}", f"{perplexity:.3f}", f"{kl:.4f}")


def speed():
    contenders = {
        "int4": ours(load(GRANITE, "int4")),
        "int8": ours(load(GRANITE, "int8")),
        "Q4_K_M": ours(load(file_of("q4_k_m"))),
        "llama.cpp Q4_K_M": llama_peer(file_of("q4_k_m")),
        "llama.cpp Q4_0": llama_peer(file_of("q4_0")),
    }
    text = np.array(TOKENIZER.encode_prompt("".join(topics.values())))
    rng = np.random.default_rng(0)
    for run in contenders.values():  # Compiles the shapes of decode.
        list(run(text[:8].reshape(1, 8), 2))
        list(run(text[:64].reshape(8, 8), 2))
    row = table("Tokens a second", "Case", *contenders)
    for name, case in CASES.items():
        speeds = speeds_in_turns(contenders, text, case, rng)
        row(name, *(f"{own:.1f}" for own in speeds.values()))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("files", "accuracy", "speed"):
        globals()[part]()
