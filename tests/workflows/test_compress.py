import json

import numpy as np
import pytest
from corpora import write
from helpers import assert_close, random_model

import moe_jax
from moe_jax.analysis.compression import choose_stand_ins, refit
from moe_jax.operations.embeddings import read_embeddings
from moe_jax.routing import Controls
from moe_jax.training import train

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 30))
TEXT = {"max_tokens": 1500, "seq_len": 16}


def test_the_most_alike_merge_and_the_least_important_go():
    similarity = np.eye(5)
    similarity[[0, 1, 1, 2], [1, 0, 2, 1]] = 0.95, 0.95, 0.92, 0.92  # 0 and 2 are not alike.
    importance = np.array([1, 2, 9, 2.5, 0.5])
    assert choose_stand_ins(importance, similarity, 2, 0.9).tolist() == [1, 1, 2, -1, -1]
    assert choose_stand_ins(importance, similarity, 2, np.inf).tolist() == [-1, -1, 2, 3, -1]


def test_only_aligned_merging_joins_shuffled_copies_without_loss(corpus_folder, tmp_path):
    model, rng = (
        moe_jax.upcycle(random_model({"model.dense_layers": (0, 1)}), 4),
        np.random.default_rng(0),
    )
    for layer in model.moe_layers.values():
        gate, up, down = map(np.array, layer.experts.params)
        for e in range(4):
            order, signs = rng.permutation(len(gate[e])), rng.choice([-1, 1], len(gate[e]))
            gate[e], up[e] = gate[e, order], up[e, order] * signs[:, None]
            down[e] = down[e][:, order] * signs
        layer.experts.gate[...], layer.experts.up[...], layer.experts.down[...] = gate, up, down

    def error(method):
        moe_jax.compress(
            model, corpus_folder, tmp_path / method, keep_experts=2, method=method, **TEXT
        )
        return np.abs(moe_jax.load(tmp_path / method)(TOKENS).logits - model(TOKENS).logits).max()

    assert max(error("auto"), error("merge")) < 1e-3 < 0.1 < error("average")


def test_pruning_equals_masking_and_refitting_comes_closer(corpus_folder, tmp_path):
    model = random_model({"model.num_layers": 1})
    result = moe_jax.compress(
        model, corpus_folder, tmp_path, keep_experts=5, method="prune", **TEXT
    )
    small, allowed = moe_jax.load(tmp_path), result.stand_ins[0] >= 0
    assert_close(small(TOKENS).logits, model(TOKENS, controls=Controls(allowed)).logits)

    rng, layer, original = np.random.default_rng(0), small.blocks[0].ffn, model.blocks[0].ffn
    x = (rng.normal(size=(6000, 3)) @ rng.normal(size=(3, 32))).astype("f")  # A narrow domain.
    before = np.linalg.norm(layer(x[5000:]) - original(x[5000:]))
    refit(layer, original, x[:5000])
    assert np.linalg.norm(layer(x[5000:]) - original(x[5000:])) < 0.8 * before


def test_the_command_writes_what_transformers_loads(model_folder, corpus_folder, tmp_path, command):
    flags = "compress", f"--model={model_folder}", f"--data={corpus_folder}", f"--out={tmp_path}"
    assert "from k = 2 to under the model's 8" in command(*flags, "--keep_experts=8")[2]
    scores = json.loads(command(*flags, "--keep_experts=6", "--max_tokens=900", "--json")[1])
    assert 0 < scores["before"]["tokens"] == scores["after"]["tokens"] < 300
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(TOKENS)).logits
    assert_close(moe_jax.load(tmp_path)(TOKENS).logits, theirs.detach().numpy(), 1e-4)


def test_each_tenant_learns_an_embedding(model_folder, corpus_folder, tmp_path, command):
    flags = "tenants", f"--model={model_folder}", f"--data={corpus_folder}", "--seq_len=16"
    flags += f"--out={tmp_path / 'tenants.json'}", "--learning_rate=0.1", "--steps=40"
    status, output, _ = command(*flags)
    assert (status, "no gain" in output) == (0, False)
    embeddings = read_embeddings(tmp_path / "tenants.json", 32)
    assert not np.allclose(embeddings["sums"], embeddings["words"])
    assert "already exists" in command(*flags)[2]

    model = moe_jax.load(model_folder)
    zero, own = (model(TOKENS, controls=Controls(tenant=s * embeddings["sums"])) for s in (0, 1))
    assert_close(zero.logits, model(TOKENS).logits)
    assert (zero.routing.experts != own.routing.experts).any()


def test_the_reported_damage_is_that_on_all_of_the_text(tmp_path):
    letters = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnop"), 8000))
    text = write(tmp_path / "text", {"a_table.txt": "0" * 3000, "prose.txt": letters})
    model = random_model({"model.num_layers": 1})
    model.head[...] = model.head[...].at[ord("0")].multiply(30)  # So the table stands out.
    result = moe_jax.compress(model, text, tmp_path / "out", keep_experts=2, **TEXT)
    for reported, source in ((result.before, model), (result.after, tmp_path / "out")):
        whole = moe_jax.evaluate(source, text, seq_len=16).overall.loss
        table = moe_jax.evaluate(source, text / "a_table.txt", seq_len=16).overall.loss
        assert abs(reported.overall.loss - whole) < abs(table - whole) / 3


@pytest.mark.parametrize(
    "changes",
    [
        {"moe.scores": "sigmoid", "moe.bias_rate": 0.1, "moe.num_shared_experts": 1},
        {"moe.router": "mlp", "moe.router_hidden": 8, "moe.num_groups": 2},
    ],
)
def test_a_model_of_no_family_is_written_as_a_run(corpus_folder, tmp_path, changes):
    model = random_model({"model.num_layers": 1} | changes)
    result = moe_jax.compress(
        model, corpus_folder, tmp_path, keep_experts=6, method="prune", **TEXT
    )
    masked = model(TOKENS, controls=Controls(result.stand_ins[0] >= 0))
    assert_close(moe_jax.load(tmp_path)(TOKENS).logits, masked.logits)
    tuning = {"init_from": str(tmp_path), "data.path": str(corpus_folder), "data.seq_len": 16}
    assert train(tuning | {"steps": 1, "eval_batches": 1}, tmp_path / ".tuned").step == 1
