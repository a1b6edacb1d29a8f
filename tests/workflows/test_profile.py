import json

import numpy as np
import pytest
from helpers import TINY, assert_close, random_model

import moe_jax
from moe_jax.analysis import measures
from moe_jax.analysis.profiles import findings
from moe_jax.analysis.trace import Trace, TraceWriter
from moe_jax.training import train

MARKUP = '</p><script>alert(1)</script><img src=x onerror="alert(2)"> &amp; {{ 7*7 }}'
CHINESE = "混合专家模型把每个词交给少数几个专家。"
ODD_NAME = "<b>$中文$"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    for domain, content in {"web": MARKUP * 3, ODD_NAME: CHINESE * 3}.items():
        (root / domain).mkdir()
        (root / domain / "a.txt").write_text(content, "utf-8")
    return root


def test_a_runs_profile_in_a_browser(text, corpus_folder, tmp_path, command, open_page):
    changes = {
        "data.path": str(corpus_folder),
        "checkpoint_every": 2,
        "optimizer.learning_rate": 0.03,
    }
    train(TINY | changes, tmp_path / "run")
    flags = [f"--model={tmp_path / 'run'}", f"--data={text}", "--seq_len=300"]
    status, output, _ = command("profile", *flags, f"--out={tmp_path / 'out'}")
    assert status == 0
    assert all(words in output for words in ("collapsed", "dead", "at k = 1", "At step 2"))

    model, trace = moe_jax.load(tmp_path / "run"), Trace(tmp_path / "out" / "trace.parquet")
    tokens, load = trace.head(10**6), 0
    for domain, content in {"web": MARKUP * 3, ODD_NAME: CHINESE * 3}.items():
        own = tokens.domain == trace.domains.index(domain)
        routing = model([list(content.encode())]).routing
        assert bytes(tokens.token[own].tolist()).decode() == content
        assert_close(
            (tokens.experts[own, 0], tokens.gates[own, 0]),
            (routing.experts[0, 0], routing.gates[0, 0]),
        )
        load += routing.load
    assert json.loads((tmp_path / "out" / "usage.json").read_text())["load"] == load.tolist()
    assert np.nanmean(tokens.loss) == pytest.approx(
        json.loads(command("evaluate", *flags, "--json")[1])["loss"]
    )

    assert command("profile", *flags[:2], f"--out={tmp_path / 'short'}")[0] == 0  # Many windows.
    short = Trace(tmp_path / "short" / "trace.parquet").head(10**6)
    assert (
        bytes(short.token[short.domain == trace.domains.index("web")].tolist()).decode()
        == MARKUP * 3
    )

    shown = open_page(tmp_path / "short" / "report.html", images=9)
    assert all(words in shown for words in (MARKUP, CHINESE, ODD_NAME))
    assert shown.index("collapsed") < shown.index("Load and entropy")


def test_findings_name_a_collapsed_layer_and_twin_experts(text, tmp_path):
    model = random_model({"moe.top_k": 1, "model.num_layers": 3, "model.dense_layers": 0})
    model.blocks[2].ffn.router.weight[...] *= 0
    for weight in (experts := model.blocks[1].ffn.experts).gate, experts.up, experts.down:
        weight[5] = weight[3]
    profile = moe_jax.profile(model, text / "web", tmp_path, seq_len=300)
    said = " ".join(findings(profile))
    assert profile.by_k[1] == moe_jax.evaluate(model, text / "web", seq_len=256)
    assert "Collapsed layers: 2." in said
    assert "3 and 5 of layer 1, at a cosine of 1.00. Pairs over 0.9: 1." in said
    assert "k cannot be lowered" in said


def test_measures_equal_plain_loops_over_a_trace_in_many_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("moe_jax.analysis.trace._PART_VALUES", 1000)
    rng, writer, windows = np.random.default_rng(0), TraceWriter(tmp_path / "t", [1, 4], 5, 2), []
    for number, length in enumerate([40, 3, 70, 2, 50]):
        tokens, experts = rng.integers(0, 6, length), rng.random((length, 2, 5)).argsort()[..., :2]
        writer.add("ab"[number % 2], tokens, np.ones(length), experts, experts / 8)
        windows.append(
            [(number % 2, token, set(e[1])) for token, e in zip(tokens, experts, strict=True)]
        )
    writer.close()
    trace, rows = Trace(tmp_path / "t"), [row for window in windows for row in window]
    assert len(list(trace)) > 1

    def overlap(field):
        """Each token's mean share of experts in common with the others of its group."""
        return np.mean(
            [
                np.mean([len(a[2] & b[2]) / 2 for b in rows if b is not a and a[field] == b[field]])
                for a in rows
            ]
        )

    by_domain = measures.specialisation(measures.domain_load(trace), measures.domain_sizes(trace))
    assert by_domain[1] == pytest.approx(overlap(0))
    vocabulary = measures.vocabulary_load(trace)
    by_token = measures.specialisation(vocabulary.load, vocabulary.counts)
    assert by_token[1] == pytest.approx(overlap(1))
    assert measures.coactivation(trace)[1, 3, 0] == pytest.approx(
        np.mean([0 in e for *_, e in rows if 3 in e])
    )
    apart = [
        len(a[2] & b[2]) / 2 for window in windows for a, b in zip(window, window[4:], strict=False)
    ]
    assert measures.locality(trace)[2, 1] == pytest.approx(np.mean(apart))


def test_hit_rates_come_from_all_over_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(measures, "_SIMULATED_CHOICES", 512)
    writer = TraceWriter(tmp_path / "t", [0], 4, 1)
    for experts in (np.zeros(1024, int), np.arange(1024) % 4):  # One slot serves all, then none.
        writer.add("a", experts, np.ones(1024), experts[:, None, None], np.ones((1024, 1, 1)))
    writer.close()
    trace = Trace(tmp_path / "t")
    rates = measures.hit_rates(trace, measures.domain_load(trace)[0], [1, 4])
    assert_close(rates, np.array([0.5, 0.625, 1, 1]).tolist(), 0.01)
