"""Muon's Newton-Schulz iteration. A thread takes a matrix through all steps, in its cache."""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.cpu.attention import scale_row
from moe_jax.kernels.cpu.host import Call, host_call, padded, unpack
from moe_jax.kernels.cpu.matmul import matmul, workspace
from moe_jax.kernels.cpu.runtime import helper
from moe_jax.kernels.cpu.scalar import Float, add_in_any_order
from moe_jax.kernels.cpu.team import TASK, claim, threads_for

_TINY = np.float32(1e-30)


@helper
def _norm(buffer: np.ndarray, rows: int, columns: int) -> Float:
    squares = _TINY
    for i in range(rows):
        for j in range(columns):
            squares = add_in_any_order(squares, buffer[i, j] * buffer[i, j])
    return np.sqrt(squares)


@helper
def _scale(buffer: np.ndarray, rows: int, factor: Float) -> None:
    for i in range(rows):
        scale_row(buffer[i], np.float32(factor))


def _orthogonalise(call: Call) -> None:
    team, (results,), (turns, gram, polynomial, work), (stack, coefficients) = unpack(call)
    count, rows, columns = stack.shape
    side = min(rows, columns)
    while claim(team, count):
        matrix = stack[team[TASK]]
        for i in range(rows):
            for j in range(columns):
                turns[0, i, j] = matrix[i, j]
        _scale(turns[0], rows, 1 / _norm(turns[0], rows, columns))
        for step in range(len(coefficients)):
            a, b, c = coefficients[step]
            x = turns[step % 2][:rows, :columns]
            square = gram[:side, :side]
            if rows <= columns:
                matmul(square, x, x.T, False, work)
            else:
                matmul(square, x.T, x, False, work)
            if step == 0:
                bound = max(_norm(gram, side, side), np.float32(1e-8))
                _scale(gram, side, 1 / bound)
                _scale(turns[0], rows, 1 / np.sqrt(bound))
            factor = polynomial[:side, :side]
            matmul(factor, square, square, False, work)
            for i in range(side):
                for j in range(side):
                    polynomial[i, j] = b * gram[i, j] + c * polynomial[i, j]
                polynomial[i, i] += a
            is_last = step == len(coefficients) - 1
            target = (results[team[TASK]] if is_last else turns[1 - step % 2])[:rows, :columns]
            if rows <= columns:
                matmul(target, factor, x, False, work)
            else:
                matmul(target, x, factor, False, work)


def orthogonalise(matrices: jax.Array, coefficients: np.ndarray) -> jax.Array:
    """X ← a·X + b·(X·Xᵀ)·X + c·(X·Xᵀ)²·X for each row (a, b, c), from X / ‖X·Xᵀ‖^½."""
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    count, rows, columns = stack.shape
    side = min(rows, columns)
    scratch = padded(2, rows, columns), *[padded(side, side)] * 2, workspace(jnp.float32)
    threads = min(count, threads_for(coefficients.size * stack.size * side))
    (results,) = host_call(_orthogonalise, threads, (stack,), scratch, stack, coefficients)
    return results.reshape(matrices.shape)
