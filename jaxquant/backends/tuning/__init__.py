"""Checking and timing kernels through the `Backend` protocol, and remembering what was found."""
