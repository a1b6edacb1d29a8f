"""The fixed memory that an expert cache fills: on the host, or on any device."""

import contextlib
import functools
import time
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from moe_jax.checkpoints.sources import Stored, aligned_empty
from moe_jax.experts import ExpertParams
from moe_jax.experts.provider import InPlace, Provider, Spread
from moe_jax.kernels.cpu import ARRAYS_PER_MATRIX, FAILED, LOADING, STATE_COLUMN
from moe_jax.offload.direct import DeviceBuffer
from moe_jax.offload.disk import BLOCK, HostBuffer, Span, Target
from moe_jax.offload.slots import put_expert, spread_stacks, update_slot, with_expert
from moe_jax.parallel.mesh import devices_of
from moe_jax.quantization import DType, Weight
from moe_jax.trees import count_bytes, with_leaves


class Layout(NamedTuple):
    """How one expert is read."""

    spans: list[Span]
    starts: list[int]  # Of each of its arrays, in the memory that the spans fill.
    like: ExpertParams  # Of its layer, since layers may differ in their formats.

    @classmethod
    def of(cls, matrices: tuple[Stored, ...], like: ExpertParams) -> Layout:
        spans: list[Span] = []
        starts = [0] * len(matrices)
        in_order = sorted(enumerate(matrices), key=lambda item: (item[1].file, item[1].offset))
        for index, stored in in_order:
            last = spans[-1] if spans else None
            # Neighbours in a file take one read.
            if last and last.file == stored.file and last.start + last.needed == stored.offset:
                spans[-1] = last._replace(needed=last.needed + stored.nbytes)
            else:
                spans.append(Span.around(stored.file, stored.offset, stored.nbytes))
            starts[index] = sum(span.room for span in spans[:-1]) + spans[-1].needed - stored.nbytes
        return cls(spans, starts, like)

    @property
    def room(self) -> int:
        return sum(span.room for span in self.spans)


@functools.lru_cache(1024)
def _columns(like: ExpertParams) -> np.ndarray:
    """Where each of an expert's arrays has its address, among those of an `InPlace` provider."""
    counts = [len(jax.tree.leaves(matrix)) for matrix in like]
    return np.flatnonzero(np.arange(ARRAYS_PER_MATRIX) < np.array(counts)[:, None])


class HostPool:
    """Files are read into the very memory that the CPU kernel computes from. The kernel waits for
    each expert only when it comes to it.

    Attributes:
        states: by slot, LOADING, READY or FAILED.
    """

    def __init__(self, slots: int, room: int, num_experts: int) -> None:
        self._memory = aligned_empty((slots, room), np.uint8, BLOCK)
        self._addresses = np.zeros((slots, STATE_COLUMN + 1), np.uint64)
        self._count = num_experts
        self.states = np.full(slots, LOADING, np.int64)
        self._addresses[:, STATE_COLUMN] = self.states.ctypes.data + 8 * np.arange(slots)
        self._firsts = (self._memory.ctypes.data + room * np.arange(slots)).tolist()

    def target(self, slot: int, layout: Layout) -> Target:
        """Where to read the expert that is to have a slot."""
        first = self._firsts[slot]
        self._addresses[slot, _columns(layout.like)] = [first + start for start in layout.starts]
        return HostBuffer(self._memory[slot])

    def cancel(self, slot: int) -> None:
        """Its read will not begin."""
        self.states[slot] = FAILED

    def provide(self, slots: np.ndarray, like: ExpertParams) -> tuple[Provider, np.ndarray]:
        """A provider of the slots' experts, best taken in that order, and their numbers in it."""
        table = np.zeros((self._count, self._addresses.shape[1]), np.uint64)
        table[: len(slots)] = self._addresses[slots]
        return InPlace(like, table.view(np.uint32)), np.arange(len(slots))

    def overwrite(self, slot: int, layout: Layout, matrices: ExpertParams) -> None:
        for array, start in zip(jax.tree.leaves(matrices), layout.starts, strict=True):
            np.ndarray(array.shape, array.dtype, self._memory[slot], start)[:] = array


@functools.partial(jax.jit, donate_argnums=0)
def _with_bytes(
    stacks: ExpertParams, slot: int, memory: jax.Array, starts: np.ndarray
) -> ExpertParams:
    """Fills a slot from bytes in which the expert's arrays begin at `starts`."""
    arrays = []
    given, structure = jax.tree.flatten(stacks)
    for stack, start in zip(given, starts, strict=True):
        own = jax.lax.dynamic_slice_in_dim(memory, start, stack.nbytes // len(stack))
        arrays.append(own.view(stack.dtype).reshape(stack.shape[1:]))
    return with_expert(stacks, slot, jax.tree.unflatten(structure, arrays))


def _by_dtype(params: ExpertParams) -> dict[tuple[str, DType], Weight]:
    return {(name, weight.dtype): weight for name, weight in params.arrays.items()}


def _kinds(likes: Iterable[ExpertParams]) -> dict[tuple[str, DType], Weight]:
    """Each of an expert's weights, in each dtype that it has in any layer."""
    return {kind: weight for like in likes for kind, weight in _by_dtype(like).items()}


class DevicePool:
    """Arrays on one device or spread over a mesh. Each expert is read into a buffer of its own,
    which is freed once it has been copied to its slot.

    Neighbouring slots are on different devices, so that the most used experts are spread too. If
    layers differ in a matrix's format, a slot has room for that matrix in each format.

    Attributes:
        states: by slot, LOADING, READY or FAILED.
    """

    def __init__(
        self, slots: int, likes: list[ExpertParams], mesh: Mesh | None, direct: bool
    ) -> None:
        self._devices = devices_of(mesh)
        self._per_device = -(-slots // len(self._devices))
        self._direct = direct

        def zeros_on(device: jax.Device, like: Weight) -> Weight:
            shape = (self._per_device,)
            return jax.tree.map(
                lambda w: jnp.zeros(shape + w.shape[1:], w.dtype, device=device), like
            )

        self._is_spread = mesh is not None
        self._stacks = {}
        for kind, like in _kinds(likes).items():
            parts = [zeros_on(device, like) for device in self._devices]
            self._stacks[kind] = parts[0] if mesh is None else spread_stacks(parts, mesh)
        self._staged: dict[int, tuple[HostBuffer | DeviceBuffer, Layout]] = {}
        self.states = np.full(slots, LOADING, np.int64)

    @staticmethod
    def slot_bytes(likes: Iterable[ExpertParams]) -> int:
        """For one expert of each layer, as shapes."""
        return count_bytes(list(_kinds(likes).values()))

    def _stacks_like(self, like: ExpertParams) -> ExpertParams:
        return with_leaves(like, (self._stacks[kind] for kind in _by_dtype(like)))

    def _rows[Slots: (int, np.ndarray)](self, slots: Slots) -> Slots:
        count = len(self._devices)
        return slots % count * self._per_device + slots // count

    def _buffer(self, slot: int, size: int) -> HostBuffer | DeviceBuffer:
        if self._direct:
            with contextlib.suppress(MemoryError):  # It has only what JAX leaves of the GPU.
                return DeviceBuffer(size, self._devices[slot % len(self._devices)])
        return HostBuffer.new(size)

    def target(self, slot: int, layout: Layout) -> Target:
        buffer = self._buffer(slot, layout.room)
        self._staged[slot] = buffer, layout
        return buffer

    def cancel(self, slot: int) -> None:
        self.states[slot] = FAILED
        del self._staged[slot]

    def _copy_in(self, slot: int, buffer: HostBuffer | DeviceBuffer, layout: Layout) -> None:
        has_failed = self.states[slot] == FAILED
        # All ones are NaN in every float type.
        memory = np.full(layout.room, 0xFF, np.uint8) if has_failed else buffer.as_array()
        fill = functools.partial(_with_bytes, memory=memory, starts=np.array(layout.starts))
        stacks = self._stacks_like(layout.like)
        self._stacks |= _by_dtype(update_slot(stacks, self._rows(slot), fill))

    def provide(self, slots: np.ndarray, like: ExpertParams) -> tuple[Provider, np.ndarray]:
        while (self.states[slots] == LOADING).any():
            time.sleep(1e-4)
        arrived = [slot for slot in self._staged if self.states[slot] != LOADING]
        buffers = {slot: self._staged.pop(slot) for slot in arrived}
        for slot, (buffer, layout) in buffers.items():
            self._copy_in(slot, buffer, layout)
        if self._direct and buffers:  # CuPy would hand out a freed buffer that is still being read.
            jax.block_until_ready(list(self._stacks.values()))
        stacks = self._stacks_like(like)
        return Spread(stacks) if self._is_spread else stacks, self._rows(slots)

    def overwrite(self, slot: int, layout: Layout, matrices: ExpertParams) -> None:
        stacks = self._stacks_like(layout.like)
        self._stacks |= _by_dtype(put_expert(stacks, self._rows(int(slot)), matrices))
