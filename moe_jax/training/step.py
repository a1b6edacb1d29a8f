"""One training step, as a pure function of the state and a batch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from moe_jax.config import Config
from moe_jax.data import Batch
from moe_jax.model import Transformer
from moe_jax.model.surgery import transplant
from moe_jax.routing import Routing, auxiliary_loss, noise_scale
from moe_jax.training.optimizer import adamw_step, group_norms, init_moments, rate_factor
from moe_jax.training.trainable import trainable, trained_layers, with_trainable


class TrainState(NamedTuple):
    """All that a run needs to go on. Its batches and noise follow from the step number."""

    model: Transformer
    moments: Any
    step: jax.Array  # Steps done, skipped ones included.
    skipped: jax.Array
    skipped_in_a_row: jax.Array


class Totals(NamedTuple):
    """A batch's statistics, in a form that adds up over microbatches. L counts MoE layers."""

    tokens: jax.Array
    loss: jax.Array  # Cross-entropy in nats, and the router losses, weighted by share of tokens.
    balance_loss: jax.Array | None = None
    z_loss: jax.Array | None = None
    load: jax.Array | None = None  # [L, E]
    dropped: jax.Array | None = None  # [L]


def _keys(seed: Any) -> tuple[jax.Array, jax.Array]:
    init_key, noise_key = jax.random.split(jax.random.key(seed))
    return init_key, noise_key


def init_state(config: Config, source: Transformer | None = None, seed: Any = None) -> TrainState:
    """The state before the first step. What `source` has, it starts from; the rest is random."""
    model = Transformer(
        config.model, config.moe, rngs=nnx.Rngs(_keys(config.seed if seed is None else seed)[0])
    )
    model = model if source is None else transplant(source, model)
    moments = init_moments(trainable(config.finetune, model))
    return TrainState(model, moments, *(jnp.zeros((), jnp.int32) for _ in range(3)))


def row_losses(
    model: Transformer, batch: Batch, **options: Any
) -> tuple[jax.Array, Routing | None]:
    """[B] cross-entropy summed over each row's real tokens, and their routing."""
    inputs, targets = batch.tokens[:, :-1], batch.tokens[:, 1:]
    logits, routing = model(inputs, lengths=batch.lengths, **options)
    # Picking the target by comparison, not by index, leaves a split vocabulary where it is.
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])[None, None]
    losses = jax.nn.logsumexp(logits, axis=-1) - logits.sum(-1, where=is_target)
    return losses.sum(1, where=jnp.arange(inputs.shape[1])[None] < batch.lengths[:, None]), routing


def gradients(
    config: Config, model: Transformer, batch: Batch, step: jax.Array
) -> tuple[dict, Totals]:
    """The objective's raw gradient. Every real token weighs the same, whatever its microbatch."""
    tokens, noise = jnp.maximum(batch.lengths.sum(), 1), noise_scale(config.moe, step)

    def objective(params: dict, part: Batch, key: jax.Array) -> tuple[jax.Array, Totals]:
        loss, routing = row_losses(
            with_trainable(config.finetune, model, params), part, key=key, noise=noise
        )
        own_tokens = part.lengths.sum()
        loss, share = loss.sum() / tokens, own_tokens / tokens
        if routing is None:
            return loss, Totals(own_tokens, loss)
        balance, z = share * routing.balance_loss.mean(), share * routing.z_loss.mean()
        totals = Totals(own_tokens, loss, balance, z, routing.load, routing.dropped)
        return loss + share * auxiliary_loss(routing, config.moe), totals

    gradient = functools.partial(
        jax.grad(objective, has_aux=True), trainable(config.finetune, model)
    )
    key, count = jax.random.fold_in(_keys(config.seed)[1], step), config.optimizer.microbatches
    if count == 1:
        return gradient(batch, key)

    # Microbatch i is every count-th row from row i, so it spreads over all shards of the batch.
    parts = jax.tree.map(lambda a: a.reshape(-1, count, *a.shape[1:]).swapaxes(0, 1), batch)
    inputs = parts, jax.random.split(key, count)
    shapes = jax.eval_shape(gradient, *jax.tree.map(lambda a: a[0], inputs))
    zeros = optax.tree.zeros_like(shapes)
    return jax.lax.scan(lambda sums, i: (optax.tree.add(sums, gradient(*i)), None), zeros, inputs)[
        0
    ]


def train_step(
    config: Config, state: TrainState, batch: Batch
) -> tuple[TrainState, Totals, dict[str, jax.Array]]:
    """Returns the next state, the batch's statistics and each group's gradient norm.

    If any gradient is not finite, the step is counted and changes nothing else.
    """
    grads, totals = gradients(config, state.model, batch, state.step)
    norms = group_norms(grads)
    finite = jnp.isfinite(sum(norms.values()) + totals.loss)

    def update(model: Transformer, moments: Any) -> tuple[Transformer, Any]:
        factor = rate_factor(config.optimizer, config.steps, state.step)
        params, moments = adamw_step(
            config.optimizer, factor, trainable(config.finetune, model), moments, grads, norms
        )
        model = with_trainable(config.finetune, model, params)
        if totals.load is not None and config.finetune.train != "experts":
            loads = dict(zip(model.moe_layers, totals.load, strict=True))
            for layer in trained_layers(config.finetune, model):
                model.moe_layers[layer].update_bias(loads[layer])
        return model, moments

    # A branch updates in place, where a select would copy all of the state.
    model, moments = jax.lax.cond(finite, update, lambda *same: same, state.model, state.moments)
    in_a_row = jnp.where(finite, 0, state.skipped_in_a_row + 1)
    return (
        TrainState(model, moments, state.step + 1, state.skipped + ~finite, in_a_row),
        totals,
        norms,
    )
