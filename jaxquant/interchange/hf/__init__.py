"""Hugging Face folders: safetensors, and a config that says how they were quantized."""

from jaxquant.interchange.hf.reading import read
from jaxquant.interchange.hf.writing import write

__all__ = ["read", "write"]
