"""Numba kernels that XLA calls on its own buffers."""

# The states of an expert that is being read into memory. A kernel waits until it is past LOADING.
LOADING = 0
READY = 1
FAILED = 2

# A kernel finds such an expert by a row of 64-bit addresses: those of the arrays of its gate, up
# and down, as many for each of their biases, and then that of its state. A matrix may have codes,
# scales and multipliers.
ARRAYS_PER_MATRIX = 3
FIRST_BIAS_COLUMN = 3 * ARRAYS_PER_MATRIX
STATE_COLUMN = 2 * FIRST_BIAS_COLUMN
