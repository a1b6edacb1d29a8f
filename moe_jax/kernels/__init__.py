"""Kernels for each kind of device, what joins them to JAX, and the choice between them."""
