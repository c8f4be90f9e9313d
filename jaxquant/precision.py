"""`ContractionPrecision`: how one contraction computes, parsed from a spec such as "int8".

>>> p = ContractionPrecision.parse(" Ozaki1:6 ")
>>> p.kind.name, p.variant.name, p.parameter, str(p)
('OZAKI', 'SLICING', 6, 'ozaki1:6')
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable

import jax

from jaxquant import schemes
from jaxquant._util.warnings import brief
from jaxquant.formats import Format
from jaxquant.schemes.base import Fields, Kind, OzakiVariant, Rescaling

__all__ = ["NATIVE", "ContractionPrecision", "Kind", "OzakiVariant", "Rescaling", "custom"]


@dataclasses.dataclass(frozen=True, repr=False)
class ContractionPrecision(Fields):
    """How one contraction computes. Usually made by `parse`.

    Attributes:
        kind: Native, quantized or emulated, or the name of a scheme that was added.
        variant: Which Ozaki scheme; None for the other kinds.
        parameter: The bits (of the weights), slices or moduli. 0 picks the default.
        rescaling: No part of the spec. A target that cannot use `EXPONENTS` takes `DIRECT`.
        weights: The weights' format, where it is not plain `intN` on both sides.
        activations: The activations' format beside `weights`; None leaves them unrounded.
        smooth: Whether channels are smoothed between the operands before rounding.
        rotate: Whether both operands get a Hadamard rotation before rounding: True for blocks of
            64, or another size.
        stochastic: Whether values are rounded up or down at random, without bias.
        stored: Whether each `QArray` keeps its own format, and float weights stay native.
        guard: Whether Ozaki with a count guards every entry, as it always does with none.
        gradients: In a backward precision, the gradient's format. `weights` and `activations` are
            then those of the other operand, and None keeps the forward one.
        product: The function of a `custom` precision.
        differentiated: Whether that function is differentiated itself.

    Example:
        >>> precision = ContractionPrecision.parse("w=int4/128,a=int8+rotate")
        >>> precision.kind, precision.parameter, precision.activations, precision.rotate
        (<Kind.QUANTIZE: 1>, 4, Format.parse('int8'), True)
        >>> ContractionPrecision(Kind.OZAKI, OzakiVariant.SLICING, 6)
        ContractionPrecision('ozaki1:6')
    """

    def __post_init__(self) -> None:
        """Checks the fields, and brings them to the one form that `parse` gives."""
        for name, types in _FIELD_TYPES.items():
            if not isinstance(value := getattr(self, name), types):
                raise TypeError(
                    f"ContractionPrecision's {name} must be of type {types[0].__name__}, but got "
                    f"{value!r}. To read a spec, use ContractionPrecision.parse."
                )
        scheme = schemes.family(self)
        for field in dataclasses.fields(self):
            # A variant is dropped where it has no meaning.
            free = field.name in ("kind", "rescaling", "variant", *scheme.options)
            if not free and (value := getattr(self, field.name)):
                kinds = [str(s.kind) for s in schemes.SCHEMES if field.name in s.options]
                raise ValueError(
                    f"{self.kind} takes no {field.name}, but got {value}. That applies only to "
                    f"{' and '.join(kinds)}."
                )
        for name, value in ({"variant": None} | scheme.settle(self)).items():
            object.__setattr__(self, name, value)

    @classmethod
    def parse(cls, spec: "str | Format | ContractionPrecision") -> "ContractionPrecision":
        """Reads a spec such as "int8", "ozaki2:14" or "w=int4/128,a=int8".

        The names of llm-compressor's schemes, such as "W4A16_ASYM", are specs too.

        Raises:
            ValueError: With the cause, and the right spelling if the meaning is clear.
        """
        if isinstance(spec, ContractionPrecision):
            return spec
        if isinstance(spec, Format):
            return cls(Kind.QUANTIZE, weights=spec, activations=spec)
        if not isinstance(spec, str):
            raise TypeError(
                "A precision is a spec such as 'int8', a Format or a ContractionPrecision, "
                f"but got {brief(spec)}."
                + " For a product of your own, pass custom(function)."
                * callable(spec)
            )
        text = spec.strip().lower()
        try:
            return cls._read("native" if text == "unquantized" else text)
        except ValueError as error:
            cause = str(error).partition("\n")[0].partition(" Try ")[0]
            cause = re.sub(r"^Cannot read the format '.*?'\. ", "", cause)
        hint = f"Specs are {' | '.join(scheme.grammar() for scheme in schemes.SCHEMES)}."
        for meant in filter(None, (scheme.nearest(text) for scheme in reversed(schemes.SCHEMES))):
            with contextlib.suppress(ValueError):
                hint = f"Did you mean {str(cls._read(meant))!r}?"
        raise ValueError(f"{spec!r} is not a precision spec. {cause} {hint}")

    @classmethod
    def _read(cls, text: str) -> "ContractionPrecision":
        readings = ((scheme.kind, scheme.read(text)) for scheme in schemes.SCHEMES)
        return next(cls(kind, **options) for kind, options in readings if options is not None)

    def __str__(self) -> str:
        return schemes.family(self).spell(self)

    def __repr__(self) -> str:
        direct = ", DIRECT" if self.rescaling is Rescaling.DIRECT else ""
        return f"ContractionPrecision({str(self)!r}{direct})"


_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "variant": (OzakiVariant, type(None)),
    "parameter": (int,),
    "rescaling": (Rescaling,),
    "weights": (Format, type(None)),
    "activations": (Format, type(None)),
    "gradients": (Format, type(None)),
    "rotate": (int,),
}
NATIVE = ContractionPrecision()


def custom(
    product: Callable[[jax.Array, jax.Array], jax.Array], *, straight_through: bool = True
) -> ContractionPrecision:
    """A precision that multiplies with your own function. It stands wherever a spec does.

    Batches, layouts, convolutions and ragged products are all brought to one matrix product. It
    cannot be prepared or saved.

    Args:
        product: A JAX function of an (M, K) matrix `x` and a (K, N) matrix `w`, which returns the
            (M, N) result in their dtype. The weight is always `w`. In a backward product, the
            gradient is `x`.
        straight_through: Whether its derivative is that of the exact product. If not, `product` is
            differentiated itself, and may close over traced values, which can then be learned.

    Example:
        >>> import jax.numpy as jnp, jaxquant as jq
        >>> def signs(x, w):
        ...     return x @ jnp.sign(w)
        >>> predict = jq.with_precision(custom(signs))(lambda w, x: x @ w)
        >>> float(predict(jnp.array([0.2, -5.0]), jnp.array([3.0, 1.0])))
        2.0
    """
    if not callable(product):
        raise TypeError(f"custom takes a function product(x, w), but got {brief(product)}.")
    try:
        hash(product)
    except TypeError:
        product = functools.partial(product)
    return ContractionPrecision("custom", product=product, differentiated=not straight_through)
