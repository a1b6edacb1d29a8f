"""Each family against transformers."""

import contextlib

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, random_model
from published import (
    OLDER_FAMILIES,
    TOKENS,
    config_of,
    edit_config,
    randomise,
    text_type,
    their_logits,
    their_model,
    write,
)

import moe_jax
from moe_jax.checkpoints.hf_config import effective_settings, from_transformers
from moe_jax.errors import InputError
from moe_jax.registry import FAMILIES
from moe_jax.trees import named_leaves

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **values}}


SHORT = {"original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
THREE = {"num_hidden_layers": 3}
COMMON = {"rms_norm_eps": 0.1, "tie_word_embeddings": True, "num_experts_per_tok": 3}
COMMON |= {"num_key_value_heads": 1} | rope("yarn", factor=4.0, **SHORT)
GROUPS = {"n_group": 4, "topk_group": 2}
CHANGES = [
    *((family, COMMON) for family in OLDER_FAMILIES),
    *((family, {"head_dim": 6}) for family in OLDER_FAMILIES if family != "olmoe"),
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
    ("qwen3_5_moe", COMMON | {"attention_bias": True, "linear_value_head_dim": 5}),
    ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1], "partial_rotary_factor": 0.5}),
    ("gemma4", {"rms_norm_eps": 0.1}),
    ("gemma4", {"attention_k_eq_v": False, "attention_bias": True, "tie_word_embeddings": False}),
    ("gpt_oss", {"swiglu_limit": 0.7, "swiglu_alpha": 1.2}),
    ("gpt_oss", rope("default") | {"attention_bias": False, "intermediate_size": 32}),
    ("deepseek_v2", rope("yarn", factor=40.0, mscale=0.707, mscale_all_dim=0.707, **SHORT)),
    ("deepseek_v2", {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0} | GROUPS),
    ("deepseek_v3", rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=1.0, **SHORT)),
    ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2}),
    ("glm4_moe", COMMON | GROUPS | {"use_qk_norm": True}),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "rms_norm_eps": 0.1}),
    ("ernie4_5_moe", COMMON | {"head_dim": 6}),
    ("ernie4_5_moe", {"moe_k": 1, "moe_num_shared_experts": 0, "tie_word_embeddings": False}),
    ("ernie4_5_moe", {"moe_layer_end_index": 0, "moe_layer_start_index": 0}),
    ("ernie4_5_moe", {"moe_layer_interval": 2, "num_hidden_layers": 4}),
]


@pytest.mark.parametrize(
    ("family", "changes"), CHANGES, ids=lambda v: v if isinstance(v, str) else next(iter(v))
)
def test_logits_match_in_and_out(family, changes, tmp_path):
    folder = write(tmp_path / "in", family, changes)
    expected, model = their_logits(folder), moe_jax.load(folder)
    assert_close(model(TOKENS).logits, expected, 1e-4)
    assert moe_jax.export(folder, tmp_path / "out") == text_type(family)
    assert_close(their_logits(tmp_path / "out"), expected, 1e-5)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4", "gpt_oss", "deepseek_v3"])
def test_gradients_match(family, tmp_path):
    """transformers' gradients are saved as a model, which puts them in our layout."""
    folder = write(tmp_path / "in", family)
    rng = np.random.default_rng(0)
    tokens = rng.integers(2, 50, (2, 70))  # Longer than a chunk of the delta rule.
    weights = rng.normal(size=(*tokens.shape, 50)).astype("f")
    peer = their_model(folder)
    (peer(torch.tensor(tokens)).logits * torch.tensor(weights)).sum().backward()
    for weight in peer.parameters():
        weight.data += weight.grad
    peer.save_pretrained(tmp_path / "moved")
    model = moe_jax.load(folder)
    expected = named_leaves(jax.tree.map(np.subtract, moe_jax.load(tmp_path / "moved"), model))
    found = named_leaves(jax.jit(jax.grad(lambda own: (own(tokens).logits * weights).sum()))(model))
    trained = named_leaves(nnx.state(model, nnx.Param))
    assert_close(*({name: own[name] for name in trained} for own in (found, expected)), 2e-4)


VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_a_multimodal_checkpoint_gives_its_text_model(family, tmp_path):
    config = transformers.AutoConfig.for_model(
        family, text_config=config_of(family).to_dict(), vision_config=VISION
    )
    peer = randomise(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    peer.save_pretrained(tmp_path)
    assert b"model.language_model." in (tmp_path / "model.safetensors").read_bytes()
    model = moe_jax.load(tmp_path)
    assert_close(model(TOKENS).logits, peer(torch.tensor(TOKENS)).logits.detach(), 1e-4)
    assert model.config.end_tokens == (1,)


@pytest.mark.parametrize(
    ("family", "name", "is_skipped"),
    [
        ("qwen3_next", "mtp.layers.0.mlp.gate.weight", True),
        ("glm4_moe", "model.layers.2.eh_proj.weight", True),
        ("glm4_moe", "model.layers.1.eh_proj.weight", False),
        ("ernie4_5_moe", "model.mtp_block.0.mlp.up_proj.weight", True),
        ("qwen3_moe", "model.layers.1.mlp.gate.weight", False),
    ],
)
def test_only_the_tensors_that_predict_further_tokens_are_skipped(
    family, name, is_skipped, tmp_path
):
    safetensors = pytest.importorskip("safetensors.numpy")
    file = write(tmp_path, family) / "model.safetensors"
    safetensors.save_file(safetensors.load_file(file) | {name: np.ones(3, "f")}, file)
    with contextlib.nullcontext() if is_skipped else pytest.raises(InputError, match=name):
        moe_jax.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma4", "enable_moe_block", False),
        ("gemma4", "num_kv_shared_layers", 1),
        ("gemma4", "hidden_size_per_layer_input", 256),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 4}}),
        ("gemma4", "rope_parameters", {"full_attention": {"rope_type": "linear", "factor": 8}}),
        ("gpt_oss", "layer_types", ["full_attention", "chunked_attention"]),
        ("gpt_oss", "partial_rotary_factor", 0.5),
        ("qwen3_5_moe", "attn_output_gate", False),
        ("qwen3_5_moe", "hidden_act", "gelu"),
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "attention_bias", True),
        ("ernie4_5_moe", "use_bias", True),
        ("ernie4_5_moe", "moe_norm_min", 0.5),
        ("ernie4_5_moe", "moe_layer_interval", 0),
        ("ernie4_5_moe", "hidden_act", "gelu"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(family, key, value):
    with pytest.raises(InputError, match=key):
        from_transformers(config_of(family).to_dict() | {key: value})


@pytest.mark.parametrize("family", [*OLDER_FAMILIES, "qwen3_5_moe", "deepseek_v2", "ernie4_5_moe"])
def test_fused_and_per_expert_layouts_and_shards_load_alike(family, tmp_path):
    whole = write(tmp_path / "a", family)
    fused = write(tmp_path / "b", family, save_original_format=False, max_shard_size="20KB")
    index = (fused / "model.safetensors.index.json").read_text()
    assert "gate_up_proj" in index
    assert b"gate_up_proj" not in (whole / "model.safetensors").read_bytes()
    assert_close(moe_jax.load(fused), moe_jax.load(whole), 0)
    assert_close(moe_jax.load(fused)(TOKENS).logits, their_logits(whole), 1e-4)


GEMMA_MOE = {"enable_moe_block": True, "hidden_size_per_layer_input": 0}
WITHOUT_A_DEFAULT = {
    "gemma4": GEMMA_MOE | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 8},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
}


@pytest.mark.parametrize("family", list(FAMILIES.entries()))
def test_a_key_that_is_left_out_has_transformers_default(family):
    given = WITHOUT_A_DEFAULT.get(family, {})
    spelled_out = transformers.AutoConfig.for_model(text_type(family), **given).to_dict()
    both = {"model_type": family} | given, spelled_out
    bare, full = (from_transformers(values)[1:] for values in both)
    assert effective_settings(*bare) == effective_settings(*full)
    assert bare[0].max_positions == full[0].max_positions


def test_ernie_takes_the_usual_keys_for_its_experts_too(tmp_path):
    folder = write(tmp_path, "ernie4_5_moe")
    usual = {"moe_num_experts": 5, "num_experts": 12, "num_experts_per_tok": 3}
    edit_config(folder, lambda config: config.update(usual))
    assert_close(moe_jax.load(folder)(TOKENS).logits, their_logits(folder), 1e-4)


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
