"""The schemes, and which one computes a precision."""

import dataclasses

from jaxquant.contraction import Scheme
from jaxquant.precision import ContractionPrecision, Kind, OzakiVariant, Rescaling
from jaxquant.schemes.ozaki import OzakiScheme, slices_like
from jaxquant.schemes.quantized import QuantizedScheme


def for_target(
    precision: ContractionPrecision, platform: str, override: Rescaling | None
) -> ContractionPrecision:
    """`precision` with the rescaling that it takes on a platform, and what follows from that."""
    if precision.kind is Kind.NATIVE:
        return precision
    lacks_float64 = platform == "tpu" and precision.kind is Kind.OZAKI
    rescaling = override or (Rescaling.DIRECT if lacks_float64 else precision.rescaling)
    if rescaling is Rescaling.DIRECT and precision.variant is OzakiVariant.MODULAR:
        slices = precision.parameter and slices_like(precision.parameter)
        precision = dataclasses.replace(precision, variant=OzakiVariant.SLICING, parameter=slices)
    return dataclasses.replace(precision, rescaling=rescaling)


def scheme_for(precision: ContractionPrecision, weights: tuple[bool, bool]) -> Scheme | None:
    """The scheme for operands that are or are not weights; None if it would change nothing."""
    if precision.kind is Kind.OZAKI:
        modular = precision.variant is OzakiVariant.MODULAR
        return OzakiScheme(modular, precision.parameter, precision.rescaling is Rescaling.DIRECT)
    lhs, rhs = (precision.formats[0 if is_weight else 1] for is_weight in weights)
    if lhs is None and rhs is None:
        return None
    return QuantizedScheme((lhs, rhs), precision.smooth, precision.rotate)
