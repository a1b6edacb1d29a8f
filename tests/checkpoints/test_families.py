"""Tiny random checkpoints that transformers writes, and transformers' logits for them."""

import json

import numpy as np
import pytest
from helpers import assert_close, random_model

import moe_jax
from moe_jax.checkpoints.hf_config import effective_settings, from_transformers
from moe_jax.registry import FAMILIES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(2, 50, (2, 21))
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2}
QWEN = EXPERTS | {"moe_intermediate_size": 8}
OWN_SIZES = {
    "granitemoe": {"num_local_experts": 12},
    "mixtral": EXPERTS | {"head_dim": 8},
    "olmoe": EXPERTS,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": QWEN,
}
MOE_FAMILIES = list(OWN_SIZES)


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **values}}


SHORT = {"original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
THREE = {"num_hidden_layers": 3}
COMMON = {"rms_norm_eps": 0.1, "tie_word_embeddings": True, "num_experts_per_tok": 3}
COMMON |= {"num_key_value_heads": 1} | rope("yarn", factor=4.0, **SHORT)
CHANGES = [
    *((family, COMMON) for family in MOE_FAMILIES),
    *((family, {"head_dim": 6}) for family in MOE_FAMILIES if family != "olmoe"),
    *((f, {"attention_bias": True}) for f in ("granitemoe", "olmoe", "qwen3_moe", "llama")),
    *((f, {"norm_topk_prob": True}) for f in ("olmoe", "qwen2_moe", "qwen3_moe")),
    *(("granitemoe", {f"{n}_multiplier": 0.3}) for n in ("attention", "embedding", "residual")),
    ("granitemoe", {"logits_scaling": 6}),
    ("mixtral", {"sliding_window": 5}),
    ("mixtral", {"num_experts_per_tok": 1}),
    ("mixtral", rope("linear", factor=3.0)),
    ("mixtral", rope("dynamic", factor=3.0) | {"max_position_embeddings": 12}),
    ("mixtral", rope("yarn", factor=4.0, beta_fast=2, beta_slow=0.3, truncate=False, **SHORT)),
    ("mixtral", rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=0.5, **SHORT)),
    ("mixtral", rope("yarn", factor=4.0, attention_factor=0.7, **SHORT)),
    ("llama", rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **SHORT)),
    ("mistral", {"sliding_window": 5}),
    ("olmoe", {"clip_qkv": 0.5}),
    ("qwen2_moe", {"qkv_bias": False}),
    ("qwen2_moe", WINDOW | THREE | {"max_window_layers": 2}),
    (
        "qwen2_moe",
        WINDOW | {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    ("qwen2_moe", THREE | {"decoder_sparse_step": 2}),
    ("qwen3_moe", WINDOW),
    ("qwen3_moe", {"sliding_window": 5}),
    ("qwen3_moe", THREE | {"mlp_only_layers": [1]}),
]


def write(folder, family, changes=None, **options):
    values = SIZES | OWN_SIZES.get(family, {}) | json.loads(json.dumps(changes or {}))
    config = transformers.AutoConfig.for_model(family, **values)
    peer = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for weight in peer.parameters():
        weight.data.normal_(*((1, 0.3) if weight.ndim == 1 else (0, weight.shape[-1] ** -0.5)))
    peer.save_pretrained(folder, **options)
    return folder


def their_logits(folder):
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return peer(torch.tensor(TOKENS)).logits.detach()


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "changes"), CHANGES, ids=lambda v: v if isinstance(v, str) else next(iter(v))
)
def test_logits_match_in_and_out(family, changes, tmp_path):
    folder = write(tmp_path / "in", family, changes)
    expected, model = their_logits(folder), moe_jax.load(folder)
    assert_close(model(TOKENS).logits, expected, 1e-4)
    assert moe_jax.export(model, tmp_path / "out") == family
    assert_close(their_logits(tmp_path / "out"), expected, 1e-5)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_fused_and_per_expert_layouts_and_shards_load_alike(family, tmp_path):
    whole = write(tmp_path / "a", family)
    fused = write(tmp_path / "b", family, save_original_format=False, max_shard_size="20KB")
    index = (fused / "model.safetensors.index.json").read_text()
    assert "gate_up_proj" in index
    assert b"gate_up_proj" not in (whole / "model.safetensors").read_bytes()
    assert_close(moe_jax.load(fused), moe_jax.load(whole), 0)
    assert_close(moe_jax.load(fused)(TOKENS).logits, their_logits(whole), 1e-4)


@pytest.mark.parametrize("family", list(FAMILIES.entries()))
def test_a_key_that_is_left_out_has_transformers_default(family):
    spelled_out = transformers.AutoConfig.for_model(family).to_dict()
    bare, full = (from_transformers(values)[1:] for values in ({"model_type": family}, spelled_out))
    assert effective_settings(*bare) == effective_settings(*full)
    assert bare[0].max_positions == full[0].max_positions


def test_the_spellings_of_transformers_4(tmp_path):
    def older(config):
        del config["rope_parameters"], config["layer_types"], config["qkv_bias"]
        config |= {"rope_theta": 50, "rope_scaling": {"type": "yarn", "factor": 4.0, **SHORT}}

    folder = write(tmp_path, "qwen2_moe", WINDOW | THREE)
    before = their_logits(folder)
    edit_config(folder, older)
    assert not np.allclose(before, their_logits(folder), atol=1e-2)
    assert_close(moe_jax.load(folder)(TOKENS).logits, their_logits(folder), 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_keep_their_dtype_and_are_computed_in_float32(dtype, tmp_path):
    wide = transformers.AutoModelForCausalLM.from_pretrained(write(tmp_path / "a", "qwen2_moe"))
    wide.to(getattr(torch, dtype)).save_pretrained(tmp_path / "b")
    model = moe_jax.load(tmp_path / "b")
    assert model.blocks[0].ffn.experts.up.dtype == model.embedding.dtype == dtype
    assert_close(model(TOKENS).logits, their_logits(tmp_path / "b"), 1e-4)


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    folder = write(tmp_path, "mixtral")
    edit_config(folder, lambda config: config.update(tie_word_embeddings=True))
    assert_close(moe_jax.load(folder)(TOKENS).logits, their_logits(folder), 1e-4)


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({"moe.top_k": 1}, "qwen2_moe"),
        ({"moe.num_shared_experts": 2, "model.dense_layers": [0]}, "qwen2_moe"),
        ({"model.dense_layers": [0, 1], "model.tie_embeddings": True}, "llama"),
    ],
)
def test_our_own_models_export(changes, family, tmp_path):
    model = random_model(changes)
    assert moe_jax.export(model, tmp_path) == family
    assert_close(model(TOKENS).logits, their_logits(tmp_path), 1e-4)
