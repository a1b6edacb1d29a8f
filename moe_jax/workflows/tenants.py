"""Trains an embedding for each tenant's routing on that tenant's text. The model is frozen."""

import logging
import os
from pathlib import Path
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from moe_jax.checkpoints.loading import (
    Source,
    open_checkpoint,
    read_model,
    require_floats,
    tokenizer_of,
)
from moe_jax.config import Backend
from moe_jax.data.batches import Batch
from moe_jax.data.sources import find_source
from moe_jax.data.windows import TextOptions, Window, hold_out_quarter, read_windows, text_config
from moe_jax.errors import require
from moe_jax.files import local_path
from moe_jax.inference.evaluation import window_length
from moe_jax.model import Transformer
from moe_jax.operations.embeddings import write_embeddings
from moe_jax.routing import Controls
from moe_jax.training.loss import batch_losses, loss_mask

log = logging.getLogger(__name__)

_WINDOW = 256
_ROWS = 2


class Tenant(NamedTuple):
    embedding: np.ndarray  # [D]. Zeros, unless training has lowered the held-out loss.
    before: float  # That loss, in nats a token.
    after: float


@jax.jit
def _summed_loss(embedding: jax.Array, model: Transformer, batch: Batch) -> jax.Array:
    return batch_losses(model, batch, controls=Controls(tenant=embedding))[0].total


_gradient = jax.jit(jax.value_and_grad(_summed_loss))


def _batch(windows: list[Window], length: int) -> Batch:
    rows = np.zeros((_ROWS, length + 1), np.int32)
    lengths = np.zeros(_ROWS, np.int32)
    has_loss = np.zeros((_ROWS, length), bool)
    for row, window in enumerate(windows):
        has_loss[row, : len(window.tokens) - 1] = window.is_scored
        rows[row, : len(window.tokens)] = window.tokens
        lengths[row] = len(window.tokens) - 1
    return Batch(rows, lengths, has_loss)


def _train(
    model: Transformer,
    fitted: list[Window],
    held_out: list[Window],
    length: int,
    steps: int,
    learning_rate: float,
) -> Tenant:
    def held_out_loss(embedding: jax.Array) -> float:
        batches = [_batch(held_out[i : i + _ROWS], length) for i in range(0, len(held_out), _ROWS)]
        total = sum(float(_summed_loss(embedding, model, batch)) for batch in batches)
        return total / sum(int(loss_mask(batch).sum()) for batch in batches)

    embedding = zero = jnp.zeros(model.config.d_model, jnp.float32)
    optimizer = optax.adam(optax.linear_schedule(learning_rate, 0, steps))
    moments = optimizer.init(zero)
    order = np.random.default_rng(0).permutation(len(fitted))
    for step, picks in enumerate(np.resize(order, (steps, _ROWS)), 1):
        batch = _batch([fitted[pick] for pick in picks], length)
        loss, gradient = _gradient(embedding, model, batch)
        update, moments = optimizer.update(gradient, moments)
        embedding += update
        log.info(
            "%s: step %d of %d, loss %.3f",
            fitted[0].domain,
            step,
            steps,
            loss / loss_mask(batch).sum(),
        )
    before = held_out_loss(zero)
    after = held_out_loss(embedding)
    return Tenant(np.asarray(embedding if after < before else zero), before, after)


def train_tenants(
    source: Source,
    data: str | Path,
    out: str | Path,
    *,
    steps: int = 20,
    learning_rate: float = 0.01,
    max_tokens: int | None = None,
    seq_len: int | None = None,
    dtype: DTypeLike | None = None,
    step: int | None = None,
    tokenizer: str | None = None,
    backend: Backend | None = None,
    **options: Unpack[TextOptions],
) -> dict[str, Tenant]:
    """Writes the new file `out`. Each subfolder of `data` is a tenant, and gets `steps` steps.

    The other arguments are those of `moe_jax.evaluate`.
    """
    require(steps > 0 and 0 < learning_rate < np.inf, "steps and learning_rate must be above 0")
    out = local_path(out)
    require(not out.exists(), f"{out} already exists; choose another")
    checkpoint = open_checkpoint(source, step, backend)
    require(
        checkpoint.model.moe_layers, f"{checkpoint.name} is a dense model, so it has no routing"
    )
    require_floats(checkpoint, dtype, "training an embedding")
    length = seq_len or min(window_length(checkpoint, None), _WINDOW)
    text = text_config(data, **options)
    names = list(find_source(text, "tenants").domains)
    limit = max_tokens or len(names) * steps * _ROWS * length * 4 // 3
    own_tokenizer = tokenizer_of(checkpoint, tokenizer)
    windows = list(
        read_windows(text, own_tokenizer, window_length(checkpoint, length), limit, "tenants")
    )
    texts = {name: hold_out_quarter(w for w in windows if w.domain == name) for name in names}
    for name, (_, held_out) in texts.items():
        require(held_out, f"{name} has too little text to hold some of it out")
    out.parent.mkdir(parents=True, exist_ok=True)
    require(os.access(out.parent, os.W_OK), f"cannot write in {out.parent}")
    model = read_model(checkpoint, dtype)
    tenants = {
        name: _train(model, fitted, held_out, length, steps, learning_rate)
        for name, (fitted, held_out) in texts.items()
    }
    embeddings = {name: tenant.embedding for name, tenant in tenants.items()}
    write_embeddings(out, model, checkpoint.name, embeddings)
    return tenants
