"""Qualcomm's quantization parameters, and the files in which AIMET, QAIRT and QNN keep them."""

from jaxquant.interchange.qnn.matching import Match, match
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.plans import plan
from jaxquant.interchange.qnn.reading import Encodings, read
from jaxquant.interchange.qnn.structs import Definition, TensorType, ValueEncoding
from jaxquant.interchange.qnn.writing import write
from jaxquant.interchange.tensors import codes_of as codes

__all__ = [
    "Definition",
    "Encodings",
    "Match",
    "QuantizeParams",
    "TensorType",
    "ValueEncoding",
    "codes",
    "match",
    "plan",
    "read",
    "write",
]
