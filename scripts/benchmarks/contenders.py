"""Our engine and its peers, behind one interface, and how they are timed in turns."""

import statistics
import time

import llama_cpp
import numpy as np
from llama import THREADS

from moe_jax.config import Sampling
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)

# Each contender yields after its prompts' first tokens, and then after each further step.


def ours(model, experts=None, **options):
    engine = Engine(model, experts=experts, **options)

    def run(prompts, steps):
        sequences = [Sequence(row, Sampling(max_tokens=steps + 1)) for row in prompts.tolist()]
        for sequence in sequences:
            engine.add(sequence)
        while engine.busy:
            engine.step()
            if all(sequence.generated for sequence in sequences):
                yield [sequence.tokens[-1] for sequence in sequences]

    return run


def transformers_peer(model):
    import torch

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


def llama_peer(path, repacks=True, context_tokens=4352):
    llama_cpp.llama_log_set(_QUIET, None)
    llama_cpp.llama_backend_init()
    loading = llama_cpp.llama_model_default_params()
    loading.use_extra_bufts = repacks
    model = llama_cpp.llama_model_load_from_file(str(path).encode(), loading)
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = context_tokens
    settings.n_seq_max = 8
    settings.kv_unified = True
    settings.n_threads = settings.n_threads_batch = THREADS
    context = llama_cpp.llama_init_from_model(model, settings)
    batch = llama_cpp.llama_batch_init(context_tokens, 0, 1)
    vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def logits_for(tokens, start, all_positions=False):
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        batch.n_tokens = tokens.size
        for i, ((row, column), token) in enumerate(np.ndenumerate(tokens)):
            batch.token[i] = token
            batch.pos[i] = start + column
            batch.logits[i] = all_positions or column == tokens.shape[1] - 1
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = row
        assert llama_cpp.llama_decode(context, batch) == 0
        rows = tokens.size if all_positions else len(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (rows, vocab))

    def run(prompts, steps):
        tokens = prompts
        start = 0
        for _ in range(steps + 1):
            logits = logits_for(tokens, start)
            start += tokens.shape[1]
            tokens = logits.argmax(1)[:, None]
            yield tokens.ravel().tolist()

    run.logits_for = logits_for
    return run


def tokens_a_second(run, prompts, steps):
    time.sleep(0.3)  # For the last contender's threads to stop spinning.
    start = time.perf_counter()
    times = [time.perf_counter() for _ in run(prompts, steps)]
    if not steps:
        return prompts.size / (times[0] - start)
    return len(prompts) * (len(times) - 1) / (times[-1] - times[0])


def speeds_in_turns(contenders, text, case, rng):
    """Each one's median tokens a second. A case is (sequences, prompt tokens, tokens decoded).

    A contender that has run for a minute sits out the remaining turns.
    """
    count, length, steps = case
    speeds = {name: [] for name in contenders}
    seconds = dict.fromkeys(contenders, 0.0)
    for _ in range(1 if length > 512 else 5 if count * length > 32 else 9):
        starts = rng.integers(len(text) - length, size=count)
        prompts = np.stack([text[start : start + length] for start in starts])
        for name, run in contenders.items():
            if seconds[name] < 60:
                start = time.perf_counter()
                speeds[name].append(tokens_a_second(run, prompts, steps))
                seconds[name] += time.perf_counter() - start
    return {name: statistics.median(values) for name, values in speeds.items()}
