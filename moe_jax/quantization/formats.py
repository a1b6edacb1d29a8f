"""The formats of quantised weights."""

import dataclasses

from moe_jax.quantization.layout import PANEL


@dataclasses.dataclass(frozen=True)
class Format:
    """How a matrix's rows are held. A weight is `unit · scale · level + offset`.

    Attributes:
        name: as in `--dtype`, or else as in llama.cpp.
        bits: of a code. A code of 8 bits is signed, and is its own level.
        block: how many neighbours in a row share a scale and an offset. None means the whole row.
        group: if set, so many of those share 8-bit multipliers of the block's scale and offset.
        has_offsets: otherwise they are 0.
        zero: the code whose level is 0.
        table: each code's level, if they are not evenly spaced.
        is_float: whether a code is instead a float8_e4m3fn.
        scale_dtype: of the scales and offsets.
        unit: what a level of 1 stands for.
        panel: how many rows lie interleaved. Files and the CPU have 16, and accelerators 1.
    """

    name: str
    bits: int
    block: int | None
    group: int | None = None
    has_offsets: bool = False
    zero: int = 0
    table: tuple[int, ...] | None = None
    is_float: bool = False
    scale_dtype: str = "float16"
    unit: float = 1.0
    panel: int = PANEL

    def with_panel(self, rows: int) -> Format:
        return dataclasses.replace(self, panel=rows)

    def __repr__(self) -> str:
        return self.name


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_HALVES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

FORMATS = {
    format.name: format
    for format in (
        Format("int8", 8, block=None, scale_dtype="float32"),
        Format("int4", 4, block=256, group=32, has_offsets=True),
        Format("fp8", 8, block=128, is_float=True, scale_dtype="float32"),
        Format("mxfp4", 4, block=32, table=_E2M1_HALVES, scale_dtype="float8_e8m0fnu", unit=0.5),
        Format("q8_0", 8, block=32),
        Format("q6_k", 6, block=256, group=16, zero=32),
        Format("q5_k", 5, block=256, group=32, has_offsets=True),
        Format("q5_0", 5, block=32, zero=16),
        Format("q5_1", 5, block=32, has_offsets=True),
        Format("q4_k", 4, block=256, group=32, has_offsets=True),
        Format("q4_0", 4, block=32, zero=8),
        Format("q4_1", 4, block=32, has_offsets=True),
        Format("iq4_nl", 4, block=32, table=_NONLINEAR),
        Format("iq4_xs", 4, block=256, group=32, table=_NONLINEAR),
    )
}
INT8 = FORMATS["int8"]
INT4 = FORMATS["int4"]
