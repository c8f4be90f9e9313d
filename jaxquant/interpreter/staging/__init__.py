"""Compiles a decorated function, keeping its calling convention and its in-place updates."""
