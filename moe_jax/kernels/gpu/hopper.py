"""Grouped products for Hopper GPUs: bfloat16 in and out, summed in float32.

R rows are sorted into E groups, and each group is padded with zeros to whole tiles of ROW_TILE. So
no tile holds rows of two groups. Every width is a multiple of WIDTH_TILE, and at least MIN_WIDTH.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from moe_jax.kernels.gpu.device import Ref, only_on_cuda, processor_count
from moe_jax.kernels.gpu.pipeline import (
    BLOCK,
    MAX_TILE_WIDTH,
    TILE_HEIGHT,
    Layout,
    Term,
    Tile,
    run_tiles,
)
from moe_jax.kernels.varying import vary_like
from moe_jax.trees import with_leaves

ROW_TILE = MIN_WIDTH = TILE_HEIGHT
WIDTH_TILE = BLOCK

Finish = Callable[..., Sequence[jax.Array]]


class RowTiles(NamedTuple):
    starts: jax.Array  # [E + 1] each group's first tile, and then the number of tiles in use
    groups: jax.Array  # [R / ROW_TILE] each tile's group


class _Split(NamedTuple):
    """An axis in equal parts. The last part overlaps the one before it, rather than stick out."""

    blocks: int
    parts: int
    part_blocks: int

    @classmethod
    def of(cls, size: int, largest: int) -> _Split:
        count = pl.cdiv(size, largest)
        return cls(size // BLOCK, count, pl.cdiv(size // BLOCK, count))

    @property
    def part_size(self) -> int:
        return self.part_blocks * BLOCK

    def first_block(self, part: jax.Array) -> jax.Array:
        return jnp.minimum(part * self.part_blocks, self.blocks - self.part_blocks)


def _blocks(first: jax.Array | int, count: int = 1) -> pl.Slice | slice:
    return pl.ds(first * BLOCK, count * BLOCK)


def _divide(number: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(number, jnp.int32(by)), lax.rem(number, jnp.int32(by))


def _columns(sums: jax.Array, block: int) -> jax.Array:
    return sums[:, block * BLOCK : (block + 1) * BLOCK]


@dataclasses.dataclass
class _ProductTile(Tile):
    rows: Sequence[Ref]  # For each term, [R, K].
    weights: Sequence[Sequence[Ref]]  # For each term, the matrices that its rows meet.
    transposed: bool
    finish: Finish
    outputs: Sequence[Ref]
    group: jax.Array
    first_row: jax.Array  # In blocks, as the next two are.
    first_column: jax.Array
    width: int

    def _term(self, rows: Ref, matrices: Sequence[Ref]) -> Term:
        def operands(step: jax.Array) -> tuple[Ref, list[Ref]]:
            columns = _blocks(self.first_column, self.width)
            index = (_blocks(step), columns) if self.transposed else (columns, _blocks(step))
            first_row = 0 if rows.shape[0] == ROW_TILE else self.first_row
            left = rows.at[_blocks(first_row, 2), _blocks(step)]
            return left, [matrix.at[self.group, *index] for matrix in matrices]

        return Term(rows.shape[1] // BLOCK, operands)

    def terms(self) -> list[Term]:
        return list(map(self._term, self.rows, self.weights, strict=True))

    def results(self, sums: jax.Array, half: jax.Array) -> Iterator[tuple[jax.Array, Ref]]:
        for block in range(self.width):
            firsts = range(0, sums.shape[1] // BLOCK, self.width)
            values = self.finish(*(_columns(sums, first + block) for first in firsts))
            place = (_blocks(self.first_row + half), _blocks(self.first_column + block))
            for value, output in zip(values, self.outputs, strict=True):
                yield value, output.at[place]


def _products(
    rows: Sequence[jax.Array],
    weights: Sequence[Sequence[jax.Array]],
    tiles: RowTiles,
    transposed: bool,
    finish: Finish,
) -> list[jax.Array]:
    parts = len(weights[0])
    width = weights[0][0].shape[2 if transposed else 1]
    row_tiles = len(tiles.groups)
    widest = MAX_TILE_WIDTH // parts
    # With few tiles, as in decode, narrower ones let more processors read the weights.
    while widest > BLOCK and row_tiles * pl.cdiv(width, widest // 2) <= processor_count():
        widest //= 2
    split = _Split.of(width, widest)
    result = jax.ShapeDtypeStruct((row_tiles * ROW_TILE, width), jnp.bfloat16)
    count = len(jax.eval_shape(finish, *[result] * parts))

    def work(starts: Ref, groups: Ref, *refs: Ref) -> tuple[jax.Array, Callable[..., Tile]]:
        lefts, rights = with_leaves((rows, weights), refs[:-count])

        def tile_at(number: jax.Array) -> Tile:
            row_tile, part = _divide(number, split.parts)
            return _ProductTile(
                lefts,
                rights,
                transposed,
                finish,
                outputs=refs[-count:],
                group=groups[row_tile],
                first_row=2 * row_tile,
                first_column=split.first_block(part),
                width=split.part_blocks,
            )

        return starts[starts.shape[0] - 1] * split.parts, tile_at

    layout = Layout(parts * split.part_size, left_by_depth=False, right_by_depth=transposed)
    inputs = [only_on_cuda(tiles.starts), tiles.groups, *jax.tree.leaves((rows, weights))]
    return vary_like(run_tiles(work, layout, parts, inputs, [result] * count), rows)


def products(
    rows: jax.Array, matrices: Sequence[jax.Array], tiles: RowTiles, finish: Finish
) -> list[jax.Array]:
    """`finish(*products)`, of rows [R, in] through one or two matrices [E, out, in].

    `finish` works on each value by itself, before that is rounded or leaves the processor. Tiles
    that are not in use are left unwritten, and may hold anything. If the rows are a single tile,
    every tile of the result is made from it.
    """
    return _products([rows], [matrices], tiles, False, finish)


def transposed_products(
    rows: Sequence[jax.Array], matrices: Sequence[jax.Array], tiles: RowTiles
) -> jax.Array:
    """The sum of each rows [R, out] through the transpose of its own matrices [E, out, in]."""
    return _products(rows, [[matrix] for matrix in matrices], tiles, True, lambda y: [y])[0]


@dataclasses.dataclass
class _OuterTile(Tile):
    left: Ref
    right: Ref
    output: Ref
    group: jax.Array
    start: jax.Array  # Of the group's rows. All of these are in blocks.
    end: jax.Array
    first_row: jax.Array
    first_column: jax.Array
    width: int

    def terms(self) -> list[Term]:
        def operands(step: jax.Array) -> tuple[Ref, list[Ref]]:
            summed = _blocks(self.start + step)
            right = self.right.at[summed, _blocks(self.first_column, self.width)]
            return self.left.at[summed, _blocks(self.first_row, 2)], [right]

        return [Term(self.end - self.start, operands)]

    def results(self, sums: jax.Array, half: jax.Array) -> Iterator[tuple[jax.Array, Ref]]:
        for block in range(self.width):
            place = (_blocks(self.first_row + half), _blocks(self.first_column + block))
            yield _columns(sums, block), self.output.at[self.group, *place]


def outer_product(left: jax.Array, right: jax.Array, tiles: RowTiles) -> jax.Array:
    """[E, M, N]: leftᵀ · right over each group's rows of left [R, M] and right [R, N]."""
    groups = len(tiles.starts) - 1
    down = _Split(left.shape[1] // BLOCK, pl.cdiv(left.shape[1], TILE_HEIGHT), 2)
    across = _Split.of(right.shape[1], MAX_TILE_WIDTH)

    def work(starts: Ref, left: Ref, right: Ref, output: Ref) -> tuple[int, Callable[..., Tile]]:
        def tile_at(number: jax.Array) -> Tile:
            group, within = _divide(number, down.parts * across.parts)
            column, row = _divide(within, down.parts)
            return _OuterTile(
                left,
                right,
                output,
                group=group,
                start=2 * starts[group],
                end=2 * starts[group + 1],
                first_row=down.first_block(row),
                first_column=across.first_block(column),
                width=across.part_blocks,
            )

        return groups * down.parts * across.parts, tile_at

    layout = Layout(across.part_size, left_by_depth=True, right_by_depth=True)
    result = jax.ShapeDtypeStruct((groups, left.shape[1], right.shape[1]), jnp.bfloat16)
    inputs = [only_on_cuda(tiles.starts), left, right]
    return vary_like(run_tiles(work, layout, 1, inputs, [result])[0], left)
