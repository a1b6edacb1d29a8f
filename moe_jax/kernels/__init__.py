"""Numba kernels for the CPU, grouped products for Hopper, and what joins any kernel to JAX."""

# The states of an expert that is being read into memory. A kernel waits until it is past LOADING.
LOADING, READY, FAILED = 0, 1, 2
