"""Products with quantised matrices for Hopper GPUs, which dequantise in registers.

The tensor cores take only their left operand from registers, so the weights go on the left, and the
result is transposed. Each block of the kernel takes one tile of tokens and BLOCK rows of a matrix,
whose length must be a multiple of BLOCK.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.kernels.gpu.device import Ref, only_on_cuda
from moe_jax.kernels.gpu.hopper import ROW_TILE, RowTiles
from moe_jax.kernels.gpu.pipeline import BLOCK
from moe_jax.kernels.varying import vary_like
from moe_jax.quantization import INT8, Format, Quantized
from moe_jax.quantization.quantized import levels_of

_PART = 16  # So many neighbours in a row have one scale in every format.
_STAGES = 4
_LEAST_TOKENS = 8


class _Tiles(NamedTuple):
    """For each tile of tokens."""

    is_used: Ref
    token_tile: Ref
    code_matrix: Ref
    factor_matrix: Ref


def _parts(format: Format, codes: jax.Array) -> list[jax.Array]:
    """The float32 levels of a block's bytes, as [BLOCK, _PART] after [BLOCK, _PART]."""
    wide = codes.astype(jnp.float32 if format.is_float else jnp.int32)
    parts = [wide[:, first : first + _PART] for first in range(0, wide.shape[1], _PART)]
    if format.bits == 4:
        parts = [levels_of(format, part >> shift & 15) for part in parts for shift in (0, 4)]
    return [part.astype(jnp.float32) for part in parts]


def _dequantised(format: Format, codes: Ref, factors: Ref) -> jax.Array:
    def factor(group: int, which: int) -> jax.Array:
        return lax.broadcast_in_dim(factors[group, which], (BLOCK, _PART), [0])

    parts = _parts(format, codes[...])
    groups, count, _ = factors.shape
    values = []
    for number, levels in enumerate(parts):
        group = number * groups // len(parts)
        scaled = levels * factor(group, 0)
        values.append(scaled + factor(group, 1) if count == 2 else scaled)
    return jnp.concatenate(values, axis=1).astype(jnp.bfloat16)


def _kernel(
    format: Format, height: int, table: Ref, tokens: Ref, codes: Ref, factors: Ref, out: Ref
) -> None:
    number = lax.axis_index("tile")
    block = lax.axis_index("block")
    tile = _Tiles(*(table[field, number] for field in range(len(_Tiles._fields))))
    steps = tokens.shape[1] // BLOCK
    specs = [
        plgpu.BlockSpec((height, BLOCK), lambda step: (tile.token_tile, step)),
        plgpu.BlockSpec((BLOCK, codes.shape[2] // steps), lambda step: (block, step)),
        plgpu.BlockSpec(
            (factors.shape[1] // steps, factors.shape[2], BLOCK), lambda step: (step, 0, block)
        ),
    ]

    def accumulate(sums: Ref) -> jax.Array:
        def add_step(_: object, tokens: Ref, codes: Ref, factors: Ref) -> None:
            plgpu.wgmma(sums, _dequantised(format, codes, factors), tokens.transpose((1, 0)))
            plgpu.wgmma_wait(0)

        run = plgpu.emit_pipeline(
            add_step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES
        )
        run(tokens, codes.at[tile.code_matrix], factors.at[tile.factor_matrix])
        return sums[...]

    @pl.when(tile.is_used != 0)
    def _() -> None:
        sums = pl.run_scoped(accumulate, plgpu.ACC((BLOCK, height), jnp.float32))
        out[pl.ds(block * BLOCK, BLOCK), pl.ds(number * height, height)] = sums


def _factors(stack: Quantized) -> jax.Array:
    """[E, groups, 1 or 2, out], where no group is longer than a step of the kernel."""
    depth = stack.shape[-1]
    span = stack.dtype.group or stack.dtype.block or depth
    factors = jnp.moveaxis(stack.factors(), 1, -1)
    return jnp.repeat(factors, max(1, span // BLOCK), axis=1)[:, : depth // min(span, BLOCK)]


def _product(rows: jax.Array, stack: Quantized, tiles: RowTiles, height: int) -> jax.Array:
    numbers = jnp.arange(len(tiles.groups))
    width = stack.shape[1]
    # A cache's pool holds far more experts than one call needs the scales of.
    is_pool = len(numbers) < len(stack)
    needed = stack[tiles.groups] if is_pool else stack
    among_needed = numbers if is_pool else tiles.groups

    format = stack.dtype
    if format.bits in (4, 8) and format.panel == 1 and width % BLOCK == 0:
        codes = stack.codes.view(jnp.float8_e4m3fn) if format.is_float else stack.codes
        code_matrix = tiles.groups
    else:  # The kernel cannot read these as they lie, so each code first gets a byte.
        codes = jnp.pad(needed.levels(), ((0, 0), (0, -width % BLOCK), (0, 0)))
        format = format if format.is_float else INT8
        code_matrix = among_needed
    factors = jnp.pad(_factors(needed), ((0, 0), (0, 0), (0, 0), (0, -width % BLOCK)))

    token_tile = jnp.minimum(numbers, len(rows) // height - 1)
    table = _Tiles(numbers < tiles.starts[-1], token_tile, code_matrix, among_needed)
    call = plgpu.kernel(
        functools.partial(_kernel, format, height),
        out_type=jax.ShapeDtypeStruct((codes.shape[1], len(numbers) * height), jnp.float32),
        grid=(len(numbers), codes.shape[1] // BLOCK),
        grid_names=("tile", "block"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )
    result = call(only_on_cuda(jnp.stack(table).astype(jnp.int32)), rows, codes, factors)
    return vary_like(result[:width].T, rows)


def grouped_product(rows: jax.Array, stack: Quantized, tiles: RowTiles) -> jax.Array:
    """As `hopper.products`, with one matrix [E, out, in] and a float32 result."""
    return _product(rows, stack, tiles, ROW_TILE)


def dense_product(rows: jax.Array, matrix: Quantized) -> jax.Array:
    """bfloat16 rows [T, in] through a matrix [out, in], in float32."""
    height = min(ROW_TILE, max(_LEAST_TOKENS, pl.next_power_of_2(len(rows))))
    count = pl.cdiv(len(rows), height)
    tiles = RowTiles(jnp.array([0, count]), jnp.zeros(count, jnp.int32))
    padded = jnp.pad(rows, ((0, -len(rows) % height), (0, 0)))
    stack = jax.tree.map(lambda array: array[None], matrix)
    return _product(padded, stack, tiles, height)[: len(rows)]
