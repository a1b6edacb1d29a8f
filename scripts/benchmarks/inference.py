"""Granite on CPU, against transformers and a llama.cpp compiled for this processor.

It downloads 2.7 GB, and keeps two copies in llama.cpp's format in the cache.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import torch
from common import GRANITE, table
from llama import THREADS, as_gguf
from transformers import AutoModelForCausalLM

from moe_jax import Generator, evaluate, load
from moe_jax.config import Sampling
from moe_jax.data.chat import Chat
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence

CASES = {  # Sequences, prompt tokens, tokens decoded.
    "Decode, one sequence": (1, 32, 48),
    "Decode, batch of 8": (8, 32, 24),
    "Decode, one sequence after 2,048 tokens": (1, 2048, 24),
    "Prefill, 512 tokens": (1, 512, 0),
}


# Each contender yields after its prompts' first tokens, and then after each further step.


def ours(model):
    engine = Engine(model)

    def run(prompts, steps):
        sequences = [Sequence(row, Sampling(max_tokens=steps + 1)) for row in prompts.tolist()]
        for sequence in sequences:
            engine.add(sequence)
        while engine.busy:
            engine.step()
            if all(sequence.generated for sequence in sequences):
                yield [sequence.tokens[-1] for sequence in sequences]

    return run


def transformers_peer(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    @torch.inference_mode()
    def run(prompts, steps):
        tokens = torch.tensor(prompts)
        cache = {}
        for _ in range(steps + 1):
            output = model(tokens, use_cache=True, logits_to_keep=1, **cache)
            tokens = output.logits.argmax(-1)
            cache = {"cache": output.cache}
            yield tokens.ravel().tolist()

    return run


def llama_peer(path):
    llama = llama_cpp.Llama(str(path), n_ctx=64, verbose=False)
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = 4096
    settings.n_seq_max = 8
    settings.kv_unified = True
    settings.n_threads = settings.n_threads_batch = THREADS
    context = llama_cpp.llama_init_from_model(llama.model, settings)
    batch = llama_cpp.llama_batch_init(2048, 0, 1)
    vocab = llama.n_vocab()

    def run(prompts, steps):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        tokens = prompts
        start = 0
        for _ in range(steps + 1):
            length = tokens.shape[1]
            batch.n_tokens = tokens.size
            for i, ((row, column), token) in enumerate(np.ndenumerate(tokens)):
                batch.token[i] = token
                batch.pos[i] = start + column
                batch.logits[i] = column == length - 1
                batch.n_seq_id[i] = 1
                batch.seq_id[i][0] = row
            assert llama_cpp.llama_decode(context, batch) == 0
            logits = np.ctypeslib.as_array(
                llama_cpp.llama_get_logits(context), (len(tokens), vocab)
            )
            tokens = logits.argmax(1)[:, None]
            start = start + length
            yield tokens.ravel().tolist()

    run.keeps = llama
    return run


def tokens_a_second(run, prompts, steps):
    time.sleep(0.3)  # For the last contender's threads to stop spinning.
    start = time.perf_counter()
    times = [time.perf_counter() for _ in run(prompts, steps)]
    if not steps:
        return prompts.size / (times[0] - start)
    return len(prompts) * (len(times) - 1) / (times[-1] - times[0])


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
    narrow = load(GRANITE, "int8")
    contenders = {
        "bfloat16": ours(generator.model),
        "int8": ours(narrow),
        "transformers": transformers_peer(folder),
        "llama.cpp bfloat16": llama_peer(as_gguf(folder, "bf16")),
        "llama.cpp Q8_0": llama_peer(as_gguf(folder, "q8_0")),
    }
    text = np.array(generator.tokenizer.encode_prompt("".join(topics.values())))
    rng = np.random.default_rng(0)

    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = np.array([generator.tokenizer.encode_chat(Chat(question))])
    answers = {name: list(itertools.chain(*run(prompt, 3))) for name, run in contenders.items()}
    assert len(set(map(tuple, answers.values()))) == 1, answers
    for dtype in ("bfloat16", "int8"):
        list(contenders[dtype](text[:64].reshape(8, 8), 2))  # Compiles the batch's shapes.

    row = table("Tokens a second", "Case", *contenders)
    for case, (count, length, steps) in CASES.items():
        speeds = {name: [] for name in contenders}
        for _ in range(1 if length > 512 else 3 if count * length > 32 else 9):
            starts = rng.integers(len(text) - length, size=count)
            prompts = np.stack([text[start : start + length] for start in starts])
            for name, run in contenders.items():
                speeds[name].append(tokens_a_second(run, prompts, steps))
        row(case, *(f"{statistics.median(values):.1f}" for values in speeds.values()))

    row = table("Perplexity on 8,000 tokens of Python's library", "Domain", "bfloat16", "int8")
    scores = [
        evaluate(model, "", max_tokens=8000, tokenizer=str(folder)).domains
        for model in (generator.model, narrow)
    ]
    for domain in scores[0]:
        row(domain, *(f"{score[domain].perplexity:.4f}" for score in scores))

    row = table("From the command's start to its first token", "CPU kernels", "Seconds")
    with tempfile.TemporaryDirectory() as empty:
        for state in ("compiled on this first run", "cached"):
            row(state, f"{seconds_to_first_token(os.environ | {'NUMBA_CACHE_DIR': empty}):.1f}")


if __name__ == "__main__":
    main()
