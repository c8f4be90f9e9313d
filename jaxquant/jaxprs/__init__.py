"""How to read JAX's traced programs: their calls and loops, and which primitives move data."""
