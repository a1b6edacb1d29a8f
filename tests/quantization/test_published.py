"""Safetensors in FP8 blocks and MXFP4, against the values that ml_dtypes gives their codes."""

import json

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, random_model
from published import edit_config, write
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax.errors import InputError
from moe_jax.kernels.conversion import converted
from moe_jax.trees import map_leaves

TOKENS = [[3, 1, 4, 1, 5]]
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
PACKED = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
FUSED = {"model.residual_scale": 0.5}  # Only Granite has that, and its experts are stacks.


def as_fp8(name, weight, rng):
    *stack, rows, columns = weight.shape
    scales = rng.uniform(0.002, 0.01, (*stack, -(-rows // 128), -(-columns // 128))).astype("f")
    each = scales.repeat(128, -2).repeat(128, -1)[..., :rows, :columns]
    codes = (weight / each).astype(ml_dtypes.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes * each


def as_mxfp4(name, weight, rng, is_packed=False):
    scales = rng.integers(121, 124, (*weight.shape[:-1], weight.shape[-1] // 32), np.uint8)
    each = np.float32(scales.view(ml_dtypes.float8_e8m0fnu)).repeat(32, -1)
    codes = (weight / each).astype(ml_dtypes.float4_e2m1fn)
    pairs = codes.view(np.uint8)[..., ::2] | codes.view(np.uint8)[..., 1::2] << 4
    if is_packed:
        return {f"{name}_packed": pairs, f"{name}_scale": scales}, codes * each
    blocks = pairs.reshape(*scales.shape, 16)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, codes * each


def write_both(folder, changes, quantization, encode):
    """A quantised checkpoint, and one of the same values as floats."""
    model = random_model({"model.d_model": 160, "moe.d_expert": 96, "moe.num_experts": 3} | changes)
    rng = np.random.default_rng(0)
    for own in ("floats", "quantised"):
        moe_jax.export(model, folder / own)
    floats = load_file(folder / "floats/model.safetensors")
    quantised = {}
    for name, weight in floats.items():
        tensors = {name: weight}
        if "_proj" in name or "experts" in name or "_linear" in name:
            tensors, floats[name] = encode(name, weight, rng)
        quantised |= tensors
    save_file(floats, folder / "floats/model.safetensors")
    save_file(quantised, folder / "quantised/model.safetensors")
    config = folder / "quantised/config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization})
    )
    return quantised


@pytest.mark.parametrize(
    ("format", "changes", "quantization", "encode"),
    [
        ("fp8", {}, FP8, as_fp8),
        ("fp8", FUSED, FP8, as_fp8),
        ("mxfp4", FUSED, {"quant_method": "mxfp4"}, as_mxfp4),
        ("mxfp4", {}, PACKED, lambda *arguments: as_mxfp4(*arguments, is_packed=True)),
    ],
)
def test_nothing_is_rounded_again(format, changes, quantization, encode, tmp_path):
    write_both(tmp_path, changes, quantization, encode)
    floats, model = (moe_jax.load(tmp_path / own) for own in ("floats", "quantised"))
    assert (model.blocks[1].ffn.experts.up.dtype.name, model.embedding.dtype) == (format, "float32")
    assert_close(map_leaves(lambda weight: converted(weight, "float32"), model), floats, 0)
    assert_close(moe_jax.load(tmp_path / "quantised", "float32"), floats, 0)
    assert_close(model(TOKENS).logits, floats(TOKENS).logits, 1e-4 if format == "fp8" else 3e-2)
    smaller = moe_jax.load(tmp_path / "quantised", "int4")
    assert smaller.blocks[1].ffn.experts.up.dtype.name == {"fp8": "int4"}.get(format, format)
    assert smaller.blocks[1].mixer.keys.dtype.name == format


@pytest.mark.parametrize(
    ("quantization", "scales", "cause"),
    [
        (FP8, np.ones((1, 1), "f"), "q_proj.weight and its scales are not fp8"),
        (FP8, None, "q_proj.weight is float8_e4m3fn"),
        (FP8 | {"weight_block_size": None}, None, "fp8 without blocks"),
        (PACKED | {"format": "nvfp4-pack-quantized"}, None, "nvfp4-pack-quantized"),
    ],
)
def test_what_is_not_read_is_refused_by_name(quantization, scales, cause, tmp_path):
    tensors = write_both(tmp_path, {}, quantization, as_fp8)
    tensors["model.layers.0.self_attn.q_proj.weight_scale_inv"] = scales
    kept = {name: array for name, array in tensors.items() if array is not None}
    save_file(kept, tmp_path / "quantised/model.safetensors")
    with pytest.raises(InputError, match=cause):
        moe_jax.load(tmp_path / "quantised")


def test_gpt_oss_in_mxfp4_has_its_matrices_the_other_way_round(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 3}
    floats, quantised = (write(tmp_path / own, "gpt_oss", sizes) for own in ("floats", "quantised"))
    tensors = load_file(floats / "model.safetensors")
    packed = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        pair, values = as_mxfp4(name, packed.pop(name).mT.copy(), np.random.default_rng(0))
        packed |= pair
        tensors[name] = np.ascontiguousarray(values.mT, np.float32)
    save_file(tensors, floats / "model.safetensors")
    save_file(packed, quantised / "model.safetensors")
    edit_config(quantised, lambda own: own.update(quantization_config={"quant_method": "mxfp4"}))
    assert moe_jax.load(quantised).blocks[0].ffn.experts.up.dtype.name == "mxfp4"
    assert_close(moe_jax.load(quantised, "float32"), moe_jax.load(floats), 0)


def test_deepseek_in_fp8_has_blocks_that_span_keys_and_values(tmp_path):
    sizes = {"qk_nope_head_dim": 48, "v_head_dim": 48}
    floats, quantised = (write(tmp_path / n, "deepseek_v3", sizes) for n in ("floats", "quantised"))
    tensors = load_file(floats / "model.safetensors")
    packed = dict(tensors)
    for name in [name for name in tensors if "_proj" in name]:
        pair, tensors[name] = as_fp8(name, tensors[name], np.random.default_rng(0))
        packed |= pair
    save_file(tensors, floats / "model.safetensors")
    save_file(packed, quantised / "model.safetensors")
    edit_config(quantised, lambda own: own.update(quantization_config=FP8))
    model = moe_jax.load(quantised)
    assert model.blocks[0].mixer.values.dtype.name == "fp8"
    assert_close(map_leaves(lambda own: converted(own, "float32"), model), moe_jax.load(floats), 0)
