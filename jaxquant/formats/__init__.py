"""Number formats as data, and the arrays that are stored in them."""

from jaxquant.formats import exporting  # noqa: F401
from jaxquant.formats.elements import Codebook, Float, Integer, Mapping, Vectors
from jaxquant.formats.format import Format, Offset, Scale
from jaxquant.formats.grid import Grid
from jaxquant.formats.names import NAMES
from jaxquant.formats.qarray import QArray, quantize
from jaxquant.formats.vendors import DataType, QuantizationEncoding, QuantizationMode

__all__ = [
    "NAMES",
    "Codebook",
    "DataType",
    "Float",
    "Format",
    "Grid",
    "Integer",
    "Mapping",
    "Offset",
    "QArray",
    "QuantizationEncoding",
    "QuantizationMode",
    "Scale",
    "Vectors",
    "quantize",
]
