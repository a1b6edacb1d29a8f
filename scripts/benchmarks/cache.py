"""Granite behind the expert cache: each way of prefetching against the limit that the disk sets,
and against transformers with accelerate's disk offload."""

import collections
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import GRANITE, questions, table

from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of
from moe_jax.checkpoints.sources import aligned_empty
from moe_jax.config import Sampling
from moe_jax.data.chat import Chat
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.offload.history import History
from moe_jax.offload.loading import load_for_engine
from moe_jax.offload.prefetch import Lookahead

PROMPTS = 4
TOKENS = 32
TRAINING_PROMPTS = 48
TRAINING_TOKENS = 113
BUDGETS = {"600MB": 190, "1200MB": 380}  # With the experts that they hold.


def disk_speed(file):
    """Bytes a second of direct reads of one expert's size, from four threads."""
    size = 3 << 20
    descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    starts = np.random.default_rng().permutation(file.stat().st_size // size)[:1000].tolist()

    def read(part):
        memory = aligned_empty((size,), np.uint8, 4096)
        return sum(os.preadv(descriptor, [memory.data], start * size) for start in part)

    with ThreadPoolExecutor(4) as pool:
        start = time.perf_counter()
        total = sum(pool.map(read, [starts[i::4] for i in range(4)]))
    os.close(descriptor)
    return total / (time.perf_counter() - start)


def decode(loaded, prompts, observer=None):
    """The tokens, and for each decoded one the seconds and the growth of the cache's counts."""
    engine = Engine(loaded.model, experts=loaded.cache, observer=observer)
    answers = []
    totals = 0

    def now():
        counts = dataclasses.astuple(loaded.cache.counts) if loaded.cache else ()
        return np.array([time.perf_counter(), *counts])

    list(engine.run([Sequence([0], Sampling(max_tokens=2))]))
    for prompt in prompts:
        steps = engine.run([sequence := Sequence(list(prompt), Sampling(max_tokens=TOKENS + 1))])
        next(steps)
        before = now()
        list(steps)
        totals += now() - before
        answers.append(sequence.generated)
    return answers, totals / (TOKENS * len(prompts))


class Recall:
    """Watches a predictor: how many of a decoded token's experts are among its k and 1.5·k best."""

    def __init__(self, predictor):
        self.predictor = predictor
        self.found = []
        self.trace = []

    def begin(self, batch):
        self.predictor.begin(batch)
        self.ranked = {}

    def scores(self, layer, ahead):
        scores = self.predictor.scores(layer, ahead)
        if scores is not None and len(scores) == 1:
            self.ranked[layer] = np.argsort(-scores[0])
        return scores

    def end(self, experts):
        self.predictor.end(experts)
        for layer, ranked in self.ranked.items():
            (chosen,) = experts[layer]
            k = experts[layer].shape[1]
            self.found.append([np.isin(chosen, ranked[:n]).mean() for n in (k, k * 3 // 2)])
        if len(experts[0]) == 1:
            self.trace += [(layer, e) for layer, row in enumerate(experts) for e in row[0].tolist()]


def replayed_hit_rate(trace, slots, is_optimal):
    """Under LRU, or under Belady's rule, which evicts what is needed last. Both start warm."""
    upcoming = {}
    following = []
    for time_, key in reversed(list(enumerate(trace))):
        following.append(upcoming.get(key, len(trace)))
        upcoming[key] = time_
    held = collections.OrderedDict()
    hits = []
    for key, next_use in zip(trace, reversed(following), strict=True):
        if len(held) == slots:
            hits.append(key in held)
            if key not in held:
                del held[max(held, key=held.get) if is_optimal else next(iter(held))]
        held[key] = next_use
        held.move_to_end(key)
    return np.mean(hits)


def train_history(loaded, prompts, file):
    loaded.cache.predictor = History(loaded.model, False, file)
    sampling = Sampling(max_tokens=TRAINING_TOKENS, temperature=0.7, seed=0)
    engine = Engine(loaded.model, max_batch=16, experts=loaded.cache)
    collections.deque(engine.run(Sequence(list(prompt), sampling) for prompt in prompts), 0)
    loaded.cache.predictor.learn_now()


def offloaded_speeds(folder, prompt, megabytes):
    """With the rest of the weights in the page cache, and with that emptied before each token."""
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as offload, torch.inference_mode():
        limits = {"max_memory": {"cpu": f"{megabytes}MB"}, "offload_folder": offload}
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, device_map="auto", **limits
        )
        output = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
        for files in ([], [*folder.glob("*.safetensors"), *Path(offload).iterdir()]):
            seconds = []
            for _ in range(8):
                for path in files:
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                start = time.perf_counter()
                output = model(output.logits.argmax(-1), cache=output.cache, use_cache=True)
                seconds.append(time.perf_counter() - start)
            yield 1 / np.median(seconds)


def peak_bytes():
    flags = [f"--model={GRANITE}", "--chat", "--prompt=Why is the sky blue?", "--max_tokens=16"]
    status = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    program = f"{status}; from moe_jax.cli.main import main; main()"
    command = [sys.executable, "-c", program, "generate", *flags, "--expert_memory=600MB"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return 1024 * int(output.split("VmHWM:")[1].split()[0])


def main(history_file):
    checkpoint = open_checkpoint(GRANITE)
    tokenizer = tokenizer_of(checkpoint)
    texts = questions(PROMPTS + TRAINING_PROMPTS)
    chats = [tokenizer.encode_chat(Chat([{"role": "user", "content": text}])) for text in texts]
    prompts = chats[:PROMPTS]
    whole = load_for_engine(checkpoint, None, "3GB")
    train_history(whole, chats[PROMPTS:], history_file)
    predictors = {
        "none": lambda: None,
        "lookahead": Lookahead,
        "history": lambda: History(whole.model, False, history_file),
        "both": lambda: History(whole.model, True, history_file),
    }

    row = table("Recall", "Prefetch", "With k guesses", "With 1.5·k")
    for name in list(predictors)[1:]:
        whole.cache.predictor = recall = Recall(predictors[name]())
        decode(whole, prompts)
        row(name, *(f"{share:.1%}" for share in np.mean(recall.found, 0)))
    row = table("Hit rates of other policies, replayed", "Budget", "LRU", "Optimum")
    for budget, slots in BUDGETS.items():
        row(budget, *(f"{replayed_hit_rate(recall.trace, slots, best):.0%}" for best in (0, 1)))

    expected, (resident,) = decode(load_for_engine(checkpoint), prompts)
    disk = max(disk_speed(checkpoint.folder / "model.safetensors") for _ in range(3))
    title = f"Decoding; {1 / resident:.1f} tokens/s when resident, disk at {disk / 1e9:.1f} GB/s"
    columns = "Tokens/s", "Of the limit", "Hit rate", "Stall a token", "Read a token"
    row = table(title, "Budget", "Prefetch", *columns)
    speeds = {}
    for budget in BUDGETS:
        for name, predictor in predictors.items():
            loaded = load_for_engine(checkpoint, None, budget)
            loaded.cache.predictor = predictor()
            answers, (seconds, uses, hits, read, _, stall, *_) = decode(loaded, prompts)
            assert answers == expected
            if name == "none":  # Without guesses, what is read is what was missed.
                limit = max(resident, read / disk)
            speeds[budget, name] = 1 / seconds
            shares = f"{limit / seconds:.0%}", f"{hits / uses:.0%}"
            costs = f"{stall * 1e3:.0f} ms", f"{read / 1e6:.0f} MB"
            row(budget, name, f"{1 / seconds:.1f}", *shares, *costs)

    row = table("By dtype, at 600MB, in turns", "dtype", "Tokens/s", "Hit rate", "Read a token")
    both = {dtype: load_for_engine(checkpoint, dtype, "600MB") for dtype in ("bfloat16", "int8")}
    turns = [[decode(loaded, prompts)[1] for loaded in both.values()] for _ in range(3)]
    for dtype, (seconds, uses, hits, read, *_) in zip(both, np.median(turns, 0), strict=True):
        row(dtype, f"{1 / seconds:.1f}", f"{hits / uses:.0%}", f"{read / 1e6:.0f} MB")

    peers = offloaded_speeds(checkpoint.folder, prompts[0], 860)  # The budget and dense weights.
    row = table("Against disk offload, at 600MB", "Its page cache", "Tokens/s", "Speed-up")
    for state, peer in zip(("kept", "emptied"), peers, strict=True):
        row(state, f"{peer:.1f}", f"{speeds['600MB', 'lookahead'] / peer:.1f}×")
    print(f"\nPeak process memory at 600MB: {peak_bytes() / 1e9:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "history.npz"))
