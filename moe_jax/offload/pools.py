"""The fixed memory that an expert cache fills: on the host, or on any device."""

import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoints.tensors import Stored, aligned_empty
from moe_jax.experts import ExpertParams
from moe_jax.experts.provider import InPlace, Provider
from moe_jax.experts.rows import as_bits
from moe_jax.kernels.cpu import FAILED, LOADING
from moe_jax.offload.disk import BLOCK, Span
from moe_jax.trees import with_leaves


class Layout(NamedTuple):
    """How one expert is read."""

    spans: list[Span]
    starts: list[int]  # Of each of its arrays, in the memory that the spans fill.

    @classmethod
    def of(cls, matrices: tuple[Stored, ...]) -> Layout:
        spans: list[Span] = []
        starts = [0] * len(matrices)
        for index, stored in sorted(enumerate(matrices), key=lambda item: item[1][:2]):
            last = spans[-1] if spans else None
            # Neighbours in a file take one read.
            if last and last.file == stored.file and last.start + last.needed == stored.offset:
                spans[-1] = last._replace(needed=last.needed + stored.nbytes)
            else:
                spans.append(Span.around(stored.file, stored.offset, stored.nbytes))
            starts[index] = sum(span.room for span in spans[:-1]) + spans[-1].needed - stored.nbytes
        return cls(spans, starts)

    @property
    def room(self) -> int:
        return sum(span.room for span in self.spans)


class HostPool:
    """Files are read into the very memory that the CPU kernel computes from. The kernel waits for
    each expert only when it comes to it.

    Attributes:
        states: by slot, LOADING, READY or FAILED.
    """

    def __init__(self, slots: int, room: int, like: ExpertParams, num_experts: int) -> None:
        self._memory = aligned_empty((slots, room), np.uint8, BLOCK)
        self._like = like
        self._addresses = np.zeros((slots, 4), np.uint64)
        self._count = num_experts
        self.states = np.full(slots, LOADING, np.int64)
        self._addresses[:, 3] = self.states.ctypes.data + 8 * np.arange(slots)

    def target(self, slot: int, layout: Layout) -> np.ndarray:
        """Where to read the expert that is to have a slot."""
        memory = self._memory[slot]
        self._addresses[slot, :3] = [memory.ctypes.data + start for start in layout.starts]
        return memory

    def provide(self, slots: np.ndarray) -> tuple[Provider, np.ndarray]:
        """A provider of the slots' experts, best taken in that order, and their numbers in it."""
        table = np.zeros((self._count, 4), np.uint64)
        table[: len(slots)] = self._addresses[slots]
        return InPlace(self._like, table.view(np.uint32)), np.arange(len(slots))

    def overwrite(self, slot: int, layout: Layout, matrices: ExpertParams) -> None:
        for matrix, start in zip(matrices, layout.starts, strict=True):
            np.ndarray(matrix.shape, matrix.dtype, self._memory[slot], start)[:] = matrix


@functools.partial(jax.jit, donate_argnums=0)
def put_expert(pool: ExpertParams, slot: int, matrices: ExpertParams) -> ExpertParams:
    return jax.tree.map(
        lambda w, matrix: as_bits(w).at[slot].set(as_bits(matrix)).view(w.dtype), pool, matrices
    )


class DevicePool:
    """Arrays on the default device, filled through host memory that is freed after each copy."""

    def __init__(self, slots: int, like: ExpertParams) -> None:
        self._arrays = jax.tree.map(lambda w: jnp.zeros((slots, *w.shape[1:]), w.dtype), like)
        self._staged: dict[int, tuple[np.ndarray, Layout]] = {}
        self.states = np.full(slots, LOADING, np.int64)

    def target(self, slot: int, layout: Layout) -> np.ndarray:
        self._staged[slot] = aligned_empty((layout.room,), np.uint8, BLOCK), layout
        return self._staged[slot][0]

    def provide(self, slots: np.ndarray) -> tuple[Provider, np.ndarray]:
        while (self.states[slots] == LOADING).any():
            time.sleep(1e-4)
        for slot in [slot for slot in self._staged if self.states[slot] != LOADING]:
            memory, layout = self._staged.pop(slot)
            if self.states[slot] == FAILED:
                memory[:] = 0xFF  # NaN, in every float type.
            matrices = (
                np.ndarray(w.shape[1:], w.dtype, memory, start)
                for w, start in zip(self._arrays, layout.starts, strict=True)
            )
            self._arrays = put_expert(self._arrays, slot, with_leaves(self._arrays, matrices))
        return self._arrays, slots

    def overwrite(self, slot: int, _layout: Layout, matrices: ExpertParams) -> None:
        self._arrays = put_expert(self._arrays, slot, matrices)
