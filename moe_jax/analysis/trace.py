"""The routing trace: a Parquet row for each token, written and read a part at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moe_jax.errors import InputError, first_line, require

TRACE_VERSION = 1
_KEY = b"moe_jax_trace"
_PART_VALUES = 1 << 20


class Tokens(NamedTuple):
    """N tokens in the order of their text, through L MoE layers."""

    window: np.ndarray  # [N] which window of text each is in
    domain: np.ndarray  # [N] an index into the trace's `domains`
    token: np.ndarray  # [N]
    loss: np.ndarray  # [N] in nats; NaN for a document's first token, and outside a chat's answers
    experts: np.ndarray  # [N, L, K] best first, and -1 in a slot that was not used
    gates: np.ndarray  # [N, L, K]


def _joined(parts: list[Tokens]) -> Tokens:
    return Tokens(*map(np.concatenate, zip(*parts, strict=True)))


class TraceWriter:
    def __init__(self, path: Path, layers: list[int], num_experts: int, top_k: int) -> None:
        self._header: dict[str, object] = {
            "version": TRACE_VERSION,
            "layers": layers,
            "num_experts": num_experts,
            "top_k": top_k,
        }
        self._width = len(layers) * top_k
        self._windows = 0
        kinds = pa.int32(), pa.int32(), pa.int32(), pa.float32()
        lists = pa.list_(pa.int32(), self._width), pa.list_(pa.float32(), self._width)
        self._schema = pa.schema(zip(Tokens._fields, (*kinds, *lists), strict=True))
        self._file = pq.ParquetWriter(
            path,
            self._schema,
            compression="zstd",
            use_dictionary=["experts.list.element"],
            write_page_checksum=True,
        )
        self._domains: dict[str, int] = {}
        self._held: list[Tokens] = []
        self._held_tokens = 0

    def add(
        self,
        domain: str,
        tokens: np.ndarray,
        losses: np.ndarray,
        experts: np.ndarray,
        gates: np.ndarray,
    ) -> None:
        """Adds a window."""
        number = self._domains.setdefault(domain, len(self._domains))
        window, domains = (np.full(len(tokens), value) for value in (self._windows, number))
        self._held.append(Tokens(window, domains, tokens, losses, experts, gates))
        self._windows += 1
        self._held_tokens += len(tokens)
        if self._held_tokens * max(self._width, 16) >= _PART_VALUES:
            self._flush()

    def _flush(self) -> None:
        *plain, experts, gates = _joined(self._held)
        lists = (
            pa.FixedSizeListArray.from_arrays(a.ravel(), self._width) for a in (experts, gates)
        )
        self._file.write_table(pa.table([*plain, *lists], Tokens._fields).cast(self._schema))
        self._held = []
        self._held_tokens = 0

    def close(self) -> None:
        if self._held:
            self._flush()
        self._file.add_key_value_metadata(
            {_KEY: json.dumps(self._header | {"domains": list(self._domains)})}
        )
        self._file.close()


class Trace:
    """A saved trace. Iterating gives `Tokens` of whole windows, so memory stays bounded.

    Attributes:
        layers: the model's MoE layers, by number.
        domains: their names.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            metadata = pq.read_metadata(path)
            header = json.loads(metadata.metadata[_KEY])
        except (OSError, pa.ArrowException, KeyError, TypeError) as error:
            raise InputError(f"{path} is no routing trace: {first_line(error)}") from None
        require(header["version"] == TRACE_VERSION, f"{path} is a trace that needs a newer moe-jax")
        self.layers: list[int] = header["layers"]
        self.domains: list[str] = header["domains"]
        self.num_experts: int = header["num_experts"]
        self.top_k: int = header["top_k"]
        self.tokens: int = metadata.num_rows

    def __iter__(self) -> Iterator[Tokens]:
        with pq.ParquetFile(self.path, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):
                try:
                    columns = file.read_row_group(group).columns
                except (OSError, pa.ArrowException) as error:
                    raise InputError(f"{self.path} is damaged: {first_line(error)}") from None
                *plain, experts, gates = (column.combine_chunks() for column in columns)
                shape = -1, len(self.layers), self.top_k
                experts, gates = (c.flatten().to_numpy().reshape(shape) for c in (experts, gates))
                window, domain, token, loss = (column.to_numpy() for column in plain)
                yield Tokens(window, domain, token, loss, experts.astype(np.int32), gates)

    def head(self, count: int) -> Tokens:
        """The first `count` tokens."""
        parts: list[Tokens] = []
        for part in self:
            parts.append(part)
            if sum(len(part.token) for part in parts) >= count:
                break
        return Tokens(*(column[:count] for column in _joined(parts)))
