"""What the experts' kernels do to their rows between the products."""

import numpy as np

from moe_jax.kernels.cpu.runtime import ceil_divide, helper
from moe_jax.kernels.cpu.scalar import ONE, Float, add_in_any_order, narrow, sigmoid, widen

CHUNK_ROWS = 512  # Rows taken at a time, so that their activations stay in cache.

Array = np.ndarray


@helper
def chunk_size(rows: int) -> int:
    return max(1, ceil_divide(rows, max(1, ceil_divide(rows, CHUNK_ROWS))))


@helper
def gather(out: Array, x: Array, slots: Array, top_k: int) -> None:
    for i in range(len(slots)):
        source = x[slots[i] // top_k]
        target = out[i]
        for j in range(len(source)):
            target[j] = source[j]


@helper
def store(target: Array, source: Array) -> None:
    for j in range(len(target)):
        target[j] = narrow(source[j], target)


@helper
def activate(out: Array, gate: Array, up: Array, curve: Array, scale: Float) -> None:
    """scale times the activation that a `GateCurve` describes. NaN passes its limits."""
    slope, cubic, limit, shift = curve[0], curve[1], curve[2], curve[3]
    for j in range(len(out)):
        g = limit if gate[j] > limit else gate[j]
        u = limit if up[j] > limit else up[j]
        u = -limit if u < -limit else u
        out[j] = narrow(scale * g * sigmoid(g * (slope + cubic * g * g)) * (u + shift), out)


@helper
def activate_backward(
    d_gate: Array,
    d_up: Array,
    hidden: Array,
    d_hidden: Array,
    saved: Array,
    curve: Array,
    scale: Float,
) -> Float:
    """Fills one row's pre-activation gradients and scaled activation. Returns scale's gradient."""
    slope = curve[0]
    cubic = curve[1]
    d_scale = np.float32(0)
    for j in range(saved.shape[1]):
        gate = widen(saved[0, j])
        up = widen(saved[1, j])
        bend = cubic * gate * gate
        s = sigmoid(gate * (slope + bend))
        d = d_hidden[j]
        d_scale = add_in_any_order(d_scale, d * gate * s * up)
        hidden[j] = narrow(scale * gate * s * up, hidden)
        d_up[j] = narrow(scale * d * gate * s, d_up)
        steepness = slope + np.float32(3) * bend
        d_gate[j] = narrow(scale * d * up * s * (ONE + gate * steepness * (ONE - s)), d_gate)
    return d_scale
