"""What the routes share."""

import asyncio
import collections
import dataclasses
import json
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from starlette.responses import Response

from moe_jax.data import Tokenizer
from moe_jax.operations.settings import Settings
from moe_jax.operations.tenants import Tenants
from moe_jax.schema import Fields
from moe_jax.serving.metrics import Metrics
from moe_jax.serving.protocol import Refusal, Request
from moe_jax.serving.worker import Worker

_LONG_PROMPT = 20_000  # Characters, which take some ten milliseconds to tokenise.


@dataclasses.dataclass
class Service:
    """The state that request handlers share. The worker is set once the model is ready."""

    name: str
    tokenizer: Tokenizer
    metrics: Metrics
    settings: Settings
    tenants: Tenants
    max_queue: int  # For each tenant.
    sampling_defaults: Fields  # The checkpoint's.
    worker: Worker | None = None

    def __post_init__(self) -> None:
        self.created = int(time.time())
        self.open_sequences = collections.Counter[int]()
        self._lanes: dict[Hashable, ThreadPoolExecutor] = collections.defaultdict(
            lambda: ThreadPoolExecutor(1)
        )
        self._turns: dict[Hashable, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    def ready_worker(self) -> Worker:
        if self.worker is None:
            raise Refusal(503, "the model is not ready")
        return self.worker

    async def encode[Result](
        self, tenant: int, request: Request, tokenise: Callable[[], Result]
    ) -> Result:
        """Each kind of request has a thread, so that a slow one holds up only its own kind: by
        endpoint, long or short, and with or without schemas. Tenants take turns at each."""
        lane = type(request), request.size > _LONG_PROMPT, request.has_schemas
        async with self._turns[tenant, lane]:
            return await asyncio.get_running_loop().run_in_executor(self._lanes[lane], tokenise)


def json_response(body: object, status: int = 200, retry_seconds: int = 1) -> Response:
    headers = {"retry-after": str(retry_seconds)} if status in (429, 503) else None
    return Response(json.dumps(body), status, headers, "application/json")
