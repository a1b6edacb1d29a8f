"""A model of Qwen3-30B-A3B's shape in 4 bits, with less memory than it fills.

Its weights are random, with experts in Q4_K and the rest in Q8_0. Neighbouring token ids have
similar embeddings, and the text counts upwards, so that routing is about as local as Granite's.
This process takes up the machine's spare memory, and each contender runs in a child process. It
needs Linux without swap, 16 GB of memory, and 36 GB of disk in the cache.
"""

import dataclasses
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
from common import table
from llama import CACHE

from moe_jax.limits import memory_available

FILE = CACHE / "large.gguf"
LAYERS = 48
WIDTH = 2048
EXPERTS = 128
EXPERT_WIDTH = 768
VOCABULARY = 151936
PROMPT = 512
STEPS = 64
UNTIMED_STEPS = 24
SIMILARITY = 0.85  # Of neighbouring tokens' embeddings.


def write_model():
    rng = np.random.default_rng(0)
    types = gguf.GGMLQuantizationType

    def dense(out, depth, gain=1.0):
        values = gain * depth**-0.5 * rng.standard_normal((out, depth), np.float32)
        return gguf.quantize(values, types.Q8_0), types.Q8_0

    def experts(out, depth, gain=1.0):
        blocks = rng.integers(0, 256, (EXPERTS, out, depth // 256, 144), np.uint8)
        step = gain * depth**-0.5 / np.arange(16).std() / 63
        blocks[..., :4] = np.float16([step, 7.5 * step]).view(np.uint8)
        blocks[..., 4:16] = 255  # Every multiplier is 63.
        return blocks.reshape(EXPERTS, out, -1), types.Q4_K

    def ones(size):
        return np.ones(size, np.float32), types.F32

    embedding = rng.standard_normal((VOCABULARY, WIDTH), np.float32)
    for before, row in itertools.pairwise(embedding):
        row[:] = SIMILARITY * before + (1 - SIMILARITY**2) ** 0.5 * row
    tensors = {
        "token_embd": (gguf.quantize(embedding, types.Q8_0), types.Q8_0),
        "output_norm": ones(WIDTH),
        "output": dense(VOCABULARY, WIDTH),
    }
    block = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), ones(WIDTH)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), ones(128)),
        "attn_q": dense(4096, WIDTH),
        "attn_k": dense(512, WIDTH),
        "attn_v": dense(512, WIDTH),
        "attn_output": dense(WIDTH, 4096, 0.02),
        "ffn_gate_exps": experts(EXPERT_WIDTH, WIDTH),
        "ffn_up_exps": experts(EXPERT_WIDTH, WIDTH),
        "ffn_down_exps": experts(WIDTH, EXPERT_WIDTH, 0.6),
    }
    for layer in range(LAYERS):
        router = WIDTH**-0.5 * rng.standard_normal((EXPERTS, WIDTH), np.float32)
        own = block | {"ffn_gate_inp": (router, types.F32)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}

    writer = gguf.GGUFWriter(unfinished := FILE.with_suffix(".unfinished"), "qwen3moe")
    sizes = {
        "vocab_size": VOCABULARY,
        "block_count": LAYERS,
        "context_length": 32768,
        "embedding_length": WIDTH,
        "feed_forward_length": 6144,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
    }
    for key, value in sizes.items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    for name, (array, kind) in tensors.items():
        writer.add_tensor(f"{name}.weight", array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(FILE)


def timed(prefill, decode):
    """Tokens a second of both. The first half of decode only warms the cache."""
    prefill(np.arange(5000, 5000 + PROMPT))
    start = time.perf_counter()
    prefill(np.arange(PROMPT))
    times = [time.perf_counter()]
    for token in range(PROMPT, PROMPT + STEPS):
        decode(token)
        times.append(time.perf_counter())
    half = STEPS // 2
    return {"prefill": PROMPT / (times[0] - start), "decode": half / (times[-1] - times[half])}


def in_llama_cpp():
    from contenders import llama_peer

    # Repacking would copy all of the weights into memory.
    logits_for = llama_peer(FILE, repacks=False, context_tokens=1024).logits_for
    return timed(lambda ids: logits_for(ids[None], 0), lambda id: logits_for(np.array([[id]]), id))


def in_ours():
    from cache import disk_speed

    from moe_jax.checkpoints.loading import open_checkpoint
    from moe_jax.config import Sampling
    from moe_jax.inference.engine import Engine
    from moe_jax.inference.sequence import Sequence
    from moe_jax.offload.loading import load_for_engine

    model, cache = load_for_engine(open_checkpoint(FILE), expert_memory="auto")
    engine = Engine(model, experts=cache, records=True, keeps_inputs=False)
    list(engine.run([Sequence([0], Sampling(max_tokens=2))]))
    sequences = []
    counts = []

    def step():
        engine.step()
        counts.append(dataclasses.replace(cache.counts))

    def prefill(tokens):
        for earlier in sequences:
            engine.finish(earlier, "stop")
        sequences.append(Sequence(tokens.tolist(), Sampling(max_tokens=2 * STEPS)))
        sequences[-1].records_experts = True
        engine.add(sequences[-1])
        step()

    def decode(token):
        sequences[-1].tokens[-1] = token
        step()

    speeds = timed(prefill, decode)
    cache.predictor = None  # Without guesses, what is read is what was missed.
    for token in range(PROMPT + STEPS, PROMPT + STEPS + UNTIMED_STEPS):
        decode(token)
    first, last = counts[-1 - UNTIMED_STEPS], counts[-1]
    experts = np.array(sequences[-1].experts)
    file = cache.files.places[0][0].file
    return speeds | {
        "overlap": (experts[1:, :, :, None] == experts[:-1, :, None]).any(-1).mean(),
        "prefill_reads": (counts[1].bytes_read - counts[0].bytes_read) / file.stat().st_size,
        "read": (last.bytes_read - first.bytes_read) / UNTIMED_STEPS,
        "disk": max(disk_speed(file) for _ in range(3)),
        "peak": 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]),
    }


def with_free_memory(free, contender):
    with FILE.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    ballast = np.ones(max(0, int(memory_available() - free)), np.uint8)
    command = [sys.executable, __file__, contender.__name__]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    del ballast
    return json.loads(output)


def main():
    if not FILE.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write_model()
    size = FILE.stat().st_size
    columns = "Prefill", "Decode", "Missed a token", "Of the disk's limit", "Peak memory"
    row = table(f"Tokens a second for {size / 1e9:.1f} GB", "Free memory", "Engine", *columns)
    for free in (8e9, size / 1.3):
        own = with_free_memory(free, in_ours)
        speeds = f"{own['prefill']:.1f}", f"{own['decode']:.2f}"
        limit = f"{own['decode'] * own['read'] / own['disk']:.0%} of {own['disk'] / 1e9:.1f} GB/s"
        costs = f"{own['read'] / 1e6:.0f} MB", limit, f"{own['peak'] / 1e9:.1f} GB"
        row(f"{free / 1e9:.1f} GB", "moe-jax", *speeds, *costs)
    peer = with_free_memory(size / 1.3, in_llama_cpp)
    row(
        f"{size / 1.3e9:.1f} GB",
        "llama.cpp",
        f"{peer['prefill']:.1f}",
        f"{peer['decode']:.2f}",
        "",
        "",
        "",
    )
    print(f"\nA token has {own['overlap']:.0%} of the last one's experts.")
    print(f"A prompt read {own['prefill_reads']:.2f} times the size of all experts.")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]]()))
    else:
        main()
