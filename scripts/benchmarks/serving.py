"""Granite's server: what HTTP and health cost, latency by length and k, and a long load."""

import json
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import GRANITE, questions, table

from moe_jax import Generator
from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "scripts" / "drills"))
from harness import PROSE, Server, load  # noqa: E402

CLIENTS = 32
SOAK_SECONDS = 600


def token_times(server, prompt, max_tokens, leave_after=None):
    """When each token came, from the request's start."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    start = time.perf_counter()
    times = []
    with server.open("/v1/chat/completions", body | {"temperature": 0, "stream": True}) as answer:
        assert answer.status == 200
        for line in answer:
            if line.startswith(b"data: {"):
                assert "error" not in json.loads(line[6:])
                times.append(time.perf_counter() - start)
            if len(times) == leave_after:
                break
    return times


def overheads():
    generator = Generator(GRANITE, prefix_cache=False)
    prompts = questions(24)

    def direct(prompt):
        start = time.perf_counter()
        pieces = generator.stream([{"role": "user", "content": prompt}], max_tokens=24)
        return [time.perf_counter() - start for _ in pieces]

    direct("Hello")
    uncached = "--prefix_cache=false"
    with (
        Server(GRANITE, "", uncached) as on,
        Server(GRANITE, "[health]\nenabled = false", uncached) as off,
    ):
        first, *warm = (token_times(on, prompts[0], 24)[-1] for _ in range(4))
        contenders = direct, lambda p: token_times(off, p, 24), lambda p: token_times(on, p, 24)
        runs = [[run(prompt) for run in contenders] for prompt in prompts]
    whole = np.array([[times[-1] for times in run] for run in runs])
    decoding = whole - [[times[0] for times in run] for run in runs]
    row = table("Times as ratios: the median over prompts", "What", "Against", "Ratio")
    row("The first request after ready", "a warm one", f"{first / np.median(warm):.2f}")
    row("A request over HTTP", "`Generator`", f"{np.median(whole[:, 2] / whole[:, 0]):.3f}")
    row("Decoding with health", "without", f"{np.median(decoding[:, 2] / decoding[:, 1]):.3f}")


def by_length_and_k(lengths=(32, 128, 512), ks=(4, 6, 8), repeats=6):
    with Server(GRANITE, "", "--prefix_cache=false") as server:
        tokens = tokenizer_of(open_checkpoint(GRANITE)).encode_prompt(PROSE[:50_000])
        seconds = np.zeros((repeats, len(lengths), len(ks)))
        for repeat, i, j in np.ndindex(seconds.shape):
            start = time.perf_counter()
            server.complete(tokens[1000 * repeat :][: lengths[i]], k=ks[j], max_tokens=16)
            seconds[repeat, i, j] = time.perf_counter() - start
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    axes.plot(lengths, np.percentile(seconds, 95, 0), "o-", label=[f"k = {k}" for k in ks])
    axes.set(xlabel="Prompt tokens, with 16 generated", ylabel="P95 latency (s)", ylim=0)
    axes.legend()
    figure.savefig(ROOT / "docs" / "figures" / "latency.png", dpi=90)


def soak():
    prompts = questions(144)
    memory = []
    with Server(GRANITE, "", "--expert_memory=600MB", "--prefix_cache=false") as server:
        first, *warm = (token_times(server, prompts[0], 24)[-1] for _ in range(4))

        def request(number):  # Every fourth client leaves in the middle of its answer.
            leave_after = 5 if number % 4 == 0 else None
            return token_times(
                server, prompts[number % len(prompts)], 20 + number % 30, leave_after
            )

        with load(request, CLIENTS) as results:
            for _ in range(10):
                time.sleep(SOAK_SECONDS / 10)
                memory.append(server.metric("process_resident_memory_bytes") / 1e9)
        trips = server.metric("expert_breaker_trips_total")
    median, slow = np.percentile(np.concatenate([np.diff(t) for _, t in results]), [50, 99])
    row = table(f"At 600MB, with {CLIENTS} clients for {SOAK_SECONDS} s", "Measure", "Value")
    row("The first request after ready, over a warm one", f"{first / np.median(warm):.2f}")
    row("Requests, none of which failed; breakers opened", f"{len(results)}; {trips:.0f}")
    row("Memory by the minute, GB", ", ".join(f"{size:.2f}" for size in memory))
    row("Token latency: median, P99", f"{median:.2f} s, {slow:.2f} s ({slow / median:.1f}×)")


if __name__ == "__main__":
    overheads()
    by_length_and_k()
    soak()
