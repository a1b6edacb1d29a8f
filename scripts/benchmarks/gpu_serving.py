"""The server, a mesh, the device pool and direct storage, on a random model of Granite's layers."""

import contextlib
import importlib.util
import json
import re
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from helpers import random_model, start, wait_until

import moe_jax
from moe_jax.offload import direct

SHAPE = {
    "model.d_model": 1024,
    "model.num_layers": 4,
    "model.num_heads": 16,
    "model.num_kv_heads": 8,
    "moe.num_experts": 32,
    "moe.top_k": 8,
    "moe.d_expert": 512,
}
TEXT = "The quick brown fox jumps over the lazy dog. " * 8
NEW_TOKENS = 64
CLIENTS = 4


@contextlib.contextmanager
def model_folder(shape):
    with tempfile.TemporaryDirectory() as folder:
        moe_jax.export(random_model(shape), folder, dtype="bfloat16")
        yield folder


def is_ready(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=60):
            return True
    except urllib.error.HTTPError as error:
        error.close()
        return False


def complete(url, seed):
    body = {"model": "any", "prompt": TEXT, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    body |= {"seed": seed, "temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as answer:
        return json.load(answer)["usage"]["completion_tokens"]


def check_server(shape=SHAPE):
    """A real server on loopback, with health checks, for a few clients at once."""
    serve = [sys.executable, "-m", "moe_jax", "serve", "--port=0", f"--max_batch={CLIENTS}"]
    with model_folder(shape) as folder, start([*serve, f"--model={folder}"]) as server:
        try:
            line = server.stderr.readline()
            while line and "Listening" not in line and "error" not in line:
                line = server.stderr.readline()
            assert "Listening" in line, line
            url = re.search(r"http://[\d.:]+", line)[0]
            wait_until(lambda: is_ready(url), server)
            begun = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as clients:
                counts = list(clients.map(complete, [url] * CLIENTS, range(CLIENTS)))
            assert counts == [NEW_TOKENS] * CLIENTS, counts
            return {"tokens_per_second": sum(counts) / (time.perf_counter() - begun)}
        finally:
            server.kill()


def same_answer(folder, **where):
    """The speed of a generator with these options, whose answer must be the plain one's."""
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True}
    (expected,) = moe_jax.Generator(folder).generate([TEXT], **options)
    generator = moe_jax.Generator(folder, prefix_cache=False, **where)
    (found,) = generator.generate([TEXT], **options)
    # Later tokens may differ by rounding, which a random model makes much of.
    np.testing.assert_array_equal(found.tokens[:4], expected.tokens[:4])
    begun = time.perf_counter()
    generator.generate([TEXT], **options)
    return {"tokens_per_second": NEW_TOKENS / (time.perf_counter() - begun)}, generator


def behind_the_cache(shape):
    """With room for about half of the experts."""
    with model_folder(shape) as folder:
        budget = sum(file.stat().st_size for file in Path(folder).iterdir()) // 2
        result, generator = same_answer(folder, expert_memory=budget)
    assert generator.experts.counts.bytes_read
    assert not generator.experts.counts.failed_reads
    return result


def check_mesh(shape=SHAPE):
    if jax.device_count() < 2:
        return {"skipped": "there is one device"}
    with model_folder(shape) as folder:
        return same_answer(folder, mesh="expert=1,model=2")[0]


def check_device_pool(shape=SHAPE):
    with mock.patch("moe_jax.offload.cache.reads_directly", return_value=False):
        return behind_the_cache(shape)


def check_direct_storage(shape=SHAPE):
    if not importlib.util.find_spec("kvikio"):
        return {"skipped": "kvikio is not installed"}

    def must_read_directly(*arguments):
        assert direct.reads_directly(*arguments), "its first read failed"
        return True

    with mock.patch("moe_jax.offload.cache.reads_directly", must_read_directly):
        return behind_the_cache(shape)
