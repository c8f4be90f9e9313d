"""The `onnx` package, imported only when it is needed."""

from typing import Any


def import_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise ImportError(
            "ONNX models need the onnx package: pip install 'jaxquant[onnx]'."
        ) from error
    return onnx
