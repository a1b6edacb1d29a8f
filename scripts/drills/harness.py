"""A server process, clients that keep it busy, and text for them to send."""

import contextlib
import http.client
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

from prometheus_client.parser import text_string_to_metric_families

TOKEN = "drill-admin-token"
ADMIN = f'[admin]\ntoken = "{TOKEN}"\nallow_faults = true\n'
PROSE = " ".join(" ".join(dict.fromkeys(topics.values())).split())
CODE = Path(http.client.__file__).read_text()
COMMAND = [sys.executable, "-m", "moe_jax"]


def passage(number, size=400):
    start = number * 1009 % (len(PROSE) - size)
    return PROSE[start : start + size]


def check(holds, claim):
    print(f"  {'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        raise SystemExit(1)


def wait_for(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("what the drill waited for has not happened")
        time.sleep(0.02)
    return result


def command(*arguments):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
    return result.stdout.strip()


def perplexity(choices):
    """Of the prompts of choices that were asked for with `SCORED`."""
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"][1:-1]]
    return math.exp(-sum(scores) / len(scores))


SCORED = {"echo": True, "logprobs": 0, "max_tokens": 1}


class Server:
    """`moe-jax serve` on a free port, until the `with` block ends. Its log names each compile."""

    def __init__(self, model, config="", *flags, folder=None):
        self._temporary = tempfile.TemporaryDirectory()
        self.config = Path(folder or self._temporary.name, "server.toml")
        self._log = Path(self._temporary.name, "log")
        self.config.write_text(config)
        self._arguments = "serve", f"--model={model}", f"--config={self.config}", "--port=0", *flags

    def __enter__(self):
        with self._log.open("w") as log:
            environment = os.environ | {"JAX_LOG_COMPILES": "1"}
            self.process = subprocess.Popen(
                [*COMMAND, *self._arguments], stderr=log, env=environment
            )
        try:
            wait_for(lambda: "Ready" in self.log or self.process.poll() is not None)
            if self.process.returncode is not None:
                raise SystemExit(self.log[-2000:])
            self.url, self.port = re.search(r"(http://127.0.0.1:(\d+))", self.log).groups()
            wait_for(lambda: self.ask("/health")[0] == 200)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._temporary.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def recompiled(self):
        before, after = self.log.split("Ready.")
        assert "Compiling" in before
        return re.findall(r"Compiling (\S+)", after)

    @contextlib.contextmanager
    def open(self, path, body=None, key=TOKEN):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 900)) as link:
            headers = {"Authorization": f"Bearer {key}"}
            link.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            with link.getresponse() as answer:
                yield answer

    def ask(self, path, body=None, key=TOKEN):
        with self.open(path, body, key) as answer:
            return answer.status, answer.read().decode()

    def complete(self, prompt, key="any", **options):
        """The greedy choice. Any failure raises."""
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 8} | options
        status, text = self.ask("/v1/completions", body, key)
        if status != 200:
            raise RuntimeError(f"a request got {status}: {text}")
        return json.loads(text)["choices"][0]

    def admin(self, path="status", **body):
        status, text = self.ask(f"/admin/{path}", body or None)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name, **labels):
        """The sum of the samples that have those labels."""
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, name
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


@contextlib.contextmanager
def load(request, clients):
    """Clients that each call `request(number)` again and again, until the block ends.

    Yields the growing list of (seconds, result). A request that failed raises at the end.
    """
    results = []
    numbers = itertools.count()
    ended = threading.Event()

    def client():
        while not ended.is_set():
            start = time.perf_counter()
            result = request(next(numbers))
            results.append((time.perf_counter() - start, result))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            ended.set()
        for future in running:
            future.result()
