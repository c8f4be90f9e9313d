"""ONNX's quantized tensors: `x = scale · (code − zero point)`. Needs the extra `onnx`."""

from jaxquant.interchange.onnx.reading import read
from jaxquant.interchange.onnx.writing import Fragment, from_qarray

__all__ = ["Fragment", "from_qarray", "read"]
