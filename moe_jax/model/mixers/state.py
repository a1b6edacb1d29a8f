"""How a mixer keeps state for the sequences that the engine runs.

A step has T tokens, which belong to up to N sequences. All sequences share P pages, so no shape
depends on a sequence's length.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from moe_jax.kernels.backends import uses_cpu_inference_kernels
from moe_jax.parallel.sharding import current_mesh, head_axes, replicated
from moe_jax.trees import Array

PAGE_SIZE = 128

Shapes = tuple[tuple[int, ...], ...]


class Runs(NamedTuple):
    """For a recurrent state: the R runs of a step's tokens that each belong to one sequence.

    Attributes:
        firsts: [R] each run's first token.
        ends: [R] one past its last. A run that is only padding has 0 for both.
        sources: [R] the slot that has the sequence's state, or -1 before its first token.
        targets: [R] the slot for its state after this step, or -1 for padding.
    """

    firsts: Array
    ends: Array
    sources: Array
    targets: Array

    def tokens(self, count: int) -> jax.Array:
        """[T, R] whether each of the step's `count` tokens is in each run."""
        numbers = jnp.arange(count)[:, None]
        return (numbers >= self.firsts[None]) & (numbers < self.ends[None])


class Places(NamedTuple):
    """Where a step's tokens stand. Those of one sequence are next to each other, and in order."""

    sequences: Array  # [T] each token's row among the N, or -1 for padding
    positions: Array  # [T]
    pages: Array  # [N, pages] each sequence's pages in order, then -1
    window_pages: Array | None = None  # Likewise, with -1 also for those that the window has left
    runs: Runs | None = None

    def for_state(self, spec: StateSpec) -> Places:
        """With the pages that such a state has as its `pages`."""
        if spec.window is None:
            return self
        assert self.window_pages is not None
        return self._replace(pages=self.window_pages)


def read_slots(store: jax.Array, runs: Runs) -> jax.Array:
    """[R, ...] as each sequence's last step left it, or zeros before its first token."""
    sources = jnp.asarray(runs.sources)
    return jnp.where(jnp.expand_dims(sources < 0, range(1, store.ndim)), 0, store[sources])


def write_slots(store: jax.Array, runs: Runs, values: jax.Array) -> jax.Array:
    return store.at[runs.targets].set(values, mode="drop", wrap_negative_indices=False)


class State(NamedTuple):
    """What one mixer keeps for all sequences.

    Repeating a step must give the same state as running it once. So pages are written only at the
    step's own positions, and a recurrent state is read from one slot and written to another.
    """

    paged: tuple[jax.Array, ...]  # Each [P, heads, PAGE_SIZE, size]. Read only what was written.
    recurrent: tuple[jax.Array, ...]  # Each [slots, ...]

    def write_pages(self, places: Places, *values: jax.Array) -> State:
        """Stores values [T, heads, size] of this step's tokens, one array for each paged store."""
        pairs = zip(self.paged, values, strict=True)
        return self._replace(paged=tuple(_write_by_head(*pair, places) for pair in pairs))

    def copy_page(self, source: Array, target: Array) -> State:
        paged = tuple(store.at[target].set(store[source]) for store in self.paged)
        return self._replace(paged=paged)

    def read_recurrent(self, places: Places) -> tuple[jax.Array, ...]:
        """Each [R, ...] as the last step of each of `places.runs` left it, or at first zeros."""
        assert places.runs is not None
        return tuple(read_slots(store, places.runs) for store in self.recurrent)

    def write_recurrent(self, places: Places, *values: jax.Array) -> State:
        """Stores each [R, ...] as it is after this step."""
        assert places.runs is not None
        pairs = zip(self.recurrent, values, strict=True)
        return self._replace(recurrent=tuple(write_slots(s, places.runs, new) for s, new in pairs))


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


class Room(NamedTuple):
    """How much state there is for all sequences together."""

    pages: int
    window_pages: int = 0  # Layers with a window have these instead.
    slots: int = 0  # For recurrent states.


@dataclasses.dataclass(frozen=True)
class StateSpec:
    """What a mixer keeps. The engine allocates and frees that, and knows no more about it.

    Attributes:
        per_token: the shapes (heads, size) that it keeps in pages. Attention has its keys and
            values, and latent attention has one latent of a single head.
        per_sequence: the shapes of its recurrent state, which is float32.
        window: if it reads only so many of the last tokens. Earlier pages are then freed.
    """

    per_token: Shapes = ()
    per_sequence: Shapes = ()
    window: int | None = None

    @property
    def values_per_token(self) -> int:
        return sum(map(math.prod, self.per_token))

    @property
    def values_per_sequence(self) -> int:
        return sum(map(math.prod, self.per_sequence))

    def _page_shapes(self, room: Room) -> list[tuple[int, ...]]:
        pages = room.pages if self.window is None else room.window_pages
        return [(pages, heads, PAGE_SIZE, size) for heads, size in self.per_token]

    def bytes_per_device(self, room: Room, dtype: DTypeLike) -> int:
        """Of what `allocate` gives."""
        shapes = self._page_shapes(room)
        if (mesh := current_mesh()) is not None:
            shapes = [NamedSharding(mesh, head_axes(mesh, s[1])).shard_shape(s) for s in shapes]
        paged = sum(map(math.prod, shapes)) * jnp.dtype(dtype).itemsize
        return paged + 4 * room.slots * self.values_per_sequence

    def allocate(self, room: Room, dtype: DTypeLike, backend: str) -> State:
        paged = [jax.ShapeDtypeStruct(shape, dtype) for shape in self._page_shapes(room)]
        slots = [jax.ShapeDtypeStruct((room.slots, *own), "float32") for own in self.per_sequence]
        leaves = paged + slots
        if leaves and uses_cpu_inference_kernels(backend, dtype):
            from moe_jax.kernels.cpu.host import untouched  # Numba is slow to import.

            arrays = untouched(*leaves)  # A page or a slot then costs no memory until it is used.
        else:
            arrays = tuple(jax.lax.empty(leaf.shape, leaf.dtype) for leaf in leaves)
        return placed_state(State(arrays[: len(paged)], arrays[len(paged) :]))
