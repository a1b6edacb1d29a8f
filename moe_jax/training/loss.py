"""Cross-entropy, a few positions at a time, so that a large vocabulary's logits are never whole."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from moe_jax.data import Batch
from moe_jax.errors import require
from moe_jax.model import Transformer
from moe_jax.model.block import packing
from moe_jax.model.depth import BlockInputs, run_blocks, scan_blocks
from moe_jax.model.moe import RoutingOptions
from moe_jax.parallel.sharding import axes_size, gathered
from moe_jax.parameters import is_trained
from moe_jax.routing import Controls, Routing
from moe_jax.trees import PyTree

LOGITS_AT_ONCE = 1 << 27  # On each device.


class Losses(NamedTuple):
    """Cross-entropy in nats, summed over the predictions that count."""

    total: jax.Array
    by_row: jax.Array  # [B], which has no gradient.


class _Targets(NamedTuple):
    tokens: jax.Array  # [B, S]
    has_loss: jax.Array


def _cross_entropy(logits: jax.Array, targets: _Targets) -> Losses:
    # Picking the target by comparison, not by index, leaves a split vocabulary where it is.
    is_target = targets.tokens[..., None] == jnp.arange(logits.shape[-1])[None, None]
    losses = jax.nn.logsumexp(logits, axis=-1) - logits.sum(-1, where=is_target)
    by_row = losses.sum(1, where=targets.has_loss)
    return Losses(by_row.sum(), jax.lax.stop_gradient(by_row))


def _of_chunk(
    graph: nnx.GraphDef, params: nnx.State, rest: nnx.State, x: jax.Array, targets: _Targets
) -> Losses:
    return _cross_entropy(nnx.merge(graph, params, rest).unembed(x), targets)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _of_chunks(
    graph: nnx.GraphDef, params: nnx.State, rest: nnx.State, x: jax.Array, targets: _Targets
) -> Losses:
    """x and the targets have the chunks on their first axis."""
    each = jax.lax.map(lambda chunk: _of_chunk(graph, params, rest, *chunk), (x, targets))
    return jax.tree.map(lambda losses: losses.sum(0), each)


def _with_gradients(
    graph: nnx.GraphDef, params: nnx.State, rest: nnx.State, x: jax.Array, targets: _Targets
) -> tuple[Losses, PyTree]:
    """Takes each chunk's gradient while its logits are there, so that none are computed twice."""
    gradient = jax.value_and_grad(_of_chunk, argnums=(1, 3), has_aux=True)

    def step(sums: nnx.State, chunk: PyTree) -> tuple[nnx.State, PyTree]:
        losses, (d_params, dx) = gradient(graph, params, rest, *chunk)
        return optax.tree.add(sums, d_params), (Losses(*losses), dx)

    d_params, (each, dx) = jax.lax.scan(step, optax.tree.zeros_like(params), (x, targets))
    return jax.tree.map(lambda losses: losses.sum(0), each), (d_params, dx)


def _scaled(_graph: nnx.GraphDef, gradients: PyTree, d_losses: Losses) -> PyTree:
    d_params, dx = jax.tree.map(lambda g: (d_losses.total * g).astype(g.dtype), gradients)
    return d_params, None, dx, None


_of_chunks.defvjp(_with_gradients, _scaled)


def _chunk_count(positions: int, logits: int) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    per_device = logits / axes_size(mesh, mesh.axis_names)
    return min(positions, math.ceil(per_device / LOGITS_AT_ONCE))


def real_tokens(batch: Batch) -> jax.Array:
    """[B, S] False for padding."""
    return jnp.arange(batch.tokens.shape[1] - 1)[None] < batch.lengths[:, None]


def loss_mask(batch: Batch) -> jax.Array:
    """[B, S] which predictions count."""
    return real_tokens(batch) if batch.has_loss is None else jnp.asarray(batch.has_loss)


def batch_losses(
    model: Transformer,
    batch: Batch,
    *,
    key: jax.Array | None = None,
    noise: ArrayLike | None = None,
    controls: Controls | None = None,
    by_layer: Controls | None = None,
    scan_layers: bool = False,
) -> tuple[Losses, Routing | None]:
    """The loss of predicting each of a batch's tokens from those before it, and their routing."""
    inputs = batch.tokens[:, :-1]
    rows, positions = jnp.shape(inputs)
    targets = _Targets(jnp.asarray(batch.tokens[:, 1:]), loss_mask(batch))
    within = None if batch.positions is None else jnp.asarray(batch.positions)
    if type(model).__call__ is not Transformer.__call__:
        require(
            by_layer is None,
            f"{type(model).__name__} overrides __call__, so optimizer.balance_over cannot be batch",
        )
        packed = packing(model, within)
        logits, routing = model(
            inputs, lengths=batch.lengths, key=key, noise=noise, controls=controls, **packed
        )
        return _cross_entropy(logits, targets), routing
    options = RoutingOptions(
        mask=real_tokens(batch), key=key, step=0, noise=noise, controls=controls
    )
    run = scan_blocks if scan_layers else run_blocks
    x = model.embed(jnp.asarray(inputs))
    x, routing = run(model.config, BlockInputs(options, by_layer, within), x, list(model.blocks))
    count = _chunk_count(positions, inputs.size * model.config.vocab_size)
    if count == 1:
        return _cross_entropy(model.unembed(x), targets), routing

    def in_chunks(array: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, -positions % count), *[(0, 0)] * (array.ndim - 2)]
        padded = jnp.pad(array, padding, mode="edge" if array.ndim > 2 else "constant")
        return padded.reshape(rows, count, -1, *array.shape[2:]).swapaxes(0, 1)

    graph, params, *rest = nnx.split(gathered(model.without_blocks()), is_trained, ...)
    return _of_chunks(graph, params, *rest, *jax.tree.map(in_chunks, (x, targets))), routing
