"""A real server process, and OpenAI's own client."""

import json
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest
from helpers import ROOT, run, wait_until
from servers import fetch, metrics, serving

import moe_jax

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for completions.

CHAT = [{"role": "user", "content": "the cat"}]
ENDLESS = {"model": "m", "prompt": "1", "max_tokens": 10**5, "temperature": 0}


def check_completions(server, generator):
    create, words = server.client.completions.create, generator.tokenizer
    assert server.client.models.list().data[0].id == generator.checkpoint.folder.name
    prompts = ["the cat", "sat on mat 7 " * 60, "1"]
    expected = generator.generate(prompts, max_tokens=24, temperature=0.7, seed=5)
    options = {"model": "m", "max_tokens": 24, "temperature": 0.7, "seed": 5}
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda prompt: create(prompt=prompt, **options), prompts))
    assert [a.choices[0].text for a in answers] == [e.text for e in expected]
    assert [a.usage.completion_tokens for a in answers] == [len(e.tokens) for e in expected]

    ids, stop = [words.encode_prompt(prompt) for prompt in prompts], expected[0].text[9:11]
    choices = create(prompt=ids, n=2, **options).choices
    assert (
        [c.text for c in choices[::2]]
        == [e.text for e in expected]
        != [c.text for c in choices[1::2]]
    )
    *chunks, last = create(
        prompt=ids[0], stop=stop, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0].text.split(stop)[0]
    assert (chunks[-1].choices[0].finish_reason, last.usage.prompt_tokens) == ("stop", len(ids[0]))

    (echoed,) = create(prompt=prompts[1], echo=True, logprobs=2, **options).choices
    tokens = ids[1] + expected[1].tokens
    log_probs = np.asarray(jax.nn.log_softmax(generator.model([tokens]).logits[0, :-1]))
    assert echoed.text == prompts[1] + expected[1].text
    assert echoed.logprobs.token_logprobs[0] is None
    assert echoed.logprobs.token_logprobs[1:] == pytest.approx(
        log_probs[np.arange(len(log_probs)), tokens[1:]], abs=1e-3
    )
    assert [max(top.values()) for top in echoed.logprobs.top_logprobs[1:]] == pytest.approx(
        log_probs.max(1), abs=1e-3
    )


def check_chat(server, generator):
    create, options = server.client.chat.completions.create, {"model": "m", "temperature": 0}
    (expected,) = generator.generate([CHAT], max_tokens=9)
    (choice,) = create(
        messages=CHAT, max_completion_tokens=9, logprobs=True, top_logprobs=3, **options
    ).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert all(
        t.logprob == t.top_logprobs[0].logprob > t.top_logprobs[2].logprob
        for t in choice.logprobs.content
    )
    deltas = [
        c.choices[0].delta for c in create(messages=CHAT, max_tokens=9, stream=True, **options)
    ]
    assert ("".join(d.content for d in deltas), deltas[0].role) == (expected.text, "assistant")
    assert create(
        messages=[*CHAT, choice.message.model_dump(), *CHAT],
        max_tokens=1,
        frequency_penalty=0,
        **options,
    ).choices


def check_the_evaluation_harness(server, generator, work):
    texts = ["the cat sat on mat 7", "1 + 1 = 2"]
    (work / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(work / "texts.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    (work / "local.yaml").write_text(json.dumps(task))
    model = f"model={generator.checkpoint.folder},base_url={server.url}/v1/completions"
    flags = "--model=local-completions", f"--model_args={model}", f"--tasks={work / 'local.yaml'}"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "USE_TORCH": "0"}
    result = run([sys.executable, "-m", "lm_eval", *flags, f"--output_path={work}"], env=offline)
    assert result.returncode == 0, result.stderr
    found = json.loads(next(work.rglob("results*.json")).read_text())["results"]["local"]
    nats, words = 0, generator.tokenizer
    for tokens in ([words.separator, *words.encode_prompt(text)] for text in texts):
        log_probs = jax.nn.log_softmax(generator.model([tokens]).logits[0, :-1])
        nats -= np.asarray(log_probs)[np.arange(len(tokens) - 1), tokens[1:]].sum()
    assert found["bits_per_byte,none"] == pytest.approx(
        nats / np.log(2) / len("".join(texts)), 1e-4
    )


def check_refusals(server):
    refused = {
        "presence_penalty": 3,
        "use_beam_search": True,
        "best_of": 2,
        "temperature": 3,
        "prompt": "x " * 9000,
        "n": 7,
        "k": 3,
    }
    for name, value in refused.items():
        with pytest.raises(openai.BadRequestError) as caught:
            server.client.completions.create(**ENDLESS, extra_body={name: value})
        assert caught.value.param == name
    url = f"{server.url}/v1/completions"
    for body in (
        b"{",
        b"[]",
        b"[" * 10**5,
        b'{"prompt": [300]}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": []}',
        b'{"\\ud800": 1}',
    ):
        status, text = fetch(url, body)
        assert (status, list(json.loads(text))) == (400, ["error"])
    assert fetch(url, b"", **{"Content-Length": "5000000"})[0] == 413
    assert fetch(url, b"{}", Origin="null")[0] == 415
    assert fetch(f"{server.url}/v1/models", Host="elsewhere.test")[0] == 403
    assert fetch(f"{server.url}/admin/status", Authorization="Bearer ")[0] == 403


def check_disconnects_and_the_queue(server):
    create = server.client.completions.create
    with create(n=6, stream=True, **ENDLESS) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            create(**ENDLESS)
    wait_until(lambda: metrics(server)["sequences_total", "cancelled"] == 6, server.process)
    with pytest.raises(openai.APITimeoutError):
        create(n=6, timeout=0.3, **ENDLESS)
    wait_until(lambda: metrics(server)["sequences_total", "cancelled"] > 6, server.process)
    wait_until(lambda: metrics(server)["kv_cache_use_ratio",] == 0, server.process)


def test_the_api_behind_an_expert_cache(model_folder, tmp_path):
    generator = moe_jax.Generator(model_folder)
    with serving(
        model_folder, "--expert_memory=120kB", "--max_batch=4", "--max_queue=6", "--kv_memory=4MB"
    ) as server:
        before = metrics(server)
        assert before["expert_utilization_entropy", "1"] == pytest.approx(3)
        alerts = re.findall(r"expr: (.*)", (ROOT / "scripts" / "alerts.yml").read_text())
        assert set(re.findall(r"\w+_\w+_\w+", " ".join(alerts))) <= {name for name, *_ in before}
        check_completions(server, generator)
        check_chat(server, generator)
        check_the_evaluation_harness(server, generator, tmp_path)
        check_refusals(server)
        check_disconnects_and_the_queue(server)
        after = metrics(server)
        assert (
            0 < after["router_expert_hit_rate",] < 1 < after["expert_utilization_entropy", "1"] < 3
        )
        assert min(after["disk_stall_seconds_total",], after["token_latency_seconds_count",]) > 0
        server.process.terminate()
        assert "Traceback" not in server.process.communicate(timeout=60)[1]


def test_keys_and_draining(model_folder, tmp_path, command):
    (tmp_path / "keys").write_text("# ours\r\n\r\nfirst-key\r\nsecond-key\r\n", "utf-8-sig")
    (tmp_path / "server.toml").write_text('[admin]\r\ntoken = "third-key"\r\n', "utf-8-sig")
    flags = f"--api_keys={tmp_path / 'keys'}", f"--config={tmp_path / 'server.toml'}"
    with serving(model_folder, *flags, "--max_batch=1", key="second-key") as server:
        assert fetch(f"{server.url}/admin/status", Authorization="Bearer first-key")[0] == 401
        assert (
            fetch(f"{server.url}/admin/faults", b"{}", Authorization="Bearer third-key")[0] == 403
        )
        where = flags[1], f"--url={server.url}"
        assert command("rollout", "status", *where)[:2] == (0, "Rollout: none has begun\n")
        assert "no rollout is running" in command("rollout", "abort", *where)[2]
        assert "another server" in command("serve", f"--model={model_folder}", flags[1])[2]
        for path in ("v1/models", "metrics"):
            assert fetch(f"{server.url}/{path}", Authorization="Bearer second")[0] == 401
        stream = server.client.completions.create(stream=True, **ENDLESS | {"max_tokens": 1500})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert len(list(stream)) == 1499
        assert "key" not in server.process.communicate(timeout=60)[1]
        assert server.process.returncode == 0


def test_an_open_address_needs_keys(model_folder, command):
    status, _, errors = command("serve", f"--model={model_folder}", "--host=0.0.0.0")
    assert (status, "needs --api_keys" in errors) == (2, True)


def test_promtool_accepts_the_alerts():
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    result = run(["promtool", "check", "rules", ROOT / "scripts" / "alerts.yml"])
    assert "7 rules found" in result.stdout, result.stderr
