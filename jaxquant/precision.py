"""How one contraction computes, and the specs that spell it.

>>> p = ContractionPrecision.parse(" Ozaki1:6 ")
>>> p.kind.name, p.variant.name, p.parameter, str(p)
('OZAKI', 'SLICING', 6, 'ozaki1:6')
"""

import contextlib
import dataclasses
import difflib
import enum
import re
from typing import Any

from jaxquant.formats import NAMES, Format, stochastic
from jaxquant.formats.names import GRAMMAR as FORMAT_GRAMMAR
from jaxquant.multiword import MAX_MODULI, MAX_SLICES
from jaxquant.notices import brief

_GRAMMAR = f"""\
  native
  int2 … int8
  ozaki | ozaki1[:slices] | ozaki2[:moduli]    (1 to {MAX_SLICES} slices, 1 to {MAX_MODULI} moduli)
  FORMAT | w=FORMAT[,a=FORMAT]                 (then any of +smooth, +rotate, +stochastic)
  w=stored[,a=FORMAT]                          (each QArray in the format that it has)
  w4a16 | w4a8 | w8a16 | w8a8
{FORMAT_GRAMMAR}"""


class Kind(enum.Enum):
    """The family of a precision."""

    NATIVE = 0
    QUANTIZE = 1
    OZAKI = 2


class OzakiVariant(enum.Enum):
    """Ozaki I cuts operands into slices; Ozaki II takes their residues."""

    SLICING = 0
    MODULAR = 1


class Rescaling(enum.Enum):
    """How Ozaki scales its operands.

    `EXPONENTS` uses exact powers of two. `DIRECT` is for targets without float64, floor or exact
    powers of two, and uses none of them.
    """

    EXPONENTS = 0
    DIRECT = 1


@dataclasses.dataclass(frozen=True)
class ContractionPrecision:
    """How one contraction computes. Usually made by `parse`.

    Attributes:
        kind: Native, quantized or emulated.
        variant: Which Ozaki scheme; None for the other kinds.
        parameter: The bits (of the weights), slices or moduli. 0 picks the default.
        rescaling: No part of the spec. A target that cannot use `EXPONENTS` takes `DIRECT`.
        weights: The weights' format, where it is not plain `intN` on both sides.
        activations: The activations' format beside `weights`; None leaves them unrounded.
        smooth: Whether channels are rebalanced between the operands before rounding.
        rotate: Whether both operands get a block Hadamard rotation before rounding.
        stochastic: Whether values are rounded up or down at random, without bias.
        stored: Whether each `QArray` keeps its own format, and float weights stay native.

    Example:
        >>> precision = ContractionPrecision.parse("w=int4/128,a=int8+rotate")
        >>> precision.kind, precision.parameter, precision.activations, precision.rotate
        (<Kind.QUANTIZE: 1>, 4, Format.parse('int8'), True)
        >>> ContractionPrecision(Kind.OZAKI, OzakiVariant.SLICING, 6)
        ContractionPrecision('ozaki1:6')
    """

    kind: Kind = Kind.NATIVE
    variant: OzakiVariant | None = None
    parameter: int = 0
    rescaling: Rescaling = Rescaling.EXPONENTS
    weights: Format | None = None
    activations: Format | None = None
    smooth: bool = False
    rotate: bool = False
    stochastic: bool = False
    stored: bool = False

    def __post_init__(self) -> None:
        """Checks the fields, and brings them to the one form that `parse` gives."""
        for name, types in _FIELD_TYPES.items():
            if not isinstance(value := getattr(self, name), types):
                raise TypeError(
                    f"ContractionPrecision's {name} must be of type {types[0].__name__}, but got "
                    f"{value!r}. To read a spec, use ContractionPrecision.parse."
                )
        fields: dict[str, Any] = {"variant": None}
        if self.kind is Kind.QUANTIZE:
            fields |= self._quantized_fields()
        elif self.weights or self.activations or any(getattr(self, s) for s in _SUFFIXES):
            raise ValueError("Formats, smooth, rotate and stochastic apply only to Kind.QUANTIZE.")
        elif self.stored:
            raise ValueError("stored applies only to Kind.QUANTIZE.")
        elif self.kind is Kind.OZAKI:
            fields["variant"] = self.variant or OzakiVariant.MODULAR
            unit, most = _COUNTS[fields["variant"]]
            if not 0 <= self.parameter <= most:
                raise ValueError(
                    f"Ozaki takes 1 to {most} {unit}, or 0 to choose, but got {self.parameter}."
                )
        elif self.parameter:
            raise ValueError(f"Kind.NATIVE takes no parameter, but got {self.parameter}.")
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _quantized_fields(self) -> dict[str, Any]:
        for format in filter(None, (self.weights, self.activations) * self.stochastic):
            stochastic.check(format)
        if self.stored:
            if self.weights or any(getattr(self, s) for s in _SUFFIXES):
                raise ValueError("A stored weight brings its own format and suffixes.")
            return {"parameter": 0}
        if self.weights is not None:
            plain = self.weights == self.activations and re.fullmatch("int[2-8]", str(self.weights))
            formats = {"weights": None, "activations": None} if plain else {}
            return {"parameter": self.weights.bits, **formats}
        if self.activations is not None:
            raise ValueError("An activation format needs a weight format beside it.")
        if self.parameter not in (0, *range(2, 9)):
            raise ValueError(f"Integer products take 2 to 8 bits, but got {self.parameter}.")
        return {"parameter": self.parameter or 8}

    @property
    def formats(self) -> tuple[Format | None, Format | None]:
        """The formats of weights and of activations; None where they are not rounded."""
        if self.kind is Kind.QUANTIZE and self.weights is None and not self.stored:
            both = Format.parse(f"int{self.parameter}")
            return both, both
        return self.weights, self.activations

    @classmethod
    def parse(cls, spec: "str | Format | ContractionPrecision") -> "ContractionPrecision":
        """Reads a spec such as "int8", "ozaki2:14" or "w=int4/128,a=int8".

        Raises:
            ValueError: With the grammar and the nearest valid spec.
        """
        if isinstance(spec, ContractionPrecision):
            return spec
        if isinstance(spec, Format):
            return cls(Kind.QUANTIZE, weights=spec, activations=spec)
        if not isinstance(spec, str):
            raise TypeError(
                "A precision is a spec such as 'int8', a Format or a ContractionPrecision, "
                f"but got {brief(spec)}."
            )
        text = spec.strip().lower()
        try:
            return _read(text)
        except ValueError as error:
            cause = str(error).partition("\n")[0].partition(" Try ")[0]
            cause = cause.removeprefix(f"Cannot read the format {text!r}. ")
            raise ValueError(
                f"{spec!r} is not a precision spec. {cause}\n"
                f"The nearest valid spec is {_nearest(text)!r}. The grammar is:\n{_GRAMMAR}"
            ) from None

    def __str__(self) -> str:
        if self.kind is Kind.NATIVE:
            return "native"
        if self.kind is Kind.OZAKI:
            name = "ozaki1" if self.variant is OzakiVariant.SLICING else "ozaki2"
            return f"{name}:{self.parameter}" if self.parameter else name
        weights, activations = self.formats
        text = _STORED if self.stored else str(weights)
        if weights != activations or text in (_WIDE, _STORED):
            text = f"w={text}" + (f",a={activations}" if activations else "")
        return text + "".join(f"+{suffix}" for suffix in _SUFFIXES if getattr(self, suffix))

    def __repr__(self) -> str:
        direct = ", DIRECT" if self.rescaling is Rescaling.DIRECT else ""
        return f"ContractionPrecision({str(self)!r}{direct})"


# A format, but not one of the single integer products that a bare intN promises.
_WIDE = "int16"
_STORED = "stored"
# As papers and checkpoints write them. An a16 activation is left in the type that it has.
_SPELLINGS = {"w4a16": "w=int4/128", "w4a8": "w=int4/128,a=int8", "w8a16": "w=int8", "w8a8": "int8"}
_SUFFIXES = ("smooth", "rotate", "stochastic")
_COUNTS = {
    OzakiVariant.SLICING: ("slices", MAX_SLICES),
    OzakiVariant.MODULAR: ("moduli", MAX_MODULI),
}
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "kind": (Kind,),
    "variant": (OzakiVariant, type(None)),
    "parameter": (int,),
    "rescaling": (Rescaling,),
    "weights": (Format, type(None)),
    "activations": (Format, type(None)),
}
NATIVE = ContractionPrecision()


def _read(text: str) -> ContractionPrecision:
    if text == "native":
        return NATIVE
    if text.startswith("ozaki"):
        if "+" in text:
            raise ValueError("Ozaki rounds to no format, so it takes no suffix.")
        match = re.fullmatch(r"ozaki(?:([12])(?::([1-9][0-9]{0,8}))?)?", text)
        if not match:
            raise ValueError(
                "A count is positive and follows ozaki1 or ozaki2, with nothing after."
            )
        variant = OzakiVariant.SLICING if match[1] == "1" else OzakiVariant.MODULAR
        return ContractionPrecision(Kind.OZAKI, variant, int(match[2] or 0))
    body, *suffixes = text.split("+")
    if len(set(suffixes)) < len(suffixes) or set(suffixes) - set(_SUFFIXES):
        raise ValueError("The suffixes are +smooth, +rotate and +stochastic, once each.")
    body = _SPELLINGS.get(body, body)
    match = re.fullmatch(r"w=([^,=\s]+)(?:,a=([^,=\s]+))?|([^,=\s]+)", body)
    if not match:
        raise ValueError("It is neither FORMAT nor w=FORMAT[,a=FORMAT].")
    if match[3] == _STORED:
        raise ValueError("Only weights are stored: write w=stored.")
    if match[3] == _WIDE:
        raise ValueError(f"intN has 2 to 8 bits. For 16-bit grids, write w={_WIDE},a={_WIDE}.")
    weights, activations = match[1] or match[3], match[2] or match[3]
    return ContractionPrecision(
        Kind.QUANTIZE,
        weights=None if weights == _STORED else Format.parse(weights),
        activations=Format.parse(activations) if activations else None,
        smooth="smooth" in suffixes,
        rotate="rotate" in suffixes,
        stochastic="stochastic" in suffixes,
        stored=weights == _STORED,
    )


def _nearest(text: str) -> str:
    """The valid spec that an invalid one most likely means."""
    if match := re.match(r"ozaki([12])?\D*([0-9]{0,9})", text):
        name, most = ("ozaki1", MAX_SLICES) if match[1] == "1" else ("ozaki2", MAX_MODULI)
        count = min(int(match[2] or 0), most)
        return f"{name}:{count}" if count else name
    if re.match(r"(w=)?stor", text):
        return f"w={_STORED}"
    if match := re.fullmatch(r"w([2-8])a(16|32|[2-8])", text):  # As papers write it.
        return f"w=int{match[1]}" + f",a=int{match[2]}" * (len(match[2]) == 1)
    body, *suffixes = "".join(text.split()).replace(";a=", ",a=").split("+")
    sides = {
        part.rpartition("=")[0]: _nearest_format(part.rpartition("=")[2])
        for part in body.split(",")
    }
    first = sides.get("w") or next(iter(sides.values()))
    if first in ("native", "ozaki"):
        return first
    spec = first if sides.keys() == {""} else f"w={first}"
    if sides.get("a", "native") not in ("native", "ozaki"):
        spec += f",a={sides['a']}"
    meant = {close for s in suffixes for close in difflib.get_close_matches(s, _SUFFIXES, 1)}
    return spec + "".join(f"+{suffix}" for suffix in _SUFFIXES if suffix in meant)


def _nearest_format(text: str) -> str:
    with contextlib.suppress(ValueError):
        if text != _WIDE:
            return str(Format.parse(text))
    name, _, block = re.sub(r":(?=[0-9]{2,}$)", "/", text).partition("/")
    name = {"float8_e4m3fn": "fp8", "float8_e4m3": "fp8"}.get(name, name)
    if match := re.match(r"(u?int)([0-9]{1,9})", name):
        name = f"{match[1]}{min(max(int(match[2]), 2), 8)}"
        return f"{name}/{block}" if re.fullmatch("[1-9][0-9]{0,8}", block) else name
    return (difflib.get_close_matches(name, ["native", "ozaki", *NAMES], 1, 0.4) or ["int8"])[0]
