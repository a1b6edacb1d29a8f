"""A real server process on loopback, with OpenAI's own client."""

import contextlib
import re
import sys
import types
import urllib.error
import urllib.request

import openai
from helpers import start, wait_until
from prometheus_client.parser import text_string_to_metric_families


def fetch(url, data=None, **headers):
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, data, headers), timeout=60
        ) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


@contextlib.contextmanager
def serving(folder, *flags, key="any", program=(sys.executable, "-m", "moe_jax")):
    with start([*program, "serve", f"--model={folder}", "--port=0", *flags]) as process:
        try:
            url = re.search(r"http://[\d.:]+", process.stderr.readline())[0]
            statuses = []
            wait_until(
                lambda: statuses.append(fetch(f"{url}/health")[0]) or statuses[-1] == 200, process
            )
            assert set(statuses[:-1]) == {503}
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
                yield types.SimpleNamespace(url=url, client=client, process=process)
        finally:
            process.kill()


def metrics(server):
    families = text_string_to_metric_families(fetch(f"{server.url}/metrics")[1])
    return {
        (s.name, *(value for value in s.labels.values() if value != "default")): s.value
        for family in families
        for s in family.samples
    }
