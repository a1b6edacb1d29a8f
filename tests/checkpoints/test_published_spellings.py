"""The settings and tensors of real published models, which transformers did not write for us.

They are from public copies of each config.json and listings of each checkpoint's headers, most in
github.com/gogongxt/python. Left out are `auto_map`, versions, vision settings and most token ids.
"""
# ruff: noqa: C408

import math
import re
from typing import NamedTuple

import jax.numpy as jnp
import pytest

from moe_jax.checkpoints.hf_config import from_transformers
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.sources import Stored
from moe_jax.model import count_parameters, model_shapes


class Release(NamedTuple):
    """`tensors` has, for each prefix, words of the form `name=shape`, with braces as in a shell.
    A * marks what an FP8 release has in FP8. A tensor without a shape is not to be read."""

    settings: dict
    tensors: dict[str, str]
    parameters: int  # Of the text model, with its buffers and without MTP.
    tensor_count: int | None  # Of the whole checkpoint.
    scale_dtype: str = "float32"


def mlp(prefix, width, hidden):
    inputs = f"{prefix}.{{gate,up}}_proj.weight={hidden}x{width}*"
    return f" {inputs} {prefix}.down_proj.weight={width}x{hidden}* "


def layers(numbers, within="model"):
    return f"{within}.layers.{{{','.join(map(str, numbers))}}}."


def ends(vocab, width, within="model"):
    table = f"weight={vocab}x{width}"
    return f"lm_head.{table} {within}.embed_tokens.{table} {within}.norm.weight={width}"


def deepseek_like(vocab, width, attention, *, depth, dense, sparse, bias=True, mtp=True):
    """`dense` is a count of layers and their width. `sparse` is that of experts, and two widths."""
    (first, d_dense), (experts, d_expert, d_shared) = dense, sparse
    moe = mlp(f"experts.{{0..{experts - 1}}}", width, d_expert) + f"gate.weight={experts}x{width}"
    moe += mlp("shared_experts", width, d_shared) + f"gate.e_score_correction_bias={experts}" * bias
    extra = "{eh_proj,embed_tokens,enorm,hnorm,shared_head.head,shared_head.norm}.weight"
    return {
        "": ends(vocab, width),
        layers(range(depth + mtp)): f"{{input,post_attention}}_layernorm.weight={width}",
        layers(range(depth + mtp)) + "self_attn.": attention,
        layers(range(first)): mlp("mlp", width, d_dense),
        layers(range(first, depth + mtp)) + "mlp.": moe,
        layers([depth]): extra * mtp,
    }


def qwen_like(vocab, within, projections, *, depth, experts, fused=False):
    norms = "{input,post_attention}_layernorm.weight=2048"
    shared = f" {norms} mlp.gate.weight={experts}x2048 mlp.shared_expert_gate.weight=1x2048"
    shared += mlp("mlp.shared_expert", 2048, 512)
    separate = mlp(f"mlp.experts.{{0..{experts - 1}}}", 2048, 512)
    joined = "mlp.experts.gate_up_proj=256x1024x2048 mlp.experts.down_proj=256x2048x512"
    attention = """q_proj.weight=8192x2048* {k,v}_proj.weight=512x2048* o_proj.weight=2048x4096*
        {q,k}_norm.weight=256"""
    delta = " A_log=32 dt_bias=32 conv1d.weight=8192x1x4 norm.weight=128 out_proj.weight=2048x4096*"
    linear = [layer for layer in range(depth) if layer % 4 < 3]
    return {
        "": ends(vocab, 2048, within),
        layers(range(depth), within): (joined if fused else separate) + shared,
        layers(range(3, depth, 4), within) + "self_attn.": attention,
        layers(linear, within) + "linear_attn.": projections + delta,
        "mtp.": "{fc,norm,pre_fc_norm_embedding,pre_fc_norm_hidden}.weight",
        "mtp.layers.0.": separate + shared,
        "mtp.layers.0.self_attn.": attention,
    }


# fmt: off
TEXT = "model.language_model"
USUAL = dict(attention_dropout=0.0, hidden_act="silu", initializer_range=0.02, use_cache=True,
    tie_word_embeddings=False, rms_norm_eps=1e-6)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
QWEN = USUAL | dict(
    hidden_size=2048, num_attention_heads=16, num_key_value_heads=2, head_dim=256,
    full_attention_interval=4, linear_conv_kernel_dim=4, linear_key_head_dim=128,
    linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32,
    moe_intermediate_size=512, shared_expert_intermediate_size=512, mlp_only_layers=[],
    max_position_embeddings=262144, router_aux_loss_coef=0.001)
QWEN_3_5 = dict(model_type="qwen3_5_moe", tie_word_embeddings=False, text_config=QWEN | dict(
    model_type="qwen3_5_moe_text", vocab_size=248320, num_hidden_layers=40, num_experts=256,
    num_experts_per_tok=8, layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 10,
    attention_bias=False, attn_output_gate=True, dtype="bfloat16", mamba_ssm_dtype="float32",
    mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False, eos_token_id=248044,
    rope_parameters=dict(
        rope_type="default", rope_theta=10_000_000, partial_rotary_factor=0.25,
        mrope_interleaved=True, mrope_section=[11, 11, 10])))
QWEN_3_5_INPUTS = """in_proj_qkv.weight=8192x2048* in_proj_z.weight=4096x2048*
    in_proj_{a,b}.weight=32x2048"""
QWEN_VISION = {"model.visual.": """pos_embed.weight patch_embed.proj.{weight,bias}
    merger.{norm,linear_fc1,linear_fc2}.{weight,bias}
    blocks.{0..26}.{attn.qkv,attn.proj,mlp.linear_fc1,mlp.linear_fc2,norm1,norm2}.{weight,bias}"""}
ROUTED = USUAL | dict(attention_bias=False, first_k_dense_replace=1, n_group=1, topk_group=1,
    n_shared_experts=1, norm_topk_prob=True, num_experts_per_tok=8)
YARN = dict(type="yarn", factor=40, original_max_position_embeddings=4096, beta_fast=32,
    beta_slow=1, mscale=1.0, mscale_all_dim=1.0)
DEEPSEEK = ROUTED | dict(
    kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, rope_theta=10000,
    max_position_embeddings=163840, moe_layer_freq=1, aux_loss_alpha=0.001, seq_aux=True,
    pretraining_tp=1, torch_dtype="bfloat16")
V3 = DEEPSEEK | dict(
    hidden_size=7168, num_hidden_layers=61, intermediate_size=18432, moe_intermediate_size=2048,
    q_lora_rank=1536, scoring_func="sigmoid", topk_method="noaux_tc",
    quantization_config=FP8 | dict(fmt="e4m3"))
V3_LATENTS = """ q_a_proj.weight=1536x7168* q_a_layernorm.weight=1536
    kv_a_proj_with_mqa.weight=576x7168* kv_a_layernorm.weight=512"""
GLM = ROUTED | dict(
    rms_norm_eps=1e-5, rope_scaling=None, rope_theta=1_000_000, num_nextn_predict_layers=1)

RELEASES = {
    "Qwen/Qwen3.5-35B-A3B": Release(QWEN_3_5,
        qwen_like(248320, TEXT, QWEN_3_5_INPUTS, depth=40, experts=256, fused=True) | QWEN_VISION,
        34_660_610_688, 1811),
    # No listing was found. That these tensors are in FP8 is inferred, and gives the known count.
    "Qwen/Qwen3.5-35B-A3B-FP8": Release(QWEN_3_5 | dict(
            quantization_config=FP8 | dict(weight_per_tensor=False, act_per_tensor=False)),
        qwen_like(248320, TEXT, QWEN_3_5_INPUTS, depth=40, experts=256) | QWEN_VISION,
        34_660_610_688, 64196, scale_dtype="bfloat16"),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": Release(QWEN | dict(
            model_type="qwen3_next", vocab_size=151936, num_hidden_layers=48, num_experts=512,
            num_experts_per_tok=10, intermediate_size=5120, decoder_sparse_step=1,
            norm_topk_prob=True, output_router_logits=False, partial_rotary_factor=0.25,
            rope_scaling=None, rope_theta=10_000_000, use_sliding_window=False,
            torch_dtype="bfloat16", eos_token_id=151645),
        qwen_like(151936, "model", "in_proj_qkvz.weight=12288x2048 in_proj_ba.weight=64x2048",
            depth=48, experts=512), 79_674_391_296, 75944),
    # No whole listing was found. The vision tower's names are those of gemma-4-31B-it.
    "google/gemma-4-26B-A4B-it": Release(
        dict(model_type="gemma4", audio_config=None, tie_word_embeddings=True,
            eos_token_id=[1, 106], text_config=dict(
            model_type="gemma4_text", vocab_size=262144, hidden_size=2816, num_hidden_layers=30,
            num_attention_heads=16, num_key_value_heads=8, num_global_key_value_heads=2,
            head_dim=256, global_head_dim=512, attention_k_eq_v=True, attention_bias=False,
            layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5, sliding_window=1024,
            enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
            intermediate_size=2112, use_double_wide_mlp=False, num_kv_shared_layers=0,
            hidden_size_per_layer_input=0, vocab_size_per_layer_input=262144, rms_norm_eps=1e-6,
            hidden_activation="gelu_pytorch_tanh", final_logit_softcapping=30.0, eos_token_id=1,
            use_bidirectional_attention="vision", max_position_embeddings=262144,
            tie_word_embeddings=True, dtype="bfloat16", rope_parameters=dict(
                sliding_attention=dict(rope_type="default", rope_theta=1e4),
                full_attention=dict(
                    rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25)))),
        {f"{TEXT}.": "embed_tokens.weight=262144x2816 norm.weight=2816",
         layers(range(30), TEXT): mlp("mlp", 2816, 2112) + """layer_scalar=1
            {input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight=2816
            {pre,post}_feedforward_layernorm_2.weight=2816 post_feedforward_layernorm_1.weight=2816
            router.proj.weight=128x2816 router.scale=2816 router.per_expert_scale=128
            experts.gate_up_proj=128x1408x2816 experts.down_proj=128x2816x704""",
         layers((n for n in range(30) if n % 6 < 5), TEXT) + "self_attn.": """{q,k}_norm.weight=256
            q_proj.weight=4096x2816 {k,v}_proj.weight=2048x2816 o_proj.weight=2816x4096""",
         layers(range(5, 30, 6), TEXT) + "self_attn.": """{q,k}_norm.weight=512
            q_proj.weight=8192x2816 k_proj.weight=1024x2816 o_proj.weight=2816x8192""",
         "model.": """embed_vision.embedding_projection.weight vision_tower.std_{bias,scale}
            vision_tower.patch_embedder.{input_proj.weight,position_embedding_table}""",
         "model.vision_tower.encoder.layers.{0..26}.": """mlp.{gate,up,down}_proj.linear.weight
            {input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight
            self_attn.{q,k,v,o}_proj.linear.weight self_attn.{q,k}_norm.weight"""},
        25_233_141_790, 1013),
    "openai/gpt-oss-20b": Release(USUAL | dict(
            model_type="gpt_oss", vocab_size=201088, hidden_size=2880, num_hidden_layers=24,
            num_attention_heads=64, num_key_value_heads=8, head_dim=64, attention_bias=True,
            layer_types=["sliding_attention", "full_attention"] * 12, sliding_window=128,
            num_local_experts=32, experts_per_token=4, num_experts_per_tok=4, swiglu_limit=7.0,
            intermediate_size=2880, rms_norm_eps=1e-5, router_aux_loss_coef=0.9,
            output_router_logits=False, initial_context_length=4096, eos_token_id=200002,
            max_position_embeddings=131072, rope_theta=150000, rope_scaling=dict(
                rope_type="yarn", factor=32.0, original_max_position_embeddings=4096,
                beta_fast=32.0, beta_slow=1.0, truncate=False),
            quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=[
                "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
                "lm_head"])),
        {"": ends(201088, 2880), layers(range(24)): "{input,post_attention}_layernorm.weight=2880",
         layers(range(24)) + "self_attn.": """sinks=64 q_proj.weight=4096x2880 q_proj.bias=4096
            {k,v}_proj.weight=512x2880 {k,v}_proj.bias=512 o_proj.weight=2880x4096
            o_proj.bias=2880""",
         layers(range(24)) + "mlp.": """router.weight=32x2880 router.bias=32
            experts.gate_up_proj_blocks=32x5760x90x16 experts.gate_up_proj_scales=32x5760x90
            experts.down_proj_blocks=32x2880x90x16 experts.down_proj_scales=32x2880x90
            experts.gate_up_proj_bias=32x5760 experts.down_proj_bias=32x2880"""},
        20_914_757_184, 459),
    "deepseek-ai/DeepSeek-V2-Lite-Chat": Release(DEEPSEEK | dict(
            model_type="deepseek_v2", vocab_size=102400, hidden_size=2048, num_hidden_layers=27,
            num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None, eos_token_id=100001,
            intermediate_size=10944, moe_intermediate_size=1408, n_routed_experts=64,
            n_shared_experts=2, num_experts_per_tok=6, norm_topk_prob=False, topk_method="greedy",
            scoring_func="softmax", routed_scaling_factor=1.0,
            rope_scaling=YARN | dict(mscale=0.707, mscale_all_dim=0.707)),
        deepseek_like(102400, 2048, """q_proj.weight=3072x2048 kv_a_proj_with_mqa.weight=576x2048
            kv_a_layernorm.weight=512 kv_b_proj.weight=4096x512 o_proj.weight=2048x2048""",
            depth=27, dense=(1, 10944), sparse=(64, 1408, 2816), bias=False, mtp=False),
        15_706_484_224, 5291),
    "deepseek-ai/DeepSeek-V3": Release(V3 | dict(
            model_type="deepseek_v3", vocab_size=129280, num_attention_heads=128, ep_size=1,
            num_key_value_heads=128, first_k_dense_replace=3, n_routed_experts=256, n_group=8,
            topk_group=4, routed_scaling_factor=2.5, num_nextn_predict_layers=1, eos_token_id=1,
            rope_scaling=YARN),
        deepseek_like(129280, 7168, """q_b_proj.weight=24576x1536* kv_b_proj.weight=32768x512*
            o_proj.weight=7168x16384*""" + V3_LATENTS,
            depth=61, dense=(3, 18432), sparse=(256, 2048, 2048)), 671_026_419_200, 91991),
    "moonshotai/Kimi-K2-Instruct": Release(V3 | dict(
            model_type="kimi_k2", vocab_size=163840, num_attention_heads=64, eos_token_id=163585,
            num_key_value_heads=64, n_routed_experts=384, routed_scaling_factor=2.827,
            num_nextn_predict_layers=0, max_position_embeddings=131072, rope_theta=50000.0,
            rope_scaling=YARN | dict(factor=32.0, beta_fast=1.0, beta_slow=1.0)),
        deepseek_like(163840, 7168, """q_b_proj.weight=12288x1536* kv_b_proj.weight=16384x512*
            o_proj.weight=7168x8192* rotary_emb.inv_freq=56""" + V3_LATENTS,
            depth=61, dense=(1, 18432), sparse=(384, 2048, 2048), mtp=False),
        1_026_408_232_448, 139644),
    # No listing was found. The tensors are those of GLM-4.5V's text model, and an MTP layer.
    "zai-org/GLM-4.5-Air": Release(GLM | dict(
            model_type="glm4_moe", vocab_size=151552, hidden_size=4096, num_hidden_layers=46,
            num_attention_heads=96, num_key_value_heads=8, head_dim=128, attention_bias=True,
            use_qk_norm=False, partial_rotary_factor=0.5, max_position_embeddings=131072,
            intermediate_size=10944, moe_intermediate_size=1408, n_routed_experts=128,
            routed_scaling_factor=1.0, eos_token_id=[151329, 151336, 151338]),
        deepseek_like(151552, 4096, """q_proj.weight=12288x4096 q_proj.bias=12288
            {k,v}_proj.weight=1024x4096 {k,v}_proj.bias=1024 o_proj.weight=4096x12288""",
            depth=46, dense=(1, 10944), sparse=(128, 1408, 1408)), 106_852_251_264, None),
    "zai-org/GLM-4.7-Flash": Release(
        {k: own for k, own in GLM.items() if k not in ("initializer_range", "use_cache")} | dict(
            model_type="glm4_moe_lite", vocab_size=154880, hidden_size=2048, num_hidden_layers=47,
            num_attention_heads=20, num_key_value_heads=20, q_lora_rank=768, kv_lora_rank=512,
            qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256, partial_rotary_factor=1.0,
            intermediate_size=10240, moe_intermediate_size=1536, n_routed_experts=64,
            num_experts_per_tok=4, routed_scaling_factor=1.8, topk_method="noaux_tc",
            max_position_embeddings=202752, eos_token_id=[154820, 154827, 154829]),
        deepseek_like(154880, 2048, """q_a_proj.weight=768x2048 q_a_layernorm.weight=768
            q_b_proj.weight=5120x768 kv_a_proj_with_mqa.weight=576x2048 kv_a_layernorm.weight=512
            kv_b_proj.weight=8960x512 o_proj.weight=2048x5120""",
            depth=47, dense=(1, 10240), sparse=(64, 1536, 1536)), 29_943_393_920, 9703),
}
# fmt: on


def expanded(pattern):
    names = [""]
    for part in re.split(r"[{}]", pattern):
        first, dots, last = part.partition("..")
        choices = range(int(first), int(last) + 1) if dots else part.split(",")
        names = [f"{name}{choice}" for name in names for choice in choices]
    return names


def headers(release, file):
    is_fp8 = release.settings.get("quantization_config", {}).get("quant_method") == "fp8"
    found = {}
    for prefix, words in release.tensors.items():
        for pattern, _, sizes in (word.partition("=") for word in words.split()):
            shape = tuple(map(int, re.findall(r"\d+", sizes)))
            own = {"": (shape, "uint8" if pattern.endswith(("_blocks", "_scales")) else "bfloat16")}
            if is_fp8 and sizes.endswith("*"):
                blocks = tuple(math.ceil(size / 128) for size in shape)
                own = {"": (shape, "float8_e4m3fn"), "_scale_inv": (blocks, release.scale_dtype)}
            for ending, (size, dtype) in own.items():
                stored = Stored(file, 0, size, jnp.dtype(dtype))
                found |= dict.fromkeys(expanded(prefix + pattern + ending), stored)
    return found


@pytest.mark.parametrize("name", RELEASES)
def test_a_published_model_has_its_count_and_fits_its_tensors(name, tmp_path, monkeypatch):
    release = RELEASES[name]
    family, model, moe = from_transformers(release.settings)
    shapes = model_shapes(model, moe)
    biases = moe.has_selection_bias * moe.num_experts * len(model.moe_layers)
    buffers = biases + model.layer_scales * model.num_layers
    assert count_parameters(shapes).total + buffers == release.parameters

    found = headers(release, tmp_path / "model.safetensors")
    assert release.tensor_count in (len(found), None)
    monkeypatch.setattr("moe_jax.checkpoints.published.find_tensors", lambda _: found)
    settings = release.settings
    if family.has_mtp_layers:  # For speed. The later layers are then skipped as MTP layers are.
        settings, shapes = settings | {"num_hidden_layers": 4}, None
    # This refuses a tensor that is missing, has another shape, or is neither used nor skipped.
    assert Published(tmp_path, tmp_path, settings).locations(shapes)


def test_gemma_4_skips_the_audio_tensors_of_its_smaller_models():
    family, model, _ = from_transformers(RELEASES["google/gemma-4-26B-A4B-it"].settings)
    for name in ("audio_tower.output_proj.bias", "embed_audio.embedding_projection.weight"):
        assert family.skips(f"model.{name}", model.num_layers)
