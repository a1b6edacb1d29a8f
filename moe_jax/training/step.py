"""One training step, as a pure function of the state and a batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from moe_jax.config import Config, FinetuneConfig
from moe_jax.data import Batch
from moe_jax.kernels.backends import target_platform
from moe_jax.model import Transformer, model_shapes
from moe_jax.model.surgery import transplant
from moe_jax.routing import Controls, Routing, auxiliary_loss, noise_scale
from moe_jax.training.lora import Base, add_adapters, with_base, without_base
from moe_jax.training.loss import batch_losses, loss_mask
from moe_jax.training.optimizer import ByGroup, by_group, group_norms, learning_rate_factor
from moe_jax.training.trainable import trainable, trained_layers, with_trainable
from moe_jax.trees import PyTree


class TrainState(NamedTuple):
    """All that a run needs to go on. Its batches and noise follow from the step number."""

    model: Transformer
    moments: optax.OptState
    step: jax.Array  # Steps done, skipped ones included.
    skipped: jax.Array
    skipped_in_a_row: jax.Array


class RoutingTotals(NamedTuple):
    """Of L MoE layers. Losses and metrics are means over them."""

    balance_loss: jax.Array
    z_loss: jax.Array
    losses: dict[str, jax.Array]
    metrics: dict[str, jax.Array]
    load: jax.Array  # [L, E]
    dropped: jax.Array  # [L]
    even_bias: jax.Array | None  # [L, E] under quantile balancing.


class Totals(NamedTuple):
    """A batch's statistics. Means are weighted by their share of its tokens, so that they add up
    over microbatches."""

    tokens: jax.Array
    loss: jax.Array  # Cross-entropy in nats.
    routing: RoutingTotals | None


def _keys(seed: ArrayLike) -> tuple[jax.Array, jax.Array]:
    init_key, noise_key = jax.random.split(jax.random.key(seed))
    return init_key, noise_key


def new_model(
    config: Config, source: Transformer | None = None, seed: ArrayLike | None = None
) -> Transformer:
    """The config's model. What `source` has, it starts from; the rest is random."""
    init_key, _ = _keys(config.seed if seed is None else seed)
    model = Transformer(config.model, config.moe, rngs=nnx.Rngs(init_key))
    return model if source is None else transplant(source, model)


def new_adapters(config: Config, seed: ArrayLike) -> Transformer:
    """The config's model with new LoRA adapters, and with None for each frozen weight."""
    model = model_shapes(config.model, config.moe)
    add_adapters(config.finetune, model, _keys(seed)[0])
    return without_base(model)


def init_state(
    config: Config,
    model: Transformer | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> TrainState:
    """The state before the first step. By default, of the config's own model and optimizer."""
    model = new_model(config) if model is None else model
    moments = (optimizer or by_group(config.optimizer)).init(trainable(config.finetune, model))
    return TrainState(model, moments, *(jnp.zeros((), jnp.int32) for _ in range(3)))


def scans_layers(config: Config) -> bool:
    """Stacking the layers copies their weights. That would slow a CPU's step, and it would add much
    to the memory of a model that is mostly frozen."""
    return target_platform() != "cpu" and config.finetune.train == "all"


def _routing_totals(routing: Routing, share: jax.Array) -> RoutingTotals:
    return RoutingTotals(
        balance_loss=share * routing.balance_loss.mean(),
        z_loss=share * routing.z_loss.mean(),
        losses={name: share * values.mean() for name, values in routing.losses.items()},
        metrics={name: share * jnp.nanmean(values) for name, values in routing.metrics.items()},
        load=routing.load,
        dropped=routing.dropped,
        even_bias=None if routing.even_bias is None else share * routing.even_bias,
    )


def _summed_over[Tree](function: Callable[..., Tree], *parts: PyTree) -> Tree:
    """Of each microbatch in turn. The arguments have those on their first axis."""
    first = jax.tree.map(lambda array: array[0], parts)
    zeros = optax.tree.zeros_like(jax.eval_shape(function, *first))
    sums, _ = jax.lax.scan(
        lambda sums, own: (optax.tree.add(sums, function(*own)), None), zeros, parts
    )
    return sums


def gradients(
    config: Config, model: Transformer, batch: Batch, step: jax.Array
) -> tuple[nnx.State, Totals]:
    """The objective's raw gradient. Every token weighs the same, whatever its microbatch."""
    tokens = jnp.maximum(batch.lengths.sum(), 1)
    predictions = jnp.maximum(loss_mask(batch).sum(), 1)
    losses_of = functools.partial(
        batch_losses, noise=noise_scale(config.moe, step), scan_layers=scans_layers(config)
    )

    def objective(
        params: nnx.State, by_layer: Controls | None, part: Batch, key: jax.Array
    ) -> tuple[jax.Array, Totals]:
        trained = with_trainable(config.finetune, model, params)
        losses, routing = losses_of(trained, part, key=key, by_layer=by_layer)
        own_tokens = jnp.sum(part.lengths)
        loss = losses.total / predictions
        if routing is None:
            return loss, Totals(own_tokens, loss, None)
        share = own_tokens / tokens
        totals = Totals(own_tokens, loss, _routing_totals(routing, share))
        return loss + share * auxiliary_loss(routing, config.moe), totals

    params = trainable(config.finetune, model)
    gradient = functools.partial(jax.grad(objective, has_aux=True), params)
    key = jax.random.fold_in(_keys(config.seed)[1], step)
    count = config.optimizer.microbatches
    if count == 1:
        return gradient(None, batch, key)

    def load_of(part: Batch, key: jax.Array) -> jax.Array:
        _, routing = losses_of(model, part, key=key)
        assert routing is not None
        return routing.load

    # Microbatch i is every count-th row from row i, so it spreads over all shards of the batch.
    parts = jax.tree.map(lambda a: a.reshape(-1, count, *a.shape[1:]).swapaxes(0, 1), batch)
    keys = jax.random.split(key, count)
    by_layer = None
    if config.optimizer.balance_over == "batch" and model.moe_layers:
        # The gradient for each microbatch depends on the load of all, which takes a pass to count.
        by_layer = Controls(batch_load=_summed_over(load_of, parts, keys))
    return _summed_over(functools.partial(gradient, by_layer), parts, keys)


def _update_biases(config: FinetuneConfig, model: Transformer, routing: RoutingTotals) -> None:
    trained = trained_layers(config, model)
    for number, (layer, moe) in enumerate(model.moe_layers.items()):
        if layer in trained:  # A subclass's method need not take an even bias.
            even = () if routing.even_bias is None else (routing.even_bias[number],)
            moe.update_bias(routing.load[number], *even)


def train_step(
    config: Config,
    state: TrainState,
    batch: Batch,
    optimizer: optax.GradientTransformation | None = None,
    base: Base | None = None,
) -> tuple[TrainState, Totals, ByGroup]:
    """Returns the next state, the batch's statistics and each group's gradient norm.

    If any gradient is not finite, the step is counted and changes nothing else. `base` has the
    frozen weights of a LoRA run.
    """
    grads, totals = gradients(config, with_base(state.model, base or {}), batch, state.step)
    if scans_layers(config):
        # Or XLA would fuse the updates of many layers, which read one stack, into huge kernels.
        grads = jax.lax.optimization_barrier(grads)
    norms = group_norms(grads)
    is_finite = jnp.isfinite(sum(norms.values()) + totals.loss)

    def update(model: Transformer, moments: optax.OptState) -> tuple[Transformer, optax.OptState]:
        factor = learning_rate_factor(config.optimizer, config.steps, state.step)
        own = optimizer or by_group(config.optimizer, factor, norms, config.moe.backend)
        rule = optax.with_extra_args_support(own)
        params = trainable(config.finetune, model)
        updates, moments = rule.update(grads, moments, params, value=totals.loss)
        model = with_trainable(config.finetune, model, optax.apply_updates(params, updates))
        if totals.routing is not None and config.finetune.train in ("all", "routers"):
            _update_biases(config.finetune, model, totals.routing)
        return model, moments

    old = (state.model, state.moments)
    if target_platform() == "cpu":  # There a select would copy all of the state.
        model, moments = jax.lax.cond(is_finite, update, lambda *same: same, *old)
    else:  # And here a branch would wait for the host.
        new = update(*old)
        model, moments = jax.tree.map(functools.partial(jnp.where, is_finite), new, old)
    skipped = jnp.where(is_finite, state.skipped, state.skipped + 1)
    in_a_row = jnp.where(is_finite, 0, state.skipped_in_a_row + 1)
    return TrainState(model, moments, state.step + 1, skipped, in_a_row), totals, norms
