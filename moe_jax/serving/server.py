"""Starts the server, loads the model behind it, and drains on a signal."""

import logging
import os
import signal
import socket
import threading
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import uvicorn

from moe_jax.checkpoints.loading import Checkpoint, open_checkpoint, tokenizer_of
from moe_jax.config import require
from moe_jax.errors import InputError, RunError, first_line
from moe_jax.inference.engine import Engine
from moe_jax.inference.loading import load_for_engine
from moe_jax.model.cache import PAGE_SIZE
from moe_jax.serving.app import Service, make_app
from moe_jax.serving.guards import is_loopback
from moe_jax.serving.metrics import Metrics
from moe_jax.serving.worker import Worker
from moe_jax.units import parse_size, size_text

log = logging.getLogger(__name__)

DRAIN_SECONDS = 120
_SHARED_CHUNK, _MAX_LENGTH = 32, 1 << 17


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {first_line(error)}") from None


def _make_worker(
    service: Service, checkpoint: Checkpoint, kv_bytes: int, max_batch: int, loading: dict
) -> Worker:
    model, experts = load_for_engine(checkpoint, **loading)
    config = model.config
    page = (
        2
        * config.num_layers
        * config.kv_heads
        * config.head_size
        * PAGE_SIZE
        * jnp.dtype(config.dtype).itemsize
    )
    require(kv_bytes >= page, f"--kv_memory must be at least {page} bytes, for {PAGE_SIZE} tokens")
    tokens = min(
        kv_bytes // page * PAGE_SIZE, max_batch * ((config.context or _MAX_LENGTH) + PAGE_SIZE)
    )
    engine = Engine(
        model, [service.tokenizer.separator, *config.end_tokens], max_batch=max_batch,
        cache_tokens=tokens, shared_chunk=_SHARED_CHUNK, experts=experts,
        observer=service.metrics.observe,
    )  # fmt: skip
    engine.warm_up()
    service.metrics.engine = engine
    service.metrics.forget()
    size = size_text(engine.cache_tokens // PAGE_SIZE * page)
    log.info(
        "Ready. The context is %s tokens, and the KV cache may grow to %s",
        f"{engine.max_length:,}",
        size,
    )
    return Worker(engine, service.tokenizer, service.metrics)


def serve(
    source: str, *, keys: list[str], host: str = "127.0.0.1", port: int = 8000, max_batch: int = 16,
    max_queue: int = 256, kv_memory: str = "2GB", step: int | None = None,
    tokenizer: str | None = None, **loading: Any,
) -> None:  # fmt: skip
    """Serves until SIGTERM or Ctrl-C. `moe-jax serve --help` has the options."""
    require(
        keys or is_loopback(host),
        f"--host={host} is open to other machines, so it needs --api_keys",
    )
    require(
        1 <= max_batch <= 1024 and max_queue >= 1,
        "--max_batch must be from 1 to 1024, and --max_queue above 0",
    )
    kv_bytes, checkpoint = parse_size(kv_memory, "--kv_memory"), open_checkpoint(source, step)
    name = (
        Path(source).expanduser().resolve().name if Path(source).expanduser().exists() else source
    )
    service = Service(
        name,
        tokenizer_of(checkpoint, tokenizer),
        Metrics(checkpoint.model, checkpoint.moe),
        keys,
        max_queue,
    )
    settings = uvicorn.Config(
        make_app(service),
        log_level="error",
        timeout_graceful_shutdown=DRAIN_SECONDS,
        lifespan="off",
    )
    server, failures = uvicorn.Server(settings), []

    def work() -> None:
        try:
            service.worker = _make_worker(service, checkpoint, kv_bytes, max_batch, loading)
            service.worker.run()
        except Exception as error:  # A server without its engine must not seem alive.
            service.worker, server.should_exit = None, True
            if not isinstance(error, InputError | RunError | OSError):
                log.exception("The engine failed")
            failures.append(error if isinstance(error, InputError) else RunError(first_line(error)))

    with _listen(host, port) as listener:
        log.info(
            "Listening on http://%s:%d/v1, and loading the model",
            f"[{host}]" if ":" in host else host,
            listener.getsockname()[1],
        )
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        for number in (
            signal.SIGINT,
            signal.SIGTERM,
        ):  # uvicorn raises it again once it has drained.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])
    if service.worker:
        service.worker.stop()
    elif not failures:
        os._exit(0)  # Loading cannot be interrupted, and has nothing to save.
    thread.join()
    if failures:
        raise failures[0]
