"""Runs a kernel on all cores, with no Python in the way.

Decoding calls a hundred kernels for each token, so waking a thread for each would cost as much as
the work. Helper threads therefore watch a *board* for a moment after each job, and only then
sleep. Every member of a team runs the whole kernel, and they share its tasks out with `claim`.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from moe_jax.kernels.cpu.numba_types import Context, Signature, Type, Typed, TypingContext, Values
from moe_jax.kernels.cpu.runtime import call_c, compile_to_c, helper, intrinsic
from moe_jax.limits import cpu_quota


def count_threads() -> int:
    """Past a container's quota, threads that wait for work would use up the time of the others."""
    cores: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return cores if "NUMBA_NUM_THREADS" in os.environ else min(cores, cpu_quota() or cores)


THREADS = count_threads()
_MIN_THREAD_WORK = 1 << 19  # Multiply-adds that repay another thread.
_WATCHES = (
    2000  # How often an idle helper looks at the board before it sleeps: about a millisecond.
)

# The words of a member's own record, which kernels know as `team`.
FRAME, MEMBER, TASK, _COUNTERS, _EARLIER_TASKS, RECORD_WORDS = range(6)
# Offsets of a job's two counters, in bytes.
_CLAIMED = 0
_FINISHED = 8

# Offsets on the board, in bytes. What different threads write is on different cache lines.
_TAKEN = 0
_SEATS = 64
_KERNEL = 72
_FRAME = 80
_JOB_COUNTERS = 128
_LEFT = 192
_SLEEPERS = 256
_PIPE_IN = 264
_PIPE_OUT = 272
_FLOAT_MODES = 320
_SPARE = 512
BOARD_END = 8192

_I64 = ir.IntType(64)
_BOARD = "moe_jax_board"


def _word(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return builder.inttoptr(at, _I64.as_pointer())


@intrinsic
def read(_: TypingContext, at: Type) -> Typed:
    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        return builder.load_atomic(_word(builder, args[0]), "acquire", 8, typ=_I64)

    return numba.int64(numba.int64), emit


def _atomic(operation: str) -> Callable[..., int]:
    @intrinsic
    def update(_: TypingContext, at: Type, value: Type) -> Typed:
        def emit(
            _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
        ) -> ir.Value:
            return builder.atomic_rmw(operation, _word(builder, args[0]), args[1], "seq_cst")

        return numba.int64(numba.int64, numba.int64), emit

    return update


# Both return the earlier value.
swap = _atomic("xchg")
_add = _atomic("add")


@intrinsic
def _replace(_: TypingContext, at: Type, old: Type, new: Type) -> Typed:
    """Writes `new` if the word still holds `old`, and says whether it did."""

    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        result = builder.cmpxchg(_word(builder, args[0]), args[1], args[2], "seq_cst", "seq_cst")
        return builder.extract_value(result, 1)

    return numba.boolean(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def _on_stack(_: TypingContext) -> Typed:
    """The address of room for a member's record, which lasts as long as the calling function."""

    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, _args: Values
    ) -> ir.Value:
        room = cgutils.alloca_once(builder, _I64, RECORD_WORDS)
        return builder.ptrtoint(room, _I64)

    return numba.int64(), emit


@intrinsic
def board(_: TypingContext) -> Typed:
    """The board's address. It is a symbol, so that cached code finds it in every process."""

    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, _args: Values
    ) -> ir.Value:
        symbol = builder.module.globals.get(_BOARD) or ir.GlobalVariable(
            builder.module, _I64, _BOARD
        )
        return builder.ptrtoint(symbol, _I64)

    return numba.int64(), emit


@helper
def wait_for(counter: int, value: int) -> None:
    while read(counter) < value:
        call_c("sched_yield", ())


@helper
def claim(team: np.ndarray, tasks: int) -> bool:
    """Takes the next of a stage's `tasks`, as team[TASK]: `while claim(team, tasks): ...`.

    When none is left it waits until all are finished, so the next stage may read their results.
    """
    counters = team[_COUNTERS]
    end = team[_EARLIER_TASKS] + tasks
    if team[TASK] >= 0:
        _add(counters + _FINISHED, 1)
    while True:
        ticket = read(counters + _CLAIMED)
        if ticket >= end:
            wait_for(counters + _FINISHED, end)
            team[TASK] = -1
            team[_EARLIER_TASKS] = end
            return False
        if _replace(counters + _CLAIMED, ticket, ticket + 1):
            team[TASK] = ticket - team[_EARLIER_TASKS]
            return True


@helper
def _take_part(kernel: int, frame: int, member: int, counters: int) -> None:
    record = _on_stack()
    for word, value in enumerate((frame, member, -1, counters, 0)):
        swap(record + 8 * word, value)
    call_c(kernel, (record,))


@helper
def run_as_team(kernel: int, frame: int, threads: int) -> None:
    """Runs a kernel here, and on as many of `threads` - 1 helpers as come in time."""
    at = board()
    # The helpers may be serving another device's call, and then its cores are not free either.
    leads = threads > 1 and _replace(at + _TAKEN, 0, 1)
    counters = at + _JOB_COUNTERS if leads else _on_stack()
    swap(counters + _CLAIMED, 0)
    swap(counters + _FINISHED, 0)
    if leads:
        call_c("fegetenv", (at + _FLOAT_MODES,))  # XLA's threads flush tiny values to zero.
        swap(at + _KERNEL, kernel)
        swap(at + _FRAME, frame)
        swap(at + _LEFT, 0)
        swap(at + _SEATS, threads - 1)
        sleepers = min(read(at + _SLEEPERS), threads - 1)
        if sleepers:
            _add(at + _SLEEPERS, -sleepers)
            call_c("write", (read(at + _PIPE_OUT), at + _SPARE, sleepers))
    _take_part(kernel, frame, 0, counters)
    if leads:
        wait_for(at + _LEFT, threads - 1 - swap(at + _SEATS, 0))
        swap(at + _TAKEN, 0)


def _help() -> None:
    at = board()
    idle = 0
    while True:
        seat = read(at + _SEATS)
        idle += 1
        if seat > 0 and _replace(at + _SEATS, seat, seat - 1):
            call_c("fesetenv", (at + _FLOAT_MODES,))
            _take_part(read(at + _KERNEL), read(at + _FRAME), seat, at + _JOB_COUNTERS)
            _add(at + _LEFT, 1)
            idle = 0
        elif idle < _WATCHES:
            call_c("sched_yield", ())
        else:
            _add(at + _SLEEPERS, 1)
            call_c("read", (read(at + _PIPE_IN), at + _SPARE, 1))
            idle = 0


def threads_for(multiply_adds: int) -> int:
    return max(1, min(THREADS, multiply_adds // _MIN_THREAD_WORK))


@functools.cache
def open_board(extra_words: int) -> np.ndarray:
    """Starts the helpers, and returns the words after BOARD_END, which are the caller's."""
    # The C library's memory, because Python frees its own at exit while helpers still watch.
    allocate = ctypes.CDLL(None).calloc
    allocate.restype = ctypes.POINTER(ctypes.c_int64)
    size = BOARD_END // 8 + extra_words
    words = np.ctypeslib.as_array(allocate(size, 8), (size,))
    words[_PIPE_IN // 8], words[_PIPE_OUT // 8] = os.pipe()
    llvmlite.binding.add_symbol(_BOARD, words.ctypes.data)
    for _ in range(THREADS - 1):
        address = compile_to_c(_help, numba.void()).address
        assert address is not None
        serve = ctypes.CFUNCTYPE(None)(address)
        threading.Thread(target=serve, name="moe-jax", daemon=True).start()
    return words[BOARD_END // 8 :]
