"""Quantized and Ozaki-emulated contractions for any JAX function."""
