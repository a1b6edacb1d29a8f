"""What the routes share."""

import asyncio
import collections
import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.responses import Response

from moe_jax.data import Tokenizer
from moe_jax.serving.metrics import Metrics
from moe_jax.serving.protocol import Refusal
from moe_jax.serving.settings import Settings
from moe_jax.serving.tenants import Tenants
from moe_jax.serving.worker import Worker


@dataclasses.dataclass
class Service:
    """It is ready once it has a worker."""

    name: str
    tokenizer: Tokenizer
    metrics: Metrics
    settings: Settings
    tenants: Tenants
    max_queue: int  # For each tenant.
    worker: Worker | None = None

    def __post_init__(self) -> None:
        self.created, self.open_sequences = int(time.time()), collections.Counter[int]()
        # One thread, since a tokenizer changes its own settings from call to call.
        self._encoder = ThreadPoolExecutor(1)
        self._turns: dict[int, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    def ready_worker(self) -> Worker:
        if self.worker is None:
            raise Refusal(503, "the model is not ready")
        return self.worker

    async def encode(self, tenant: int, *call: Any) -> Any:
        """Makes a call that uses the tokenizer. Tenants take turns at it."""
        async with self._turns[tenant]:
            return await asyncio.get_running_loop().run_in_executor(self._encoder, *call)


def json_response(body: Any, status: int = 200, retry_seconds: int = 1) -> Response:
    headers = {"retry-after": str(retry_seconds)} if status in (429, 503) else None
    return Response(json.dumps(body), status, headers, "application/json")
