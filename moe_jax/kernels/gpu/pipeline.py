"""The Mosaic GPU program that all of our Hopper products share: bfloat16, summed in float32.

Each of the GPU's processors stays for the whole call, and takes tiles of the result in turn. Of its
three warpgroups, one copies operands into a ring of buffers in shared memory. The other two each
multiply half of the tile's rows. The copies run ahead, so the next tile's operands arrive while
this tile is being stored.
"""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.kernels.gpu.device import Ref, processor_count, shared_matrices

BLOCK = 64  # The rows of one warpgroup, the depth of one step, and the columns of one store.
TILE_HEIGHT = 2 * BLOCK
MAX_TILE_WIDTH = 256  # The widest that the tensor cores take.

_RING_BYTES = 192 * 1024  # Of a processor's 227 KiB. Results on their way out take 32.
_COPIER = 2  # The warpgroup's number.
# The warpgroups have 512 registers a thread between them.
_COPIER_REGISTERS = 40
_MULTIPLIER_REGISTERS = 232


class Term(NamedTuple):
    """One product of those that a tile is the sum of.

    `operands(step)` gives a block of the left matrix, and blocks of the right that go side by side.
    """

    steps: int | jax.Array
    operands: Callable[[jax.Array], tuple[Ref, Sequence[Ref]]]


class Tile(abc.ABC):
    """One tile [TILE_HEIGHT, width] of a result: what it is made from, and where it goes."""

    @abc.abstractmethod
    def terms(self) -> list[Term]: ...

    @abc.abstractmethod
    def results(self, sums: jax.Array, half: jax.Array) -> Iterator[tuple[jax.Array, Ref]]:
        """From that half of the rows, blocks [BLOCK, BLOCK] and their places in the outputs."""


class Layout(NamedTuple):
    """The width of a tile, and whether each operand lies with its summed axis first."""

    width: int
    left_by_depth: bool
    right_by_depth: bool


class _Ring(NamedTuple):
    left: Ref
    right: Ref
    filled: Ref  # For each buffer, a barrier that its copies arrive at,
    emptied: Ref  # and one that the multipliers arrive at.

    def slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.left.shape[0]))


def _copy_tile(ring: _Ring, tile: Tile, done: jax.Array) -> jax.Array:
    """`done` counts this processor's steps so far."""

    def copy(term: Term, step: jax.Array, done: jax.Array) -> jax.Array:
        slot = ring.slot(done)

        @pl.when(done >= ring.left.shape[0])
        def _() -> None:
            plgpu.barrier_wait(ring.emptied.at[slot])

        left, rights = term.operands(step)
        plgpu.copy_gmem_to_smem(
            left,
            ring.left.at[slot],
            ring.filled.at[slot],
        )
        height = ring.right.shape[1] // len(rights)
        for index, right in enumerate(rights):
            place = ring.right.at[slot, pl.ds(index * height, height)]
            plgpu.copy_gmem_to_smem(
                right,
                place,
                ring.filled.at[slot],
            )
        return done + 1

    for term in tile.terms():
        done = lax.fori_loop(0, term.steps, functools.partial(copy, term), done)
    return done


def _multiply_tile(
    ring: _Ring, layout: Layout, outgoing: Ref, tile: Tile, done: jax.Array
) -> jax.Array:
    half = lax.axis_index("warpgroup")
    rows = pl.ds(half * BLOCK, BLOCK)
    steps = sum(term.steps for term in tile.terms())

    def release_before(step: jax.Array | int) -> None:
        @pl.when(step > 0)
        def _() -> None:
            plgpu.barrier_arrive(ring.emptied.at[ring.slot(done + step - 1)])

    def accumulate(sums: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            slot = ring.slot(done + step)
            plgpu.barrier_wait(ring.filled.at[slot])
            if layout.left_by_depth:
                left = ring.left.at[slot, :, rows].transpose((1, 0))
            else:
                left = ring.left.at[slot, rows]
            right = ring.right.at[slot]
            plgpu.wgmma(sums, left, right if layout.right_by_depth else right.transpose((1, 0)))
            plgpu.wgmma_wait(1)  # This step's product goes on, and the one before it is over.
            release_before(step)

        return sums[...]

    sums = pl.run_scoped(accumulate, plgpu.ACC((BLOCK, layout.width), jnp.float32))
    release_before(steps)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for index, (block, place) in enumerate(tile.results(sums, half)):
        buffer = outgoing.at[half, index % 2]
        if index >= 2:
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        buffer[...] = block.astype(buffer.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, place)
    return done + steps


def run_tiles(
    tiles: Callable[..., tuple[int | jax.Array, Callable[[jax.Array], Tile]]],
    layout: Layout,
    right_parts: int,
    inputs: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """`tiles(*inputs, *outputs)` takes references, and gives a count and the tile of a number."""
    processors = processor_count()
    depth = min(8, _RING_BYTES // (2 * BLOCK * (TILE_HEIGHT + layout.width)))

    def ring_buffers(size: int, by_depth: bool) -> Any:
        return shared_matrices(depth, *((BLOCK, size) if by_depth else (size, BLOCK)))

    def kernel(*refs: Ref) -> None:
        *arrays, left, right, filled, emptied, outgoing = refs
        ring = _Ring(left, right, filled, emptied)
        count, tile_at = tiles(*arrays)
        first = lax.axis_index("processor")
        turns = lax.div(count - first + processors - 1, jnp.int32(processors))

        def each_tile(work: Callable[[Tile, jax.Array], jax.Array]) -> jax.Array:
            def turn(index: jax.Array, done: jax.Array) -> jax.Array:
                return work(tile_at(first + index * processors), done)

            return lax.fori_loop(0, turns, turn, jnp.int32(0))

        def copier() -> None:
            plgpu.set_max_registers(_COPIER_REGISTERS, action="decrease")
            done = each_tile(functools.partial(_copy_tile, ring))

            @pl.loop(jnp.maximum(done - depth, 0), done)  # Every arrival must be waited for.
            def _(step: jax.Array) -> None:
                plgpu.barrier_wait(emptied.at[ring.slot(step)])

        def multiplier() -> None:
            plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
            each_tile(functools.partial(_multiply_tile, ring, layout, outgoing))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        lax.cond(lax.axis_index("warpgroup") == _COPIER, copier, multiplier)

    call = plgpu.kernel(
        kernel,
        out_type=list(outputs),
        scratch_types=[
            ring_buffers(TILE_HEIGHT, layout.left_by_depth),
            ring_buffers(layout.width, layout.right_by_depth),
            plgpu.Barrier(num_arrivals=1 + right_parts, num_barriers=depth),
            plgpu.Barrier(num_arrivals=2, num_barriers=depth),
            shared_matrices(2, 2, BLOCK, BLOCK),
        ],
        grid=(processors,),
        grid_names=("processor",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
        ),
    )
    return list(call(*inputs))
