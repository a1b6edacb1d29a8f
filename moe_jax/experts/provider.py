"""Where a layer's experts come from in inference: arrays, a mesh, or a cache's memory."""

import dataclasses
import functools
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from moe_jax.experts.apply import backend_module, expert_backend, for_inputs
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.kernels.backends import uses_hopper_quantized
from moe_jax.trees import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InPlace:
    """E experts anywhere in this process's memory, for float32 tokens and the `cpu` kernel only.

    The kernel waits while an expert's state is LOADING. If it is FAILED, its tokens get NaN.
    """

    like: ExpertParams  # Of no experts, for their form, shapes and dtype.
    addresses: Array  # Each expert's row, as `kernels.cpu` describes it, viewed as uint32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spread:
    """Experts that are split evenly over all devices of the mesh, each whole on one device.

    Every device has all tokens, computes the slots whose experts it holds, and adds to one sum.
    """

    params: ExpertParams


Provider = ExpertParams | InPlace | Spread


def _in_cpu_kernel(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, guard: bool
) -> tuple[jax.Array, jax.Array]:
    from moe_jax.experts.cpu import curve_of, kernel  # Numba is slow to import.

    assert not isinstance(provider, Spread)
    params = provider.like if isinstance(provider, InPlace) else provider
    y, _, norms = kernel.forward(
        experts.size,
        tuple(params),
        curve_of(params.form),
        x.astype(jnp.float32),
        experts,
        gates,
        save=False,
        guard=guard,
        addresses=provider.addresses if isinstance(provider, InPlace) else None,
    )
    return y.astype(x.dtype), norms


def _uses_cpu_kernel(provider: Provider, backend: str, x: jax.Array) -> bool:
    if isinstance(provider, ExpertParams):
        return expert_backend(backend, provider.form, x.dtype) == "cpu"
    return True


def is_for_inference(provider: Provider) -> bool:
    """Whether only `apply_provided` can run it."""
    return not isinstance(provider, ExpertParams) or provider.is_quantized


def _device_backend(
    provider: Provider, x: jax.Array, backend: str
) -> tuple[ModuleType, ExpertParams]:
    """The backend that serves it outside the CPU kernel, and the weights as that takes them."""
    assert isinstance(provider, ExpertParams)
    if provider.is_quantized:
        fits = all(uses_hopper_quantized(backend, x.dtype, own) for own in provider.matrices)
        return backend_module("mosaic" if fits else "xla"), provider
    chosen = expert_backend(backend, provider.form, x.dtype)
    return backend_module(chosen), for_inputs(provider, x.dtype)


def _on_one_device(
    provider: Provider,
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
    backend: str,
    distinct: int | None,
    guard: bool,
) -> tuple[jax.Array, jax.Array]:
    if _uses_cpu_kernel(provider, backend, x):
        return _in_cpu_kernel(provider, x, experts, gates, guard)
    module, params = _device_backend(provider, x, backend)
    count = params.shape[0]
    distinct = min(distinct or count, count)
    if not guard:
        y, _ = module.forward(experts.size, Inputs(params, x, gates), experts, False, distinct)
        return y, jnp.zeros(experts.shape, jnp.float32)
    each = module.slot_outputs(params, x, experts, distinct).astype(jnp.float32)
    norms = jnp.linalg.norm(each, axis=-1)
    kept = jnp.where(jnp.isfinite(norms)[..., None], each * gates[..., None], 0)
    return kept.sum(1).astype(x.dtype), norms


def apply_provided(
    provider: Provider,
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
    backend: str,
    distinct: int | None = None,
    guard: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """As `apply_experts`, for any provider, in the dtype of x. It has no gradient.

    `distinct` is the most experts that can be named, if the provider holds more.

    With `guard`, an output whose norm is not finite is left out of its token's sum. The second
    result is then those norms [T, K], before the gates.
    """
    run = functools.partial(_on_one_device, backend=backend, distinct=distinct, guard=guard)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty and isinstance(provider, Spread):  # The caller has set none.
        own = jax.typeof(jax.tree.leaves(provider)[0]).sharding.mesh
        with jax.sharding.use_abstract_mesh(own):
            return apply_provided(provider, x, experts, gates, backend, distinct, guard)
    if mesh.size <= 1 or mesh.manual_axes:
        return run(provider, x, experts, gates)
    whole = PartitionSpec()
    if not isinstance(provider, Spread):  # The compiler cannot place a kernel by itself.
        return jax.shard_map(run, in_specs=whole, out_specs=whole, check_vma=False)(
            provider, x, experts, gates
        )

    def on_each_device(
        params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        count = params.shape[0]
        local = experts - count * jax.lax.axis_index(mesh.axis_names)
        y, norms = run(params, x, jnp.where((local >= 0) & (local < count), local, -1), gates)
        y, norms = jax.lax.psum((y.astype(jnp.float32), norms), mesh.axis_names)
        return y.astype(x.dtype), norms

    specs = (PartitionSpec(mesh.axis_names), whole, whole, whole)
    layer = jax.shard_map(on_each_device, in_specs=specs, out_specs=whole, check_vma=False)
    return layer(provider.params, x, experts, gates)
