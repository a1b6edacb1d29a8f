"""Between floats and quantised weights, on the host. Nothing needs any text to calibrate with."""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.errors import InputError
from moe_jax.quantization import INT4, INT8, DType, Format, Quantized, Weight, is_quantized
from moe_jax.quantization.layout import PANEL, as_words, in_panels
from moe_jax.quantization.quantized import from_panels
from moe_jax.trees import PyTree

_dequantised = jax.jit(Quantized.astype, static_argnums=1)


def _to_int8(matrix: np.ndarray) -> Quantized:
    values = matrix.astype(np.float32)
    with np.errstate(invalid="ignore"):  # A damaged row gets a scale that is not finite.
        scales = np.maximum(values.max(1), -values.min(1))[:, None] * np.float32(1 / 127)
        values /= np.where(scales >= np.finfo(np.float32).tiny, scales, 1)
        codes = np.rint(values, out=values).astype(np.int8)
    return from_panels(INT8, (len(matrix), matrix.shape[1]), as_words(codes), in_panels(scales))


def _quantised(weight: np.ndarray, format: Format) -> Quantized:
    if weight.ndim > 2:
        return jax.tree.map(lambda *own: np.stack(own), *(_quantised(w, format) for w in weight))
    if format == INT8:
        return _to_int8(weight)
    if format != INT4:
        raise InputError(f"weights are read in {format}, but are not quantised to it")
    from moe_jax.kernels.cpu.search import to_int4  # Numba is slow to import.

    return to_int4(weight)


def converted(weight: Weight, dtype: DType) -> PyTree:
    """As `weight.astype(dtype)`, where either side may be quantised."""
    if not isinstance(dtype, Format):
        if is_quantized(weight):
            return np.asarray(_dequantised(weight, jnp.dtype(dtype)))
        return weight.astype(dtype, copy=False)
    format = dtype.with_panel(PANEL)
    if not is_quantized(weight):
        weight = _quantised(np.asarray(weight), format)
    elif weight.dtype.with_panel(PANEL) != format:
        weight = _quantised(converted(weight, np.float32), format)
    return weight if weight.dtype == dtype else weight.with_panel(dtype.panel)
