"""Granite behind the expert cache: against the limit that the disk sets, and against transformers
with accelerate's disk offload."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import GRANITE, table

from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of
from moe_jax.checkpoints.tensors import aligned_empty
from moe_jax.config import Sampling
from moe_jax.inference.engine import Engine
from moe_jax.inference.loading import load_for_engine
from moe_jax.inference.sequence import Sequence

PROMPTS = [
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists.",
    "请介绍一下长江。",
]
TOKENS = 32
BUDGETS = ("600MB", "1200MB")


def disk_speed(file):
    """Bytes a second of direct reads of one expert's size, from four threads."""
    size, descriptor = 3 << 20, os.open(file, os.O_RDONLY | os.O_DIRECT)
    starts = np.random.default_rng(0).permutation(file.stat().st_size // size).tolist()

    def read(part):
        memory = aligned_empty((size,), np.uint8, 4096)
        return sum(os.preadv(descriptor, [memory.data], start * size) for start in part)

    with ThreadPoolExecutor(4) as pool:
        start = time.perf_counter()
        total = sum(pool.map(read, [starts[i::4] for i in range(4)]))
    os.close(descriptor)
    return total / (time.perf_counter() - start)


def decode(loaded, prompts):
    """The tokens, and for each decoded one the seconds and the growth of the cache's counts."""
    engine, answers, totals = Engine(loaded.model, experts=loaded.cache), [], 0

    def now():
        return np.array(
            [
                time.perf_counter(),
                *(dataclasses.astuple(loaded.cache.counts) if loaded.cache else ()),
            ]
        )

    list(engine.run([Sequence([0], Sampling(max_tokens=2))]))
    for prompt in prompts:
        steps = engine.run([sequence := Sequence(list(prompt), Sampling(max_tokens=TOKENS + 1))])
        next(steps)
        before = now()
        list(steps)
        totals += now() - before
        answers.append(sequence.generated)
    return answers, totals / (TOKENS * len(prompts))


def offloaded_speed(folder, prompt, megabytes):
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as offload:
        options = {
            "device_map": "auto",
            "max_memory": {"cpu": f"{megabytes}MB"},
            "offload_folder": offload,
        }
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)
        with torch.inference_mode():
            output = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
            start = time.perf_counter()
            for _ in range(12):
                output = model(output.logits.argmax(-1), cache=output.cache, use_cache=True)
        return 12 / (time.perf_counter() - start)


def peak_bytes():
    flags = [
        f"--model={GRANITE}",
        "--chat",
        f"--prompt={PROMPTS[0]}",
        "--max_tokens=16",
        "--expert_memory=600MB",
    ]
    status = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    program = f"{status}; from moe_jax.cli.main import main; main()"
    output = subprocess.run(
        [sys.executable, "-c", program, "generate", *flags],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    return 1024 * int(output.split("VmHWM:")[1].split()[0])


def main():
    checkpoint = open_checkpoint(GRANITE)
    tokenizer = tokenizer_of(checkpoint)
    prompts = [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in PROMPTS]
    expected, (resident,) = decode(load_for_engine(checkpoint), prompts)
    disk, speeds = disk_speed(checkpoint.folder / "model.safetensors"), {}
    row = table(
        f"Decoding; {1 / resident:.1f} tokens/s when resident, disk at {disk / 1e9:.1f} GB/s",
        *(
            "Budget",
            "Prefetch",
            "Tokens/s",
            "Of the limit",
            "Hit rate",
            "Stall a token",
            "Read a token",
        ),
    )
    for budget in BUDGETS:
        for name, guesses in (("none", 0), ("lookahead", 1)):
            loaded = load_for_engine(checkpoint, None, budget)
            loaded.cache.guesses = guesses
            answers, (seconds, uses, hits, read, _, stall, *_) = decode(loaded, prompts)
            assert answers == expected
            if not guesses:  # Without guesses, what is read is what was missed.
                limit = max(resident, read / disk)
            speeds[budget] = 1 / seconds
            row(
                budget,
                name,
                f"{1 / seconds:.1f}",
                f"{limit / seconds:.0%}",
                f"{hits / uses:.0%}",
                f"{stall * 1e3:.0f} ms",
                f"{read / 1e6:.0f} MB",
            )

    peer = offloaded_speed(checkpoint.folder, prompts[0], 860)  # The budget and the dense weights.
    row = table("At 600MB", "Peak process memory", "transformers with disk offload", "Speed-up")
    row(f"{peak_bytes() / 1e9:.2f} GB", f"{peer:.1f} tokens/s", f"{speeds['600MB'] / peer:.1f}×")


if __name__ == "__main__":
    main()
