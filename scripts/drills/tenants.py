"""Trains tenants' embeddings, and has one tenant flood the server."""

import functools
import math
import time

from harness import ADMIN, CODE, PROSE, Server, check, command, passage, wait_for


def drill(subject, scale):
    for name, text in (("prose", PROSE), ("code", CODE)):
        (subject.work / "tenants" / name).mkdir(parents=True)
        (subject.work / "tenants" / name / "text.txt").write_text(text)
    flags = f"--data={subject.work / 'tenants'}", f"--out={subject.work / 'tenants.json'}"
    steps = f"--steps={math.ceil(10 * scale)}"
    for line in command("tenants", f"--model={subject.folder}", *flags, steps).splitlines():
        print(" ", line)

    layer = subject.layer
    (first, second) = subject.experts
    config = f"""tenant_embeddings = "tenants.json"
        {ADMIN}
        [health]
        probe_seconds = 1e9
        [tenants]
        prose = {{ keys = ["secret-1"], barred = {{ {layer} = [{first}] }} }}
        code = {{ keys = ["secret-2"], reserved = {{ {layer} = {first} }} }}
        slow = {{ keys = ["secret-3"], requests_per_minute = 0.01 }}
    """
    with Server(subject.folder, config, *subject.flags, folder=subject.work) as server:
        trips = functools.partial(server.metric, "expert_breaker_trips_total")

        def timed():
            start = time.perf_counter()
            return server.complete(passage(1, 100), "secret-1")["text"], time.perf_counter() - start

        # A damaged expert shows at once whether a token was sent to it.
        server.admin("faults", layer=layer, expert=first, kind="nan")
        server.complete(passage(0, 1000), "secret-1")
        check(trips() == 0, "no token of a tenant reaches the expert that it is barred from")
        server.complete([second], "secret-2", max_tokens=1)
        check(trips() == 1, "another tenant's single token reaches the one that it has reserved")

        expected, alone = timed()
        endless = {"prompt": "1", "max_tokens": 4000, "temperature": 2, "n": 100, "stream": True}
        with server.open("/v1/completions", endless, "secret-2") as flood:
            flood.readline()
            wait_for(lambda: server.metric("sequences_waiting") > 0)
            text, beside = timed()
            check(
                text == expected and server.metric("sequences_waiting") > 0,
                f"beside a flood, the same answer takes {beside:.1f} s; alone, {alone:.1f} s",
            )
        ask = functools.partial(server.ask, "/v1/completions", {"prompt": "1", "max_tokens": 1})
        check([ask("secret-3")[0] for _ in "12"] == [200, 429], "a tenant over its rate gets 429")
        check(server.ask("/metrics", key="secret-1")[0] == 403, "a tenant cannot read the metrics")
        metrics = server.ask("/metrics")[1]
        check('"prose"' in metrics and "secret" not in metrics + server.log, "no key is shown")
