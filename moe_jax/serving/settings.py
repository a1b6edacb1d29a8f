"""The server's config file, in TOML. `docs/operations.md` explains each field."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from moe_jax.errors import InputError, first_line, require
from moe_jax.files import local_path

_MAX_BYTES, _MAX_TENANTS = 1_000_000, 1000
DEFAULT_TENANT = "default"

Positive = Annotated[float, Field(gt=0, strict=True)]
Share = Annotated[float, Field(gt=0, le=1, strict=True)]
Count = Annotated[int, Field(ge=1, strict=True)]
Index = Annotated[int, Field(ge=0, strict=True)]
Secret = Annotated[str, Field(pattern="^[!-~]+$")]


def _beside_the_file(path: Path, info: pydantic.ValidationInfo) -> Path:
    return Path(info.context or ".") / local_path(path)


Place = Annotated[Path, pydantic.AfterValidator(_beside_the_file)]


class _Section(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    pass


class AdminSettings(_Section):
    token: Secret | None = None
    allow_faults: bool = False


class HealthSettings(_Section):
    enabled: bool = True
    low: Share = 1 / 12
    high: Annotated[float, Field(gt=1)] = 4.0
    batches: Count = 5
    probe_seconds: Positive = 0.1
    blend_similarity: Share = 0.85
    retry_seconds: Positive = 10.0


class QoSSettings(_Section):
    min_k: Count | None = None
    memory: Share = 0.85
    temperature: Positive = 80.0
    pcie: Share = 0.9
    queue_seconds: Positive = 2.0
    down_seconds: Positive = 2.0
    up_seconds: Positive = 15.0
    k_by_length: dict[pydantic.PositiveInt, Count] = {}
    stand_ins: Place | None = None


class RolloutSettings(_Section):
    stages: Annotated[list[Share], Field(min_length=1)] = [0.01, 0.1, 0.5, 1.0]
    stage_seconds: Positive = 3600.0
    first_alpha: Share = 0.1
    min_tokens: Count = 1000
    max_kl: Positive = 0.05
    max_latency_rise: Positive = 0.05
    trial_every: Count = 25


class TenantSettings(_Section):
    keys: Annotated[list[Secret], Field(min_length=1)]
    requests_per_minute: Positive = 600.0
    reserved: Index | dict[pydantic.NonNegativeInt, Index] = {}  # In all layers, or by layer.
    barred: list[Index] | dict[pydantic.NonNegativeInt, list[Index]] = {}


class Settings(_Section):
    state: Place | None = None
    prefetch: Literal["none", "lookahead", "history", "both"] = "lookahead"
    tenant_embeddings: Place | None = None
    admin: AdminSettings = AdminSettings()
    health: HealthSettings = HealthSettings()
    qos: QoSSettings = QoSSettings()
    rollout: RolloutSettings = RolloutSettings()
    tenants: Annotated[dict[str, TenantSettings], Field(max_length=_MAX_TENANTS)] = {}


def first_problem(error: pydantic.ValidationError) -> tuple[list[str], Any]:
    """The path of a field that is wrong, and pydantic's record of why."""
    # Of a union's members, the one that got furthest says the most.
    worst = max(error.errors(), key=lambda found: len(found["loc"]))
    return [str(part)[:100] for part in worst["loc"] if "[" not in str(part)], worst


def _suggestion(name: str) -> str:
    fields = [field for section in _Section.__subclasses__() for field in section.model_fields]
    if name in fields:
        return " in this table"
    return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, fields, 1))


def read_settings(file: str | Path | None) -> Settings:
    """Its errors never quote a value, since that may be a key."""
    if file is None:
        return Settings()
    path = Path(file).expanduser().absolute()
    try:
        require(path.stat().st_size <= _MAX_BYTES, f"it is over {_MAX_BYTES:,} bytes")
        values = {"state": f"{path.stem}.state"} | tomllib.loads(path.read_text("utf-8-sig"))
        settings = Settings.model_validate(values, context=path.parent)
    except pydantic.ValidationError as error:
        where, problem = first_problem(error)
        known = {
            "extra_forbidden": f"no such field{_suggestion(where[-1])}",
            "model_type": "must be a table of fields",
            "string_pattern_mismatch": "must be ASCII, without spaces",
        }
        cause = known.get(problem["type"], problem["msg"])
        raise InputError(f"{'.'.join(where)} in {file}: {cause}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file} as TOML in UTF-8: {first_line(error)}") from None
    stages = settings.rollout.stages
    require(stages == sorted(stages) and stages[-1] == 1, "rollout.stages must rise, and end at 1")
    require(DEFAULT_TENANT not in settings.tenants, f"no tenant may be named {DEFAULT_TENANT}")
    return settings
