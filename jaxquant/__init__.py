"""Quantized and Ozaki-emulated contractions for any JAX function."""

from jaxquant import interchange
from jaxquant.analysis.errors import error_report
from jaxquant.analysis.fallbacks import fallbacks
from jaxquant.analysis.search import search_precision
from jaxquant.formats import (
    DataType,
    Format,
    QArray,
    QuantizationEncoding,
    QuantizationMode,
    quantize,
)
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision, Kind, OzakiVariant, Rescaling
from jaxquant.products import dot_general
from jaxquant.ptq.calibrate import calibrate
from jaxquant.ptq.gptq import gptq
from jaxquant.ptq.weights import quantize_weights
from jaxquant.storage import load, save
from jaxquant.transform import contractions, with_precision
from jaxquant.trees import dequantize, sizes

__all__ = [
    "ContractionPrecision",
    "DataType",
    "Format",
    "Kind",
    "OzakiVariant",
    "Plan",
    "QArray",
    "QuantizationEncoding",
    "QuantizationMode",
    "Rescaling",
    "calibrate",
    "contractions",
    "dequantize",
    "dot_general",
    "error_report",
    "fallbacks",
    "gptq",
    "interchange",
    "load",
    "quantize",
    "quantize_weights",
    "save",
    "search_precision",
    "sizes",
    "with_precision",
]
