"""Loads the model, sets up its policies, and compiles every shape."""

import logging
import time
from typing import NamedTuple

import numpy as np

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.pieces import Pieces
from moe_jax.config import ModelConfig
from moe_jax.errors import require
from moe_jax.inference.engine import Engine, Parts
from moe_jax.inference.generator import MAX_CACHE_TOKENS
from moe_jax.inference.room import page_bytes, room_for, within_memory
from moe_jax.inference.shapes import device_budget
from moe_jax.model.mixers import PAGE_SIZE
from moe_jax.offload.budget import Demand
from moe_jax.offload.history import History
from moe_jax.offload.loading import Loaded, load_for_engine
from moe_jax.offload.store import ExpertStore
from moe_jax.operations.policies import Policies
from moe_jax.operations.sensors import default_sensors
from moe_jax.operations.settings import Settings
from moe_jax.routing import Routing
from moe_jax.serving.service import Service
from moe_jax.serving.worker import Worker
from moe_jax.trees import count_bytes
from moe_jax.units import size_text

log = logging.getLogger(__name__)

_MAX_LENGTH = 1 << 17


class EngineOptions(NamedTuple):
    """The flags of `moe-jax serve` that shape the engine."""

    kv_bytes: int
    max_batch: int
    context: int
    prefix_cache: bool
    dtype: str | None
    expert_memory: str | None
    profile: str | None
    mesh: dict[str, int] | None


def _dtype_of_rolled_out(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """Experts that were rolled out in float32 can only be served beside others in float32."""
    files = list(settings.state.glob("expert-*.bin")) if settings.state else []
    if not (files and checkpoint.model.moe_layers and checkpoint.dtype == "float32"):
        return None
    size = count_bytes(next(iter(Pieces(checkpoint).expert_likes.values())))
    return "float32" if any(file.stat().st_size == size for file in files) else None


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


def make_worker(service: Service, checkpoint: Checkpoint, options: EngineOptions) -> Worker:
    kv_bytes, max_batch, context, prefix_cache, dtype, expert_memory, profile, mesh = options
    settings = service.settings
    tenants = service.tenants
    if not service.tokenizer.chat_template:  # Otherwise its renderer starts while the model loads.
        log.info("The model has no chat template, so only /v1/completions will answer")
    dtype = dtype or _dtype_of_rolled_out(checkpoint, settings)
    loaded = load_for_engine(
        checkpoint,
        dtype,
        expert_memory,
        profile,
        tenants.reserved,
        mesh,
        Demand(kv_bytes, max_batch),
    )
    config = loaded.model.config
    budget = device_budget(max_batch, loaded.cache)
    most_pages = max_batch * (context // PAGE_SIZE + 1)
    wanted = room_for(loaded.model, most_pages, max_batch, budget.chunk, prefix_cache)
    room = within_memory(loaded.model, wanted, kv_bytes)
    if settings.tenants:  # No single sequence may keep other tenants from the whole KV cache.
        context = min(context, max(1, room.pages // 2) * PAGE_SIZE)
    page_sizes = page_bytes(loaded.model)
    _choose_predictor(loaded, settings)

    def kv_memory_use() -> float:
        return page_sizes.of(engine.blocks.used_pages) / kv_bytes

    policies = None
    if config.moe_layers:
        store = ExpertStore(loaded, Pieces(checkpoint, like=loaded.model))
        policies = Policies(
            store, settings, tenants, default_sensors(kv_memory_use), time.monotonic
        )

    def observe(parts: Parts, records: list[Routing]) -> None:
        count = max(part.stop for part in parts.values())
        experts = np.array([np.asarray(record.experts)[:count] for record in records])
        service.metrics.observe(parts, experts)
        if policies:
            policies.observe(records, count)

    engine = Engine(
        loaded.model,
        [service.tokenizer.separator, *config.end_tokens],
        max_batch=max_batch,
        room=room,
        shared_chunk=budget.shared_chunk,
        prefix_cache=prefix_cache,
        experts=loaded.cache,
        max_length=context,
        observer=observe,
        keeps_inputs=False,
        tables=policies.tables() if policies and policies.steers else None,
    )
    log.info("Compiling for each size of batch")
    if policies:
        policies.warm_up(engine)
    else:
        engine.warm_up()
    service.metrics.watch(engine, policies)
    log.info(
        "Ready. The context is %s tokens, and the KV cache may grow to %s",
        f"{engine.max_length:,}",
        size_text(page_sizes.of(room)),
    )
    return Worker(engine, policies, service.tokenizer, service.metrics)
