"""Random weights in every format, each with what the format's own library makes of it."""

import gguf
import jax
import ml_dtypes
import numpy as np
from helpers import assert_close

from moe_jax.checkpoints.gguf.blocks import BLOCKS
from moe_jax.kernels.conversion import converted
from moe_jax.kernels.cpu import linear
from moe_jax.quantization import FORMATS
from moe_jax.quantization.layout import as_words, in_panels
from moe_jax.quantization.quantized import from_panels


def random_blocks(kind, shape, seed=0):
    """Bytes of a type of llama.cpp, in which every bit is random but for the scales' exponents."""
    rng = np.random.default_rng(seed)
    kind = gguf.GGMLQuantizationType[kind]
    data = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    scales = data.view(BLOCKS[kind.name].layout)["scales"]
    is_exponent = scales.dtype == np.uint8
    scales[...] = rng.uniform(*((120, 123) if is_exponent else (0.5, 1)), scales.shape)
    if not is_exponent:  # So that the weights keep the variance of their inputs.
        scales /= gguf.dequantize(data, kind).std() * shape[-1] ** 0.5
    return data, gguf.dequantize(data, kind)


def random_weight(name, shape, seed=0):
    """A `Quantized` matrix and its values."""
    rng = np.random.default_rng(seed)
    if name.upper() in BLOCKS:
        data, values = random_blocks(name.upper(), shape, seed)
        return BLOCKS[name.upper()].decode(data), values
    if name != "fp8":
        weight = converted(rng.normal(0, shape[1] ** -0.5, shape).astype("f"), FORMATS[name])
        return weight, converted(weight, np.float32)
    codes = rng.choice([code for code in range(256) if code % 128 != 127], shape).astype(np.uint8)
    scales = rng.uniform(1e-4, 1e-3, (shape[0], -(-shape[1] // 128))).astype("f")
    values = codes.view(ml_dtypes.float8_e4m3fn) * scales.repeat(128, 1)[:, : shape[1]]
    return from_panels(FORMATS[name], shape, as_words(codes), in_panels(scales)), values


def whole_activations(tokens, depth):
    """Values that 8 and 16 bits hold all but exactly, so that a tight tolerance finds any slip."""
    rng = np.random.default_rng(0)
    x = rng.integers(-127, 128, (tokens, depth)).astype("f")
    x[:, ::32] = 127
    return x * 2.0 ** rng.integers(-20, 20, (tokens, 1)).astype("f")


def check_cpu_product(name):
    for tokens, out, depth in [(1, 37, 256), (3, 16, 512), (7, 5, 256), (29, 70, 768)]:
        depth -= 43 if name in ("int4", "int8", "fp8") else 0
        weight, values = random_weight(name, (out, depth))
        x = whole_activations(tokens, depth)
        (y,) = jax.jit(linear.products)(x, (weight,))
        assert_close(y / x[:, :1], x @ np.float64(values).T / x[:, :1], 5e-5)
    weight, values = random_weight(name, (275, depth))
    dy = np.random.default_rng(0).normal(size=(19, 275)).astype("f")
    assert_close(jax.jit(linear.transposed_product)(dy, weight), dy @ np.float64(values))
