"""One client cannot stop the others."""

import contextlib
import json
import shutil
import socket
import sys
import tracemalloc

import openai
import pytest
from servers import fetch, metrics, serving

from moe_jax.config import ModelConfig
from moe_jax.serving.chat import ChatRequest
from moe_jax.serving.completions import CompletionRequest
from moe_jax.serving.protocol import Refusal
from moe_jax.serving.startup import choose_context

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for completions.

SHORT = {"model": "m", "prompt": "1", "max_tokens": 1}
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
IMPATIENT = """
from moe_jax.cli.main import main
from moe_jax.serving import connection
connection.RECEIVE_SECONDS = 3
main()"""


@pytest.mark.parametrize(
    ("kind", "body", "item"),
    [
        (CompletionRequest, {"prompt": [0] * 10**6 + [None]}, "prompt.1000000"),
        (CompletionRequest, {"prompt": [None] * 10**6}, "prompt.0"),
        (CompletionRequest, {"prompt": "a", "stop": [0] * 10**6}, "stop"),
        (ChatRequest, {"messages": [{}] * 10**6}, "messages"),
    ],
)
def test_a_wrong_item_in_a_huge_list_is_named_cheaply(kind, body, item):
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match=item):
            kind.parse(body)
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


def test_a_model_without_a_stated_context_gets_its_trained_length():
    assert choose_context(ModelConfig(trained_length=128), None) == 128
    assert choose_context(ModelConfig(trained_length=128), 512) == 512
    assert choose_context(ModelConfig(trained_length=128, max_positions=4096), None) == 4096


@contextlib.contextmanager
def half_sent(server, data):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 20) as client:
        client.sendall(data)
        yield client


def test_endless_answers_huge_prompts_bad_templates_and_half_sent_bodies(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(LOOPS)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
    with serving(folder, "--max_batch=2", program=[sys.executable, "-c", IMPATIENT]) as server:
        create = server.client.completions.create
        with create(**SHORT | {"max_tokens": 10**5, "temperature": 0}, stream=True) as endless:
            next(endless)
            assert create(**SHORT).usage.completion_tokens == 1
            assert metrics(server)["sequences_running",] == 1

        huge = json.dumps({"prompt": "x y " * 990_000}).encode()
        status, text = fetch(f"{server.url}/v1/completions", huge)
        assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")

        with half_sent(server, head) as body, half_sent(server, head[:30]) as headers:
            with pytest.raises(openai.BadRequestError, match="within 2 seconds"):
                server.client.chat.completions.create(
                    model="m", messages=[{"role": "user", "content": "hi"}]
                )
            assert create(**SHORT).usage.completion_tokens == 1
            for client in (body, headers):
                with contextlib.suppress(ConnectionResetError):
                    assert client.recv(1) == b""

        with half_sent(server, head):
            create(**SHORT)
            server.process.terminate()
            assert "Traceback" not in server.process.communicate(timeout=60)[1]
            assert server.process.returncode == 0
