"""Starts the server, loads the model behind it, and drains on a signal."""

import contextlib
import logging
import signal
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of
from moe_jax.config import Backend
from moe_jax.config.sampling import sampling_defaults
from moe_jax.errors import InputError, RunError, first_line, require
from moe_jax.locks import locked
from moe_jax.operations.settings import Settings, read_settings
from moe_jax.operations.tenants import Tenants
from moe_jax.parallel.mesh import parse_mesh
from moe_jax.serving.app import make_app
from moe_jax.serving.connection import Connection
from moe_jax.serving.guards import check_origins, is_loopback
from moe_jax.serving.metrics import Metrics
from moe_jax.serving.service import Service
from moe_jax.serving.startup import EngineOptions, choose_context, make_worker
from moe_jax.units import parse_size

log = logging.getLogger(__name__)

DRAIN_SECONDS = 120


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {first_line(error)}") from None


def _state_folder(settings: Settings) -> contextlib.AbstractContextManager:
    """Makes and locks it, if this server has anything to keep."""
    folder = settings.state
    keeps = settings.admin.token or settings.prefetch in ("history", "both")
    if not folder or not (keeps or folder.exists()):
        return contextlib.nullcontext()
    folder.mkdir(parents=True, exist_ok=True)
    message = f"another server is using {folder}; give each its own `state`"
    return locked(folder / "lock", lambda: require(False, message))


def serve(
    source: str,
    *,
    keys: list[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    max_batch: int = 16,
    max_queue: int = 256,
    kv_memory: str = "2GB",
    context: int | None = None,
    prefix_cache: bool = True,
    cors_origin: Sequence[str] = (),
    step: int | None = None,
    tokenizer: str | None = None,
    config: str | None = None,
    dtype: str | None = None,
    backend: Backend | None = None,
    expert_memory: str | None = None,
    profile: str | None = None,
    mesh: str | None = None,
) -> bool:
    """Serves until SIGTERM or Ctrl-C. `moe-jax serve --help` has the options.

    Returns whether its thread has ended. If not, it is still loading, which cannot be interrupted.
    """
    settings = read_settings(config)
    require(
        keys or settings.tenants or is_loopback(host),
        f"--host={host} is open to other machines, so it needs --api_keys",
    )
    require(
        1 <= max_batch <= 1024 and max_queue >= 1,
        "--max_batch must be from 1 to 1024, and --max_queue above 0",
    )
    check_origins(cors_origin, bool(keys or settings.tenants))
    kv_bytes = parse_size(kv_memory, "--kv_memory")
    checkpoint = open_checkpoint(source, step, backend)
    context = choose_context(checkpoint.model, context)
    engine_options = EngineOptions(
        kv_bytes,
        max_batch,
        context,
        prefix_cache,
        dtype,
        expert_memory,
        profile,
        None if mesh is None else parse_mesh(mesh),
    )
    folder = Path(source).expanduser()
    name = folder.resolve().name if folder.exists() else source
    tenants = Tenants(settings, keys, checkpoint.model, checkpoint.moe, time.monotonic)
    metrics = Metrics(checkpoint.model, checkpoint.moe, tenants.names)
    defaults = sampling_defaults(checkpoint.generation)
    service = Service(
        name, tokenizer_of(checkpoint, tokenizer), metrics, settings, tenants, max_queue, defaults
    )
    options = uvicorn.Config(
        make_app(service, cors_origin),
        http=Connection,
        ws="none",
        log_config=None,
        log_level="error",
        timeout_graceful_shutdown=DRAIN_SECONDS,
        lifespan="off",
    )
    server = uvicorn.Server(options)
    failures: list[Exception] = []

    def work() -> None:
        try:
            service.worker = make_worker(service, checkpoint, engine_options)
            service.worker.run()
        except Exception as error:  # A server without its engine must not seem alive.
            service.worker = None
            server.should_exit = True
            if not isinstance(error, InputError | RunError | OSError):
                log.exception("The engine failed")
            failures.append(error if isinstance(error, InputError) else RunError(first_line(error)))

    with _state_folder(settings), _listen(host, port) as listener:
        log.info(
            "Listening on http://%s:%d/v1, and loading the model",
            f"[{host}]" if ":" in host else host,
            listener.getsockname()[1],
        )
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        # uvicorn raises a signal again once it has drained.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])
        if service.worker:
            service.worker.stop()
        elif not failures:
            return False
        thread.join()
    if failures:
        raise failures[0]
    return True
