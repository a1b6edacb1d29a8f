"""Numba kernels for the CPU, grouped products for Hopper, and what joins any kernel to JAX.

The Numba kernels take NumPy arrays, and bfloat16 as its uint16 view, since Numba has no such type.
"""
