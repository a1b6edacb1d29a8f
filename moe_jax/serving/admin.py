"""The administrator's API. It exists only if the config file has a token for it."""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Literal

import fastapi
import numpy as np
import pydantic
from starlette.responses import Response

from moe_jax.errors import first_line, require
from moe_jax.operations.candidates import copy_changed_experts
from moe_jax.operations.policies import Policies
from moe_jax.operations.rollout import Rollout
from moe_jax.quantization import is_quantized
from moe_jax.serving.guards import check_admin, read_json
from moe_jax.serving.protocol import Refusal, Strict
from moe_jax.serving.service import Service, json_response

_FACTORS = {"nan": np.nan, "overflow": 1e30, "zeros": 0, "scale": 20}


class _Start(Strict):
    candidate: str


class _Fault(Strict):
    layer: int
    expert: int = pydantic.Field(ge=0)
    kind: Literal["nan", "overflow", "zeros", "scale"]


def _inject(policies: Policies, fault: _Fault) -> None:
    """Damages an expert's copy in memory, and tells no policy."""
    store = policies.store
    count = policies.store.shape[1]
    require(fault.layer in store.layers and fault.expert < count, "there is no such expert")
    key = store.layers.index(fault.layer) * count + fault.expert
    weights = store.read(key)
    down = weights.down
    values = down.scales if is_quantized(down) else down
    with np.errstate(all="ignore"):
        damaged = (values.astype(np.float32) * _FACTORS[fault.kind]).astype(values.dtype)
    if is_quantized(down):
        damaged = dataclasses.replace(down, scales=damaged)
        if fault.kind == "zeros" and down.dtype.name == "mxfp4":  # Its scales cannot be zero.
            damaged = dataclasses.replace(down, codes=np.zeros_like(down.codes))
    store.put(key, weights.replace(down=damaged))


def _rollout(policies: Policies) -> Rollout:
    assert policies.rollout  # There is one whenever there is an admin token.
    return policies.rollout


def _status(policies: Policies) -> dict[str, object]:
    store = policies.store
    rollout = _rollout(policies)
    zero = policies.health.zero if policies.health else set()
    return {
        "rollout": rollout.state.status,
        "summary": rollout.summary(),
        "share": rollout.share,
        "replaced": [store.name(key) for key in sorted(store.versions)],
        "open_breakers": [store.name(key) for key in np.flatnonzero(policies.broken).tolist()],
        "all_zero": [store.name(key) for key in sorted(zero)],
        "k": policies.qos.k,
    }


def admin_routes(service: Service) -> fastapi.APIRouter:
    async def check(http: fastapi.Request) -> None:
        check_admin(http, service.settings.admin.token)

    routes = fastapi.APIRouter(prefix="/admin", dependencies=[fastapi.Depends(check)])
    starting = asyncio.Lock()

    async def act(action: Callable[[Policies], object]) -> Response:
        worker = service.ready_worker()
        if not worker.policies:
            raise Refusal(400, "the model is dense, so it has no experts to administer")

        def acted() -> dict[str, object]:
            assert worker.policies
            action(worker.policies)
            return _status(worker.policies)

        try:
            return json_response(await asyncio.wrap_future(worker.call(acted)))
        except OSError as error:
            raise Refusal(500, first_line(error)) from None

    @routes.get("/status")
    async def status() -> Response:
        return await act(lambda _: None)

    @routes.post("/rollout")
    async def start(http: fastapi.Request) -> Response:
        source = _Start.parse(await read_json(http)).candidate
        async with starting:
            await act(lambda o: require(not _rollout(o).is_busy, "a rollout is already running"))
            policies = service.ready_worker().policies
            assert policies
            rollout = _rollout(policies)
            try:
                experts = await asyncio.to_thread(
                    copy_changed_experts, policies.store, source, rollout.folder
                )
                await asyncio.to_thread(rollout.digest_weights)
            except OSError as error:
                raise Refusal(500, first_line(error)) from None
            return await act(lambda _: rollout.start(source, experts))

    @routes.delete("/rollout")
    async def abort() -> Response:
        return await act(lambda policies: _rollout(policies).stop("aborted"))

    @routes.post("/faults")
    async def fault(http: fastapi.Request) -> Response:
        if not service.settings.admin.allow_faults:
            raise Refusal(403, "faults need admin.allow_faults in the config file")
        fault = _Fault.parse(await read_json(http))
        return await act(lambda policies: _inject(policies, fault))

    return routes
