"""A *scheme* defines what one kind of precision computes: native, quantized, Ozaki or custom."""

from jaxquant.schemes.base import Fields, Native, Scheme
from jaxquant.schemes.custom import CustomScheme
from jaxquant.schemes.ozaki import ExactScheme, OzakiScheme
from jaxquant.schemes.quantized import QuantizedScheme

__all__ = ["SCHEMES", "Scheme", "family"]

# A spec belongs to the first that reads it. The last reads whatever is left.
SCHEMES: tuple[type[Scheme], ...] = (
    Native,
    OzakiScheme,
    ExactScheme,
    CustomScheme,
    QuantizedScheme,
)


def family(precision: Fields) -> type[Scheme]:
    """The class of the schemes that compute a precision."""
    for scheme in SCHEMES:
        if scheme.kind == precision.kind:
            return scheme
    raise TypeError(
        f"ContractionPrecision's kind must be of type Kind, but got {precision.kind!r}. To read a "
        "spec, use ContractionPrecision.parse."
    )
