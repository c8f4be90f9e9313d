"""The `gguf` package, imported only when it is needed."""

from typing import Any


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise ImportError(
            "GGUF files need the gguf package: pip install 'jaxquant[gguf]'."
        ) from error
    return gguf
