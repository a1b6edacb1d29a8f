"""Damages an expert under load, in memory and then on disk."""

import functools
import math
import shutil

import numpy as np
from harness import ADMIN, CODE, SCORED, Server, check, load, passage, perplexity, wait_for

KINDS = ("nan", "overflow", "zeros", "scale")


def odd_prompts(subject, length=250):
    rng = np.random.default_rng(0)
    encode = subject.tokenizer.encode_prompt
    while True:
        start = int(rng.integers(len(CODE) - 2000))
        yield from (
            tokens[:length]
            for tokens in (
                encode(passage(start, 2000)),
                encode(CODE[start : start + 2000]),
                rng.integers(subject.vocab_size, size=length).tolist(),
                [int(rng.integers(subject.vocab_size))] * length,
                encode("".join(map(chr, rng.integers(0x4E00, 0x5200, length)))),
                encode("".join(rng.choice(list(" \t\n0123456789.,😀\0"), 2 * length))),
            )
        )


def drill(subject, scale):
    layer = subject.layer
    expert = subject.experts[0]
    folder = subject.copy("damaged")
    # Without background probes, only traffic can show a fault. One tenant always gets that expert.
    config = f"""{ADMIN}
        [health]
        probe_seconds = 1e9
        retry_seconds = 0.5
        [tenants]
        many = {{ keys = ["any"], requests_per_minute = 1e9 }}
        one = {{ keys = ["one"], reserved = {{ {layer} = {expert} }} }}
    """
    with Server(folder, config, *subject.flags) as server:
        trips = functools.partial(server.metric, "expert_breaker_trips_total")
        inject = functools.partial(server.admin, "faults", layer=layer, expert=expert)

        def score():
            return perplexity([server.complete(passage(i, 1000), **SCORED) for i in range(4)])

        def is_healed():
            return not server.admin()["open_breakers"]

        healthy = score()
        prompts = odd_prompts(subject)
        while (tokens := server.metric("tokens_total")) < 100_000 * scale:
            server.complete(next(prompts), max_tokens=2)
        check(trips() == 0, f"no breaker opened over {tokens:,.0f} tokens of varied and odd input")

        for count, kind in enumerate(KINDS, 1):
            inject(kind=kind)
            for batch in range(5):
                server.complete(passage(batch, 20), "one", max_tokens=1)
            check(
                trips() == count and wait_for(is_healed), f"{kind}: found in 5 batches, and healed"
            )

        with load(lambda i: server.complete(passage(i, 60), logprobs=0), 4) as answers:
            for count, kind in enumerate(KINDS, len(KINDS) + 1):
                inject(kind=kind)
                wait_for(lambda count=count: trips() == count and is_healed())
            subject.scale_on_disk(folder, math.nan)
            inject(kind="nan")
            wait_for(lambda: "stays out" in server.log)
        scores = [score for _, choice in answers for score in choice["logprobs"]["token_logprobs"]]
        check(
            np.isfinite(scores).all(),
            f"under load, all {len(answers)} answers came, and were finite",
        )
        without = score()
        check(
            server.metric("expert_breaker_open") == 1,
            f"with its file bad too, it stays out: perplexity {healthy:.2f} → {without:.2f}",
        )
        subject.scale_on_disk(folder, 1)
        wait_for(is_healed)
        check(math.isclose(score(), healthy, rel_tol=1e-5), "once that is mended, it is back")
    shutil.rmtree(folder)
