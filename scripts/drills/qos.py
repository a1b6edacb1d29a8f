"""Overloads a server with QoS off, and then with it on."""

import time

import numpy as np
from harness import SCORED, Server, check, load, passage, perplexity, wait_for

CLIENTS = 12
REQUESTS = 36


def overload(server, until):
    """P95 latency and perplexity for the same requests, from when `until` holds."""

    def request(number):
        return number % REQUESTS, server.complete(passage(number % REQUESTS), **SCORED)

    with load(request, CLIENTS) as results:
        wait_for(until)
        first = len(results) + CLIENTS
        wait_for(lambda: len(results) >= first + REQUESTS)
    seconds, answers = zip(*results[first : first + REQUESTS], strict=True)
    choices = list(dict(answers).values())
    text = f"P95 latency {np.percentile(seconds, 95):.2f} s, perplexity {perplexity(choices):.2f}"
    return text, {choice["k"] for choice in choices}


def drill(subject, _scale):
    top_k = subject.moe.top_k
    flags = (*subject.flags, "--max_batch=2")
    floor = max(1, top_k * 5 // 8)
    with Server(subject.folder, "", *flags) as server:
        start = time.perf_counter()
        server.complete(passage(0), **SCORED)
        alone = time.perf_counter() - start
        text, ks = overload(server, lambda: True)
        check(ks == {top_k}, f"with QoS off, k stays {top_k}: {text}")
        check(server.complete("The", k=floor)["k"] == floor, "a request can ask for a lower k")

    config = f"""[qos]
        min_k = {floor}
        queue_seconds = {min(alone / 20, 0.002)}
        memory = 1
        down_seconds = 0.5
        up_seconds = 2
    """
    with Server(subject.folder, config, *flags) as server:
        text, ks = overload(server, lambda: server.metric("effective_k") == floor)
        check(ks == {floor}, f"with QoS on, k steps down to {floor}: {text}")
        wait_for(lambda: server.metric("effective_k") == top_k)
        changes = server.metric("effective_k_changes_total")
        check(changes == 2 * (top_k - floor), f"it steps back up, in {changes:.0f} changes in all")
        check("queue_seconds is" in server.log, "the log gives the cause")
        check(not server.recompiled, f"compiled anew: {server.recompiled or None}")
