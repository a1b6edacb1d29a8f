"""Hugging Face checkpoints in FP8 blocks or MXFP4, which have two tensors for a matrix."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoints.sources import Stored, TensorSource
from moe_jax.checkpoints.tensors import FLOAT_DTYPES
from moe_jax.errors import InputError, require
from moe_jax.parameters import Role
from moe_jax.quantization import FORMATS, Format, Quantized
from moe_jax.quantization.layout import STEP, as_words, in_panels, pack
from moe_jax.quantization.quantized import from_panels
from moe_jax.schema import Fields

_FP8 = FORMATS["fp8"]
_MXFP4 = FORMATS["mxfp4"]
_FP8_BLOCK = 128  # Rows and columns.
# The endings of the codes' name, the scales' name, and the name that the matrix has as floats.
_ENDINGS = {
    _FP8: [("", "_scale_inv", "")],
    _MXFP4: [("_blocks", "_scales", ""), (".weight_packed", ".weight_scale", ".weight")],
}


def quantization_of(config: Fields) -> Format | None:
    """The format that a config.json names, if any. It refuses those that are not read."""
    match config.get("quantization_config") or None:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [128, 128]}:
            return _FP8
        case {"quant_method": "mxfp4"}:
            return _MXFP4
        case {"format": "mxfp4-pack-quantized"} as own if not own.get("transform_config"):
            return _MXFP4
        case {"quant_method": "fp8"} as own:
            size = own.get("weight_block_size")
            name = f"fp8 in blocks of {size}" if size else "fp8 without blocks"
        case {"quant_method": "compressed-tensors"} as own:
            name = f"compressed-tensors' {own.get('format')}"
        case {"quant_method": method}:
            name = str(method)
        case _:
            name = "an unnamed method"
    raise InputError(
        f"it is quantised with {name}; only MXFP4, FP8 in blocks of 128 × 128 and GGUF are read"
    )


def quantized_roles(config: Fields) -> tuple[Role, ...]:
    """The parts of a model that such a checkpoint usually has quantised."""
    only_experts = config["quantization_config"].get("quant_method") == "mxfp4"
    return ("expert",) if only_experts else ("expert", "dense", "mixer")


@dataclasses.dataclass(frozen=True)
class _Fp8(TensorSource):
    codes: TensorSource
    scales: TensorSource
    numbers: np.ndarray | None = (
        None  # Of its rows in the matrix that the scales are for, if not all.
    )
    dtype = _FP8

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.codes.shape

    @property
    def is_consistent(self) -> bool:
        *stack, rows, columns = self.shape
        blocks = (*stack, -(-rows // _FP8_BLOCK), -(-columns // _FP8_BLOCK))
        are_floats = "float" in self.scales.dtype.name
        return self.codes.dtype == jnp.float8_e4m3fn and are_floats and self.scales.shape == blocks

    @property
    def _numbers(self) -> np.ndarray:
        return np.arange(self.shape[0]) if self.numbers is None else self.numbers

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(self.codes.rows(start, stop), self.scales, self._numbers[start:stop])

    def take(self, numbers: np.ndarray) -> Self:
        return type(self)(self.codes.take(numbers), self.scales, self._numbers[numbers])

    def row(self, index: int) -> Self:
        return type(self)(self.codes.row(index), self.scales.row(index))

    def read(self) -> Quantized:
        codes = np.asarray(self.codes.read()).view(np.uint8)
        scales = np.asarray(self.scales.read(), np.float32)[self._numbers // _FP8_BLOCK]
        scales[(codes & 0x7F).max(1) == 0x7F] = np.nan  # The CPU kernel would take NaN for 480.
        return from_panels(_FP8, codes.shape, as_words(codes), in_panels(scales))


@dataclasses.dataclass(frozen=True)
class _Mxfp4(TensorSource):
    codes: TensorSource  # Two neighbours in a byte, the first in its low bits.
    scales: TensorSource
    dtype = _MXFP4

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (*self.scales.shape[:-1], self.scales.shape[-1] * STEP)

    @property
    def is_consistent(self) -> bool:
        *rows, groups = self.scales.shape
        fits = self.codes.shape in ((*rows, groups, STEP // 2), (*rows, groups * STEP // 2))
        return (
            fits
            and self.codes.dtype == np.uint8
            and self.scales.nbytes == math.prod(self.scales.shape)
        )

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(self.codes.rows(start, stop), self.scales.rows(start, stop))

    def take(self, numbers: np.ndarray) -> Self:
        return type(self)(self.codes.take(numbers), self.scales.take(numbers))

    def row(self, index: int) -> Self:
        return type(self)(self.codes.row(index), self.scales.row(index))

    def read(self) -> Quantized:
        rows, columns = self.shape
        pairs = np.asarray(self.codes.read()).reshape(rows, -1).astype(np.uint16)
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        scales = in_panels(np.asarray(self.scales.read()).view(_MXFP4.scale_dtype))
        return from_panels(_MXFP4, (rows, columns), pack(as_words(codes), _MXFP4.bits), scales)


def joined_tensors(stored: dict[str, Stored], format: Format | None) -> dict[str, TensorSource]:
    """With each matrix's codes and scales as one tensor, under the name that floats would have."""
    rest = dict(stored)
    joined: dict[str, TensorSource] = {}
    for codes, scales, plain in _ENDINGS[format] if format else ():
        for stem in (name.removesuffix(scales) for name in stored if name.endswith(scales)):
            file = rest[stem + scales].file
            require(stem + codes in rest, f"{file} has {stem + scales}, but no {stem + codes}")
            pair = rest.pop(stem + codes), rest.pop(stem + scales)
            tensor = _Fp8(*pair) if format == _FP8 else _Mxfp4(*pair)
            require(
                len(pair[0].shape) > 1 and len(pair[1].shape) > 1 and tensor.is_consistent,
                f"{file} is damaged: {stem + codes} and its scales are not {format}",
            )
            joined[stem + plain] = tensor
    for name, own in rest.items():
        require(
            own.dtype.name in FLOAT_DTYPES.values(),
            f"{own.file} is quantised in a way that is not read: {name} is {own.dtype.name}",
        )
    return joined | rest
