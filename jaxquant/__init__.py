"""Quantized and Ozaki-emulated contractions for any JAX function."""

from jaxquant import interchange
from jaxquant.analysis.errors import ErrorReport, SiteError, error_report
from jaxquant.analysis.fallbacks import Fallback, Fallbacks, fallbacks
from jaxquant.analysis.search import search_precision
from jaxquant.api.delayed import DelayedScaling
from jaxquant.api.exact import exact_matmul
from jaxquant.api.products import dot_general
from jaxquant.api.storage import load, save
from jaxquant.api.trees import Size, Sizes, dequantize, sizes
from jaxquant.formats import (
    DataType,
    Format,
    QArray,
    QuantizationEncoding,
    QuantizationMode,
    quantize,
)
from jaxquant.formats.ozaki import OzakiOperand
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision, Kind, OzakiVariant, Rescaling, custom
from jaxquant.ptq.calibrate import calibrate
from jaxquant.ptq.distill import distill
from jaxquant.ptq.equalize import equalize
from jaxquant.ptq.gptq import gptq
from jaxquant.ptq.weights import quantize_weights
from jaxquant.sites import Site, Sites
from jaxquant.transform import contractions, with_precision

__version__ = "0.2.0"

__all__ = [
    "ContractionPrecision",
    "DataType",
    "DelayedScaling",
    "ErrorReport",
    "Fallback",
    "Fallbacks",
    "Format",
    "Kind",
    "OzakiOperand",
    "OzakiVariant",
    "Plan",
    "QArray",
    "QuantizationEncoding",
    "QuantizationMode",
    "Rescaling",
    "Site",
    "SiteError",
    "Sites",
    "Size",
    "Sizes",
    "calibrate",
    "contractions",
    "custom",
    "dequantize",
    "distill",
    "dot_general",
    "equalize",
    "error_report",
    "exact_matmul",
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
