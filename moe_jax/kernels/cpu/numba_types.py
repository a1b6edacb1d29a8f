"""Names for what Numba hands to an intrinsic, and for what it expects back.

An intrinsic is called with the *types* of its arguments. It returns its signature and an `emit`
function, which is later called with their *values* and writes LLVM instructions.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core.base import BaseContext as Context
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

Type = Any  # A `numba.types.Type`. Numba's annotations lack most attributes of its subclasses.
Pointer = Any  # A C pointer in compiled code.
Values = Sequence[ir.Value]
Typed = tuple[Signature, Callable[[Context, ir.IRBuilder, Signature, Values], ir.Value | None]]

__all__ = ["Context", "Pointer", "Signature", "Type", "Typed", "TypingContext", "Values"]
