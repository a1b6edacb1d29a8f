"""What a mixer is, and how it keeps state for the sequences that the engine runs.

A step has T tokens, which belong to up to N sequences. All sequences share P pages, so no shape
depends on a sequence's length.
"""

import abc
import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from moe_jax.kernels.backends import uses_cpu_inference_kernels
from moe_jax.parallel.sharding import current_mesh, head_axes, replicated
from moe_jax.trees import Array

PAGE_SIZE = 128

Shapes = tuple[tuple[int, ...], ...]


class Places(NamedTuple):
    """Where a step's tokens stand. Those of one sequence are next to each other, and in order."""

    sequences: Array  # [T] each token's row among the N, or -1 for padding
    positions: Array  # [T]
    pages: Array  # [N, pages] each sequence's pages in order, then -1
    current: Array  # [N] which of its two copies of recurrent state each sequence is at


class State(NamedTuple):
    """What one mixer keeps for all sequences.

    Repeating a step must give the same state as running it once. So pages are written only at the
    step's own positions, and a recurrent state is read from one copy and written to the other.
    """

    paged: tuple[jax.Array, ...]  # Each [P, heads, PAGE_SIZE, size]. Read only what was written.
    recurrent: tuple[jax.Array, ...]  # Each [N, 2, ...]

    def write_pages(self, places: Places, *values: jax.Array) -> State:
        """Stores values [T, heads, size] of this step's tokens, one array for each paged store."""
        pairs = zip(self.paged, values, strict=True)
        return self._replace(paged=tuple(_write_by_head(*pair, places) for pair in pairs))

    def copy_page(self, source: Array, target: Array) -> State:
        paged = tuple(store.at[target].set(store[source]) for store in self.paged)
        return self._replace(paged=paged)

    def read_recurrent(self, places: Places) -> tuple[jax.Array, ...]:
        """Each [N, ...] as the sequence's last step left it, or zeros before its first token."""
        rows = jnp.arange(len(places.current))
        begins = ((places.sequences[None] == rows[:, None]) & (places.positions[None] == 0)).any(1)
        states = (store[rows, places.current] for store in self.recurrent)
        return tuple(jnp.where(jnp.expand_dims(begins, range(1, s.ndim)), 0, s) for s in states)

    def write_recurrent(self, places: Places, *values: jax.Array) -> State:
        """Stores each [N, ...] as it is after this step. It counts once the engine commits."""
        index = (jnp.arange(len(places.current)), 1 - places.current)
        pairs = zip(self.recurrent, values, strict=True)
        return self._replace(recurrent=tuple(store.at[index].set(new) for store, new in pairs))


def _write(store: jax.Array, new: jax.Array, places: Places) -> jax.Array:
    count, heads, _, size = store.shape
    page = places.pages[places.sequences, places.positions // PAGE_SIZE]
    page = jnp.where(places.sequences < 0, count, page)
    first_rows = (page[:, None] * heads + jnp.arange(heads)[None]) * PAGE_SIZE
    rows = first_rows + (places.positions % PAGE_SIZE)[:, None]
    # By the first axis alone, since XLA would transpose the whole cache for any other.
    return store.reshape(-1, size).at[rows].set(new, mode="drop").reshape(store.shape)


def _write_by_head(store: jax.Array, new: jax.Array, places: Places) -> jax.Array:
    mesh = current_mesh()
    if mesh is None:
        return _write(store, new, places)
    by_head = head_axes(mesh, store.shape[1])
    specs = (by_head, by_head, PartitionSpec())
    return jax.shard_map(_write, in_specs=specs, out_specs=by_head, check_vma=False)(
        store, new, places
    )


def placed_state(state: State) -> State:
    """On a mesh, pages are split by head, and every device has all of the recurrent state."""
    mesh = current_mesh()
    if mesh is None:
        return state
    specs = tuple(head_axes(mesh, store.shape[1]) for store in state.paged)
    return State(jax.lax.with_sharding_constraint(state.paged, specs), replicated(state.recurrent))


@dataclasses.dataclass(frozen=True)
class StateSpec:
    """What a mixer keeps. The engine allocates and frees that, and knows no more about it.

    Attributes:
        per_token: the shapes (heads, size) that it keeps in pages. Attention has its keys and
            values, and latent attention would have one latent of a single head.
        per_sequence: the shapes of its recurrent state, which is float32.
    """

    per_token: Shapes = ()
    per_sequence: Shapes = ()

    @property
    def values_per_token(self) -> int:
        return sum(map(math.prod, self.per_token))

    def bytes_per_device(self, pages: int, sequences: int, dtype: DTypeLike) -> int:
        """Of what `allocate` gives."""
        mesh = current_mesh()
        values = 0
        for heads, size in self.per_token:
            shape: tuple[int, ...] = (pages, heads, PAGE_SIZE, size)
            if mesh is not None:
                shape = NamedSharding(mesh, head_axes(mesh, heads)).shard_shape(shape)
            values += math.prod(shape)
        recurrent = 2 * sequences * sum(map(math.prod, self.per_sequence))
        return values * jnp.dtype(dtype).itemsize + 4 * recurrent

    def allocate(self, pages: int, sequences: int, dtype: DTypeLike, backend: str) -> State:
        shapes = [
            jax.ShapeDtypeStruct((pages, heads, PAGE_SIZE, size), dtype)
            for heads, size in self.per_token
        ]
        if shapes and uses_cpu_inference_kernels(backend, dtype):
            from moe_jax.kernels.cpu.host import untouched  # Numba is slow to import.

            paged = untouched(*shapes)  # A page then costs no memory until it is used.
        else:
            paged = tuple(jax.lax.empty(shape.shape, shape.dtype) for shape in shapes)
        recurrent = (jnp.zeros((sequences, 2, *shape), jnp.float32) for shape in self.per_sequence)
        return placed_state(State(paged, tuple(recurrent)))


class Mixer(nnx.Module):
    """The part of a block that mixes positions, such as attention. It owns its state.

    If it has a choice of kernels, it keeps that in an attribute `backend`, which loading sets.
    """

    @property
    @abc.abstractmethod
    def state_spec(self) -> StateSpec:
        """What it keeps for a sequence between the engine's steps."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array) -> jax.Array:
        """Mixes whole sequences, [B, S, D] -> [B, S, D]."""

    @abc.abstractmethod
    def extend(self, x: jax.Array, state: State, places: Places) -> tuple[jax.Array, State]:
        """Mixes a step's tokens [1, T, D] with what came before them, and returns the new state."""

    def reads_whole_table(self, dtype: DTypeLike) -> bool:
        """Whether its work grows with the page table's width, which the engine then keeps small."""
        return False

    def mixing_flops(self, seq_len: int) -> float:
        """FLOPs for one token, on average over a sequence, beside the products with its weights."""
        return 0
