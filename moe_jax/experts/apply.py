"""The dropless expert layer. T tokens of width D each go to K of E experts."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax.config import BACKENDS
from moe_jax.errors import InputError
from moe_jax.experts import xla
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.kernels.derivative import Passes, run_passes
from moe_jax.kernels.varying import vary_like


def compute_capability() -> float:
    """That of the default device if it is an NVIDIA GPU, such as 9.0 for Hopper. Otherwise 0."""
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return float(device.compute_capability) if is_cuda else 0.0


def choose_backend(backend: str, dtype: jax.typing.DTypeLike) -> str:
    """The backend that `backend` stands for here. Refuses one that cannot compute in `dtype`."""
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    name = jnp.dtype(dtype).name
    if backend == "auto":  # Never `mosaic`, until that has passed on real hardware.
        return "cpu" if jax.default_backend() == "cpu" and name != "float64" else "xla"
    if backend == "cpu" and name == "float64":
        raise InputError("the cpu backend cannot compute in float64; use backend='xla'")
    if backend == "mosaic" and name != "bfloat16":
        raise InputError(f"the mosaic backend needs dtype bfloat16; for {name}, use backend='xla'")
    if compute_capability():  # Without a GPU, the program may be being lowered for one.
        check_device(backend)
    return backend


def check_device(backend: str) -> None:
    """Refuses a backend that the default device cannot run, before anything is traced."""
    if backend == "cpu" and jax.default_backend() != "cpu":
        raise InputError(
            f"the cpu backend cannot run on {jax.default_backend()}; use backend='xla'"
        )
    if backend == "mosaic" and compute_capability() != 9.0:
        raise InputError("the mosaic backend needs an NVIDIA Hopper GPU; use backend='xla'")


def check_inputs(params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array) -> None:
    if not isinstance(params, ExpertParams):
        raise TypeError("params must come from ExpertParams.from_weights")
    params.check()
    if x.ndim != 2 or x.shape[1] != params.gate.shape[2]:
        raise ValueError(f"x must be [T, {params.gate.shape[2]}], got {x.shape}")
    if experts.ndim != 2 or len(experts) != len(x) or gates.shape != experts.shape:
        raise ValueError(
            f"experts and gates must both be [{len(x)}, K], got {experts.shape} and {gates.shape}"
        )
    if not jnp.issubdtype(experts.dtype, jnp.integer):
        raise ValueError(f"experts must be integers, got {experts.dtype}")


def apply_experts(
    params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str = "auto"
) -> jax.Array:
    """y[t] = Σₖ gates[t, k] · expert[experts[t, k]](x[t]), with no token dropped.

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
    backend = choose_backend(backend, jnp.result_type(x, *params))
    return _apply(backend, params, x, experts, gates)


@functools.partial(jax.jit, static_argnums=0)
def _apply(
    backend: str, params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array
) -> jax.Array:
    return run_layer(backend_passes(backend, experts.size), params, x, experts, gates)


def for_inputs(params: ExpertParams, dtype: jax.typing.DTypeLike) -> ExpertParams:
    """The weights as they meet inputs of `dtype`. 16-bit ones are widened only as they are read."""
    own = jnp.result_type(*params)
    return params.astype(own if dtype == jnp.float32 and own.itemsize == 2 else dtype)


def run_layer(
    passes: Passes, params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array
) -> jax.Array:
    """Runs `passes` on the arguments of `apply_experts`, brought to the types that they expect."""
    dtype = jnp.result_type(x, *params)
    if not experts.size:
        return jnp.zeros_like(x, dtype)
    gates = gates.astype(jnp.promote_types(dtype, jnp.float32))
    inputs = Inputs(for_inputs(params, dtype), x.astype(dtype), gates), experts.astype(jnp.int32)
    return run_passes(passes, *vary_like(inputs, inputs))


def backend_passes(backend: str, rows: int) -> Passes:
    """A backend's passes, for calls in which at most `rows` slots are not skipped.

    Every backend saves the same for its backward pass: the pre-activations, in expert order.
    """
    # Imported on first use, since Numba and Pallas are slow to load.
    module = importlib.import_module(f"moe_jax.experts.{backend}")
    functions = module.forward, module.backward, xla.plain
    bound: list[Any] = [functools.partial(function, rows) for function in functions]
    return Passes(*bound)
