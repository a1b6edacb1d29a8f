"""Loads the model, sets up its policies, and compiles every shape."""

import logging
import time
from typing import Any

import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoints.pieces import Pieces
from moe_jax.config import ModelConfig
from moe_jax.errors import require
from moe_jax.inference.blocks import Routed
from moe_jax.inference.engine import Engine, Parts
from moe_jax.inference.generator import MAX_CACHE_TOKENS
from moe_jax.inference.history import History
from moe_jax.inference.loading import Loaded, load_for_engine
from moe_jax.inference.store import ExpertStore
from moe_jax.model.cache import PAGE_SIZE, kv_values
from moe_jax.serving.operations import Operations
from moe_jax.serving.sensors import default_sensors
from moe_jax.serving.service import Service
from moe_jax.serving.settings import Settings
from moe_jax.serving.worker import Worker
from moe_jax.units import size_text

log = logging.getLogger(__name__)

_SHARED_CHUNK, _MAX_LENGTH = 32, 1 << 17


def _choose_predictor(loaded: Loaded, settings: Settings) -> None:
    if loaded.cache and settings.prefetch == "none":
        loaded.cache.predictor = None
    elif loaded.cache and settings.prefetch != "lookahead":
        file = settings.state and settings.state / "history.npz"
        loaded.cache.predictor = History(loaded.model, settings.prefetch == "both", file)


def choose_context(model: ModelConfig, wanted: int | None) -> int:
    """Past its trained length a model still runs, but its answers get much worse."""
    most = model.context or MAX_CACHE_TOKENS
    require(wanted is None or 4 <= wanted <= most, f"--context must be from 4 to {most:,}")
    return wanted or model.context or model.trained_length or _MAX_LENGTH


def make_worker(
    service: Service, checkpoint: Any, kv_bytes: int, max_batch: int, context: int, loading: dict
) -> Worker:
    settings, tenants = service.settings, service.tenants
    if not service.tokenizer.chat_template:  # Otherwise its renderer starts while the model loads.
        log.info("The model has no chat template, so only /v1/completions will answer")
    loaded = load_for_engine(checkpoint, **loading, reserved=tenants.reserved)
    config = loaded.model.config
    page = PAGE_SIZE * kv_values(config) * jnp.dtype(config.dtype).itemsize
    require(kv_bytes >= page, f"--kv_memory must be at least {page} bytes, for {PAGE_SIZE} tokens")
    pages = min(kv_bytes // page, max_batch * (context // PAGE_SIZE + 1))
    if settings.tenants:  # No single sequence may keep other tenants from the whole KV cache.
        context = min(context, max(1, pages // 2) * PAGE_SIZE)
    _choose_predictor(loaded, settings)

    def kv_memory_use() -> float:
        return engine.blocks.use_ratio * pages * page / kv_bytes

    operations = None
    if config.moe_layers:
        store = ExpertStore(loaded, Pieces(checkpoint, loading.get("dtype")))
        operations = Operations(
            store, settings, tenants, default_sensors(kv_memory_use), time.monotonic
        )

    def observe(parts: Parts, layers: list[Routed]) -> None:
        count = max(part.stop for part in parts.values())
        experts = np.array([np.asarray(layer.experts)[:count] for layer in layers])
        service.metrics.observe(parts, experts)
        if operations:
            operations.observe(experts, layers)

    engine = Engine(
        loaded.model, [service.tokenizer.separator, *config.end_tokens], max_batch=max_batch,
        cache_tokens=pages * PAGE_SIZE, shared_chunk=_SHARED_CHUNK, experts=loaded.cache,
        max_length=context, observer=observe,
        tables=operations.tables() if operations and operations.steers else None,
    )  # fmt: skip
    log.info("Compiling for each size of batch")
    if operations:
        operations.warm_up(engine)
    else:
        engine.warm_up()
    service.metrics.watch(engine, operations)
    log.info(
        "Ready. The context is %s tokens, and the KV cache may grow to %s",
        f"{engine.max_length:,}",
        size_text(pages * page),
    )
    return Worker(engine, operations, service.tokenizer, service.metrics)
