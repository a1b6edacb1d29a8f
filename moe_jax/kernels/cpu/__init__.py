"""Numba kernels that XLA calls on its own buffers."""

# The states of an expert that is being read into memory. A kernel waits until it is past LOADING.
LOADING = 0
READY = 1
FAILED = 2
