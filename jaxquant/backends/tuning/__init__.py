"""Checks kernels for correctness, autotunes them, and caches the results on disk."""
