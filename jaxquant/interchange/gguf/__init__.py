"""llama.cpp's files. They need the `gguf` package, which knows their types' codes."""

from jaxquant.interchange.gguf.reading import read
from jaxquant.interchange.gguf.writing import write

__all__ = ["read", "write"]
