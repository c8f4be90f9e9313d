"""The dense decoders of Llama's shape, in plain JAX, for the `quantize` command and examples."""
