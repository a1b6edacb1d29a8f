"""Granite on CPU, against transformers and a llama.cpp compiled for this processor.

It downloads 2.7 GB, and keeps a copy in llama.cpp's format in the cache.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from common import GRANITE, table
from contenders import llama_peer, ours, speeds_in_turns, transformers_peer
from llama import as_gguf
from transformers import AutoModelForCausalLM

from moe_jax import Generator
from moe_jax.data.chat import Chat

CASES = {  # Sequences, prompt tokens, tokens decoded.
    "Decode, one sequence": (1, 32, 48),
    "Decode, batch of 8": (8, 32, 24),
    "Decode, one sequence after 2,048 tokens": (1, 2048, 24),
    "Prefill, 512 tokens": (1, 512, 0),
}


def seconds_to_first_token(environment):
    command = [
        sys.executable,
        "-m",
        "moe_jax",
        "generate",
        f"--model={GRANITE}",
        "--prompt=Once upon a",
    ]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as child:
        assert child.stdout.read(1)
        child.kill()
        return time.perf_counter() - start


def main():
    generator = Generator(GRANITE)
    folder = generator.checkpoint.folder
    contenders = {
        "bfloat16": ours(generator.model),
        "transformers": transformers_peer(
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        ),
        "llama.cpp bfloat16": llama_peer(as_gguf(folder, "bf16")),
    }
    text = np.array(generator.tokenizer.encode_prompt("".join(topics.values())))
    rng = np.random.default_rng(0)

    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = np.array([generator.tokenizer.encode_chat(Chat(question))])
    answers = {name: list(itertools.chain(*run(prompt, 3))) for name, run in contenders.items()}
    assert len(set(map(tuple, answers.values()))) == 1, answers
    list(contenders["bfloat16"](text[:64].reshape(8, 8), 2))  # Compiles the batch's shapes.

    row = table("Tokens a second", "Case", *contenders)
    for name, case in CASES.items():
        speeds = speeds_in_turns(contenders, text, case, rng)
        row(name, *(f"{speed:.1f}" for speed in speeds.values()))

    row = table("From the command's start to its first token", "CPU kernels", "Seconds")
    with tempfile.TemporaryDirectory() as empty:
        for state in ("compiled on this first run", "cached"):
            row(state, f"{seconds_to_first_token(os.environ | {'NUMBA_CACHE_DIR': empty}):.1f}")


if __name__ == "__main__":
    main()
