"""Numba kernels for the CPU, and what joins any hand-written kernel to JAX.

The kernels take NumPy arrays. bfloat16 arrives as its uint16 view, since Numba has no such type.
"""
