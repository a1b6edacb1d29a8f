"""The server's config file, in TOML. `docs/operations.md` explains each field."""

import dataclasses
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from moe_jax.errors import InputError, first_line, require
from moe_jax.files import local_path
from moe_jax.schema import Count, Index, Positive, Range, Section, section_from

_MAX_BYTES = 1_000_000
_MAX_TENANTS = 1000
DEFAULT_TENANT = "default"

Share = Annotated[float, Range("above 0 and at most 1", lambda v: 0 < v <= 1)]
Secret = Annotated[str, Range("ASCII, without spaces", re.compile("[!-~]+").fullmatch)]


@dataclass(frozen=True, kw_only=True)
class _Section(Section):
    _quotes_values: ClassVar[bool] = False  # A value may be a key.


@dataclass(frozen=True, kw_only=True)
class AdminSettings(_Section):
    token: Secret | None = None
    allow_faults: bool = False


@dataclass(frozen=True, kw_only=True)
class HealthSettings(_Section):
    enabled: bool = True
    low: Share = 1 / 12
    high: Annotated[Positive, Range("above 1", lambda v: v > 1)] = 4.0
    batches: Count = 5
    probe_seconds: Positive = 0.1
    blend_similarity: Share = 0.85
    retry_seconds: Positive = 10.0


@dataclass(frozen=True, kw_only=True)
class QoSSettings(_Section):
    min_k: Count | None = None
    memory: Share = 0.85
    temperature: Positive = 80.0
    pcie: Share = 0.9
    queue_seconds: Positive = 2.0
    down_seconds: Positive = 2.0
    up_seconds: Positive = 15.0
    k_by_length: dict[Count, Count] = field(default_factory=dict)
    stand_ins: Path | None = None


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(_Section):
    stages: tuple[Share, ...] = (0.01, 0.1, 0.5, 1.0)
    stage_seconds: Positive = 3600.0
    first_alpha: Share = 0.1
    min_tokens: Count = 1000
    max_kl: Positive = 0.05
    max_latency_rise: Positive = 0.05
    trial_every: Count = 25

    def _check_together(self) -> None:
        rises = list(self.stages) == sorted(self.stages)
        require(rises and self.stages[-1:] == (1,), "rollout.stages must rise, and end at 1")


@dataclass(frozen=True, kw_only=True)
class TenantSettings(_Section):
    keys: tuple[Secret, ...] = ()
    requests_per_minute: Positive = 600.0
    # Each is for all layers, or by layer.
    reserved: Index | dict[Index, Index] = field(default_factory=dict)
    barred: tuple[Index, ...] | dict[Index, tuple[Index, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Settings(_Section):
    state: Path | None = None
    prefetch: Literal["none", "lookahead", "history", "both"] = "lookahead"
    tenant_embeddings: Path | None = None
    admin: AdminSettings = field(default_factory=AdminSettings)
    health: HealthSettings = field(default_factory=HealthSettings)
    qos: QoSSettings = field(default_factory=QoSSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    tenants: dict[str, TenantSettings] = field(default_factory=dict)

    def _check_together(self) -> None:
        require(len(self.tenants) <= _MAX_TENANTS, f"there may be up to {_MAX_TENANTS:,} tenants")
        require(DEFAULT_TENANT not in self.tenants, f"no tenant may be named {DEFAULT_TENANT}")
        for name, tenant in self.tenants.items():
            require(tenant.keys, f"tenants.{name}.keys needs at least one key")


def _relative_to(folder: Path, settings: Settings) -> Settings:
    def placed(path: Path | None) -> Path | None:
        return path and folder / local_path(path)

    return dataclasses.replace(
        settings,
        state=placed(settings.state),
        tenant_embeddings=placed(settings.tenant_embeddings),
        qos=dataclasses.replace(settings.qos, stand_ins=placed(settings.qos.stand_ins)),
    )


def read_settings(file: str | Path | None) -> Settings:
    """Its errors never quote a value, since that may be a key."""
    if file is None:
        return Settings()
    path = Path(file).expanduser().absolute()
    try:
        require(path.stat().st_size <= _MAX_BYTES, f"it is over {_MAX_BYTES:,} bytes")
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file} as TOML in UTF-8: {first_line(error)}") from None
    try:
        settings = section_from(Settings, {"state": f"{path.stem}.state"} | values)
    except InputError as error:
        raise InputError(f"in {file}, {error}") from None
    return _relative_to(path.parent, settings)
