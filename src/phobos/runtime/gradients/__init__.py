"""Runs derived backward kernels: for `phobos.vjp`, for PyTorch and for JAX."""
