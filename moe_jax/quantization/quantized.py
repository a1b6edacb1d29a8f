"""A quantised weight, and what plain JAX can do with it. A kernel is only a faster way."""

import dataclasses
import math
from typing import Self, TypeIs

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.quantization.formats import Format
from moe_jax.quantization.layout import STEP, STEP_WORDS, planes
from moe_jax.trees import Array, Composite, PyTree, count_bytes

type DType = DTypeLike | Format


def _static() -> PyTree:
    return dataclasses.field(metadata={"static": True})


def _parts(size: int, part: int | None) -> int:
    return 1 if part is None else -(-size // part)


def levels_of(format: Format, codes: jax.Array) -> jax.Array:
    """For codes of under 8 bits. A table is read by shifts, since XLA would not fuse a gather."""
    if not format.table:
        return codes - format.zero
    wide = codes.astype(jnp.int32)
    first, second, third, fourth = np.array(format.table, np.int8).view(np.int32)
    low = jnp.where(wide < 4, first, second)
    word = jnp.where(wide < 8, low, jnp.where(wide < 12, third, fourth))
    return (word << 24 - 8 * (wide & 3) >> 24).astype(codes.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(Composite):
    """A matrix [out, in], or a stack of them, in a `Format`.

    Each array is [..., panels, length], so it is stacked, indexed and sharded as the matrices are.

    Attributes:
        codes: int8. A panel has [steps, bits, rows, 4], as `layout.py` describes.
        scales: a panel has [blocks, 1, rows], or with offsets [blocks, 2, rows].
        multipliers: if the format has groups, int8. A panel has [groups, 1 or 2, rows].
        dtype: the format.
        matrix_shape: (out, in), without the padding.
    """

    codes: PyTree
    scales: PyTree
    multipliers: PyTree
    dtype: Format = _static()
    matrix_shape: tuple[int, int] = _static()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], *self.matrix_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return count_bytes(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: PyTree) -> Self:
        """Some of a stack's matrices."""
        if index is not Ellipsis and self.ndim == 2:
            raise TypeError("a quantised matrix cannot be indexed; dequantise it with astype")
        return jax.tree.map(lambda array: array[index], self)

    def rows(self, numbers: Array) -> Quantized:
        """Those rows of one matrix, as a stack of matrices [1, in]. On the host they stay there."""
        panel = self.dtype.panel

        def own(array: Array, together: int) -> Array:
            by_row = array.reshape(len(array), -1, panel, together)
            return by_row[numbers // panel, :, numbers % panel].reshape(*numbers.shape, 1, -1)

        multipliers = None if self.multipliers is None else own(self.multipliers, 1)
        arrays = own(self.codes, 4), own(self.scales, 1), multipliers
        return Quantized(*arrays, self.dtype.with_panel(1), (1, self.matrix_shape[1]))

    def with_panel(self, rows: int) -> Quantized:
        """The same weights, with so many rows interleaved. On the host they stay there."""
        out = self.matrix_shape[0]

        def relaid(array: Array, together: int) -> Array:
            by_row = self._by_row(array, together)
            padding = [(0, 0)] * (by_row.ndim - 2) + [(0, -out % rows), (0, 0)]
            padded = (np if isinstance(array, np.ndarray) else jnp).pad(by_row, padding)
            panels = padded.reshape(*array.shape[:-2], _parts(out, rows), rows, -1, together)
            return panels.swapaxes(-2, -3).reshape(*panels.shape[:-3], -1)

        multipliers = None if self.multipliers is None else relaid(self.multipliers, 1)
        arrays = relaid(self.codes, 4), relaid(self.scales, 1), multipliers
        return Quantized(*arrays, self.dtype.with_panel(rows), self.matrix_shape)

    def _by_row(self, array: Array, together: int) -> Array:
        """[..., out, length]. Each row has `together` values next to each other in its panel."""
        panel = self.dtype.panel
        *stack, panels, length = array.shape
        rows = array.reshape(*stack, panels, length // (panel * together), panel, together)
        rows = rows.swapaxes(-2, -3).reshape(*stack, panels * panel, length // panel)
        return rows[..., : self.matrix_shape[0], :]

    def levels(self) -> jax.Array:
        """[..., out, in], with `in` padded to whole steps."""
        format = self.dtype
        codes = jnp.asarray(self._by_row(self.codes, 4))
        if format.bits == 8:
            return codes.view(jnp.float8_e4m3fn) if format.is_float else codes
        words = codes.reshape(*codes.shape[:-1], -1, format.bits, 4)
        parts = []
        for plane in planes(format.bits):
            own = words[..., plane.first_bit : plane.first_bit + plane.bits, :]
            shifted = [own >> plane.place(word)[1] for word in range(0, STEP_WORDS, plane.bits)]
            parts.append((jnp.concatenate(shifted, -2) & plane.mask) << plane.first_bit)
        return levels_of(format, sum(parts[1:], parts[0]).reshape(*codes.shape[:-1], -1))

    def factors(self) -> jax.Array:
        """[..., out, groups, 1 or 2] the scale and the offset of each group, or else each block."""
        format = self.dtype
        count = 2 if format.has_offsets else 1

        def of(array: Array) -> jax.Array:
            by_row = jnp.asarray(self._by_row(array, 1), jnp.float32)
            return by_row.reshape(*by_row.shape[:-1], -1, count)

        factors = of(self.scales) * format.unit
        if format.block is None or format.group is None:
            return factors
        multipliers = of(self.multipliers)
        repeated = jnp.repeat(factors, format.block // format.group, axis=-2)
        return repeated[..., : multipliers.shape[-2], :] * multipliers

    def astype(self, dtype: DTypeLike) -> jax.Array:
        """The dequantised weights."""
        levels = self.levels().astype(jnp.float32)
        factors = self.factors()
        span = self.dtype.group or self.dtype.block or levels.shape[-1]
        padding = [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % span)]
        values = jnp.pad(levels, padding).reshape(*factors.shape[:-1], span) * factors[..., :1]
        if self.dtype.has_offsets:
            values += factors[..., 1:]
        return values.reshape(*levels.shape[:-1], -1)[..., : self.matrix_shape[1]].astype(dtype)


type Weight = Array | Quantized


def is_quantized(weight: object) -> TypeIs[Quantized]:
    return isinstance(weight, Quantized)


def held_as(weight: PyTree, dtype: DType) -> PyTree:
    """The shape of a weight when it is held in `dtype`. Only matrices can have a `Format`."""
    if not isinstance(dtype, Format):
        return jax.ShapeDtypeStruct(weight.shape, dtype)
    *stack, out, depth = weight.shape
    steps = _parts(depth, STEP)
    factors = 2 if dtype.has_offsets else 1

    def array(length: int, kind: str) -> jax.ShapeDtypeStruct:
        shape = (*stack, _parts(out, dtype.panel), length * dtype.panel)
        return jax.ShapeDtypeStruct(shape, jnp.dtype(kind))

    return Quantized(
        array(steps * dtype.bits * 4, "int8"),
        array(_parts(depth, dtype.block) * factors, dtype.scale_dtype),
        array(steps * STEP // dtype.group * factors, "int8") if dtype.group else None,
        dtype,
        (out, depth),
    )


def from_panels(format: Format, shape: tuple[int, int], *arrays: np.ndarray) -> Quantized:
    """One matrix, from its packed words, its scales and any multipliers, each [panels, ...]."""
    words, scales, *multipliers = (array.reshape(len(array), -1) for array in arrays)
    return Quantized(words.view(np.int8), scales, next(iter(multipliers), None), format, shape)
