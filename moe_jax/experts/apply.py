"""The dropless expert layer. T tokens of width D each go to K of E experts."""

import functools
import importlib
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.experts import xla
from moe_jax.experts.forms import Expert, gate_curve
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.kernels.backends import choose_backend
from moe_jax.kernels.derivative import Passes, run_passes
from moe_jax.kernels.varying import vary_like


def expert_backend(backend: str, form: Expert, dtype: DTypeLike) -> str:
    """As `choose_backend`. On CPU, a form that the fused kernel lacks runs on `xla`."""
    chosen = choose_backend(backend, dtype)
    return "xla" if chosen == "cpu" and not gate_curve(form) else chosen


def check_inputs(params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array) -> None:
    if not isinstance(params, ExpertParams):
        raise TypeError("params must come from ExpertParams.from_weights")
    params.check()
    _, _, d_model = params.shape
    if x.ndim != 2 or x.shape[1] != d_model:
        raise ValueError(f"x must be [T, {d_model}], got {x.shape}")
    if experts.ndim != 2 or len(experts) != len(x) or gates.shape != experts.shape:
        raise ValueError(
            f"experts and gates must both be [{len(x)}, K], got {experts.shape} and {gates.shape}"
        )
    if not jnp.issubdtype(experts.dtype, jnp.integer):
        raise ValueError(f"experts must be integers, got {experts.dtype}")


def apply_experts(
    params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str = "auto"
) -> jax.Array:
    """`y[t] = Σₖ gates[t, k] · expert[experts[t, k]](x[t])`, with no token dropped.

    Args:
        params: the experts' weights.
        x: [T, D] tokens.
        experts: [T, K] integers. -1, like any index outside [0, E), skips the slot: it adds
            nothing, whatever its token and gate hold, and gets a zero gradient.
        gates: [T, K] weights.
        backend: "xla" (pure JAX, any device), "cpu" (tuned host kernel), "mosaic" (Hopper GPUs,
            bfloat16) or "auto".

    Returns:
        [T, D], in the common dtype of x and the weights. Sums are taken in float32.
    """
    check_inputs(params, x, experts, gates)
    backend = expert_backend(backend, params.form, jnp.result_type(x, params.matrix_dtype))
    return _apply(backend, params, x, experts, gates)


@functools.partial(jax.jit, static_argnums=0)
def _apply(
    backend: str, params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array
) -> jax.Array:
    return run_layer(backend_passes(backend, experts.size), params, x, experts, gates)


def for_inputs(params: ExpertParams, dtype: DTypeLike) -> ExpertParams:
    """The weights as they meet inputs of `dtype`. 16-bit ones are widened only as they are read."""
    own = params.matrix_dtype
    return params.astype(own if dtype == jnp.float32 and own.itemsize == 2 else dtype)


def run_layer(
    passes: Passes, params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array
) -> jax.Array:
    """Runs `passes` on the arguments of `apply_experts`, brought to the types that they expect."""
    dtype = jnp.result_type(x, params.matrix_dtype)
    if not experts.size:
        return jnp.zeros_like(x, dtype)
    gates = gates.astype(jnp.promote_types(dtype, jnp.float32))
    inputs = Inputs(for_inputs(params, dtype), x.astype(dtype), gates)
    operands = (inputs, experts.astype(jnp.int32))
    return run_passes(passes, *vary_like(operands, operands))


def backend_module(backend: str) -> ModuleType:
    """It is imported on first use, since Numba and Pallas are slow to load.

    Each has a `forward` and a `backward`. Those that run on a device also have `slot_outputs`,
    which gives each slot's output [T, K, D] before its gate. Their `distinct` is the most experts
    that one call can name, which is far fewer than a cache's pool holds.
    """
    return importlib.import_module(f"moe_jax.experts.{backend}")


def backend_passes(backend: str, rows: int) -> Passes:
    """A backend's passes, for calls in which at most `rows` slots are not skipped.

    Every backend saves the same for its backward pass: the pre-activations, in expert order.
    """
    module = backend_module(backend)
    return Passes(
        functools.partial(module.forward, rows),
        functools.partial(module.backward, rows),
        functools.partial(xla.plain, rows),
    )
