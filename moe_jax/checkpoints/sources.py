"""Tensors in files, as floats or quantised, and how to read any of them into any dtype."""

import abc
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.errors import InputError
from moe_jax.kernels.conversion import converted
from moe_jax.quantization import DType, Format, Weight, held_as, is_quantized
from moe_jax.quantization.layout import PANEL
from moe_jax.trees import PyTree, count_bytes

_PIECE_VALUES = 1 << 19  # How many are converted at once. They then stay in a CPU's cache.


class TensorSource(abc.ABC):
    """A tensor on disk."""

    shape: tuple[int, ...]
    dtype: np.dtype | Format

    @property
    def nbytes(self) -> int:
        """In memory, in its own dtype."""
        return count_bytes(held_as(self, self.dtype))

    @abc.abstractmethod
    def rows(self, start: int, stop: int) -> TensorSource:
        """self[start:stop]"""

    @abc.abstractmethod
    def row(self, index: int) -> TensorSource:
        """self[index], of a stack of matrices."""

    @abc.abstractmethod
    def read(self) -> Weight:
        """All of it, in its own dtype."""

    def take(self, numbers: np.ndarray) -> TensorSource:
        """self[numbers]. A quantised tensor overrides this, to stay in its format."""
        return _Reordered(self, numbers)

    def without_first_axis(self) -> TensorSource:
        """A stack of matrices as one matrix."""
        raise InputError(f"a stack of matrices in {self.dtype} cannot be read as one")

    def places(self, dtype: DType) -> tuple[Stored, ...]:
        """Of the arrays that hold it in `dtype`, if they lie in files just so. Otherwise none."""
        return ()


@dataclasses.dataclass(frozen=True)
class Stored(TensorSource):
    """An array's place in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def rows(self, start: int, stop: int) -> Self:
        offset = self.offset + start * self.nbytes // self.shape[0]
        return dataclasses.replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def row(self, index: int) -> Self:
        return dataclasses.replace(self.rows(index, index + 1), shape=self.shape[1:])

    def without_first_axis(self) -> Self:
        return dataclasses.replace(self, shape=(math.prod(self.shape[:2]), *self.shape[2:]))

    def fill(self, out: np.ndarray) -> np.ndarray:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(out.reshape(-1).view(np.uint8).data) != self.nbytes:
                raise InputError(f"{self.file} was truncated while it was being read")
        return out

    def read(self) -> np.ndarray:
        return self.fill(np.empty(self.shape, self.dtype))

    def places(self, dtype: DType) -> tuple[Stored, ...]:
        return () if isinstance(dtype, Format) or dtype != self.dtype else (self,)


@dataclasses.dataclass(frozen=True)
class _Reordered(TensorSource):
    """Some rows of an array, in any order."""

    source: TensorSource
    numbers: np.ndarray

    @property
    def dtype(self) -> np.dtype | Format:  # type: ignore[override]
        return self.source.dtype

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.numbers), *self.source.shape[1:])

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(self.source, self.numbers[start:stop])

    def row(self, index: int) -> TensorSource:
        return self.source.row(self.numbers[index])

    def read(self) -> Weight:
        first = int(self.numbers.min())
        return self.source.rows(first, int(self.numbers.max()) + 1).read()[self.numbers - first]


@dataclasses.dataclass(frozen=True)
class Computed(TensorSource):
    """Floats that are a function of all of another tensor, so it is best read in one piece."""

    compute: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(
        cls,
        source: TensorSource,
        function: Callable[[np.ndarray], np.ndarray],
        shape: tuple[int, ...],
        dtype: DTypeLike | None = None,
    ) -> Self:
        """The function takes and returns that `dtype`, by default float32."""
        own = jnp.dtype(dtype or np.float32)
        return cls(lambda: function(converted(source.read(), own)), shape, own)

    def _indexed(self, index: PyTree, *rows: int) -> Self:
        return type(self)(lambda: self.compute()[index], (*rows, *self.shape[1:]), self.dtype)

    def rows(self, start: int, stop: int) -> Self:
        return self._indexed(slice(start, stop), stop - start)

    def row(self, index: int) -> Self:
        return self._indexed(index)

    def take(self, numbers: np.ndarray) -> Self:
        return self._indexed(numbers, len(numbers))

    def read(self) -> np.ndarray:
        return self.compute()


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, alignment: int = 64) -> np.ndarray:
    """An unfilled array. At this alignment, JAX on CPU takes it over without a copy."""
    size = math.prod(shape) * jnp.dtype(dtype).itemsize
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def empty_like(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: aligned_empty(leaf.shape, leaf.dtype), shapes)


def read_into(out: PyTree, source: TensorSource, index: tuple[slice, ...] = (slice(None),)) -> None:
    """out[...] = source[index], in the dtype of `out`. A quantised `out` takes whole rows."""
    if not source.shape:
        out[...] = source.read()
        return
    first, last, _ = index[0].indices(source.shape[0])
    if last - first < source.shape[0]:
        source = source.rows(first, last)
    arrays = jax.tree.leaves(out)
    is_alike = out.shape == source.shape and all(array.flags.c_contiguous for array in arrays)
    if is_alike and (places := source.places(out.dtype)):
        for array, stored in zip(arrays, places, strict=True):
            stored.fill(array)
        return
    step = PANEL * max(1, _PIECE_VALUES // (PANEL * math.prod(source.shape[1:])))
    step = len(out) if isinstance(source, Computed) else step
    for start in range(0, len(out), step):
        piece = converted(source.rows(start, min(start + step, len(out))).read(), out.dtype)
        if not is_quantized(out):
            out[start : start + step] = piece[:, *index[1:]]
            continue
        for array, own in zip(arrays, jax.tree.leaves(piece), strict=True):
            array[start // out.dtype.panel :][: len(own)] = own
