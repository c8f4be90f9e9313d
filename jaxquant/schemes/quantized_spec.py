"""The specs that round to formats: `FORMAT` and `w=FORMAT[,a=FORMAT]`, with their suffixes."""

import contextlib
import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant.formats import NAMES, Format, stochastic
from jaxquant.formats.names import GRAMMAR
from jaxquant.schemes.base import Fields, Kind, Scheme

# A format, but not one of the single integer products that a bare intN promises.
_WIDE = "int16"
_STORED = "stored"
# As papers and checkpoints write them. An a16 activation is left in the type that it has.
_SPELLINGS = {"w4a16": "w=int4/128", "w4a8": "w=int4/128,a=int8", "w8a16": "w=int8", "w8a8": "int8"}
_SUFFIXES = ("smooth", "rotate", "stochastic")
_GRAMMAR = f"""\
  int2 … int8
  FORMAT | w=FORMAT[,a=FORMAT]                 (then any of +smooth, +rotate, +stochastic)
  w=stored[,a=FORMAT]                          (each QArray in the format that it has)
  w4a16 | w4a8 | w8a16 | w8a8
{GRAMMAR}"""


class QuantizedSpec(Scheme):
    """The class methods of `QuantizedScheme`. Any spec that no other scheme reads is its own."""

    kind = Kind.QUANTIZE
    options = ("parameter", "weights", "activations", *_SUFFIXES, "stored")
    rounds = prepares = True

    @classmethod
    def grammar(cls) -> str:
        return _GRAMMAR

    @classmethod
    def read(cls, text: str) -> dict[str, Any]:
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
        return {
            "weights": None if weights == _STORED else Format.parse(weights),
            "activations": Format.parse(activations) if activations else None,
            "smooth": "smooth" in suffixes,
            "rotate": "rotate" in suffixes,
            "stochastic": "stochastic" in suffixes,
            "stored": weights == _STORED,
        }

    @classmethod
    def nearest(cls, text: str) -> str:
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

    @classmethod
    def settle(cls, p: Fields) -> dict[str, Any]:
        for format in filter(None, (p.weights, p.activations) * p.stochastic):
            stochastic.check(format)
        if p.stored:
            if p.weights or any(getattr(p, s) for s in _SUFFIXES):
                raise ValueError("A stored weight brings its own format and suffixes.")
            return {"parameter": 0}
        if p.weights is not None:
            plain = p.weights == p.activations and re.fullmatch("int[2-8]", str(p.weights))
            formats = {"weights": None, "activations": None} if plain else {}
            return {"parameter": p.weights.bits, **formats}
        if p.activations is not None:
            raise ValueError("An activation format needs a weight format beside it.")
        if p.parameter not in (0, *range(2, 9)):
            raise ValueError(f"Integer products take 2 to 8 bits, but got {p.parameter}.")
        return {"parameter": p.parameter or 8}

    @classmethod
    def spell(cls, p: Fields) -> str:
        weights, activations = p.formats
        text = _STORED if p.stored else str(weights)
        if weights != activations or text in (_WIDE, _STORED):
            text = f"w={text}" + (f",a={activations}" if activations else "")
        return text + "".join(f"+{suffix}" for suffix in _SUFFIXES if getattr(p, suffix))

    @classmethod
    def price(cls, p: Fields) -> float:
        bits = 0.0
        for format in p.formats:
            block = format and format.scale and format.scale.block[-1]
            bits += 32 if format is None else format.bits + (16 / block if block else 0)
        return bits / 16 * (1 + 0.03 * p.smooth + 0.2 * p.rotate)

    @classmethod
    def declines(cls, dtypes: Sequence[np.dtype]) -> str | None:
        is_complex = any(dtype.kind == "c" for dtype in dtypes)
        return "complex product: only Ozaki serves complex types" if is_complex else None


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
