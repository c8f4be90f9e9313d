"""The specs that round to formats: `FORMAT` and `w=FORMAT[,a=FORMAT]`, with their suffixes."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant.formats import Format, stochastic, transforms
from jaxquant.formats.names import respelled
from jaxquant.schemes.base import Fields, Kind, Scheme

# A format, but not one of the single integer products that a bare intN promises.
_WIDE = "int16"
_STORED = "stored"
# The names of llm-compressor's schemes. An a16 activation is left in the type that it has.
_SCHEMES = {
    **{f"w{w}a16": f"w=int{w}/128" for w in range(2, 8)},
    **{f"w{w}a{a}": f"w=int{w}/128,a=int{a}" for a in (4, 8) for w in range(2, a + 1)},
    "w8a16": "w=int8",
    "w8a8": "int8",
    "w4a16_asym": "w=uint4/128",
    "w4afp8": "w=int4/128,a=fp8",
    "fp8_dynamic": "fp8",
    "fp8_block": "w=fp8/128x128,a=fp8/128",
    "nvfp4a16": "w=nvfp4",
    # Its scales round up from 1.75 times a power of two, which these two rules do.
    "mxfp4a16": "w=mxfp4:even",
    "mxfp8a16": "w=mxfp8:rceil",
}
_SUFFIXES = ("smooth", "rotate", "stochastic")
_ROTATIONS = [2**n for n in range(1, 11)]
_SYNONYMS = {"hadamard": "rotate", "smoothquant": "smooth", "sr": "stochastic"}


class QuantizedSpec(Scheme):
    """The class methods of `QuantizedScheme`. Any spec that no other scheme reads is its own."""

    kind = Kind.QUANTIZE
    options = ("parameter", "weights", "activations", "gradients", *_SUFFIXES, "stored")
    rounds = prepares = True

    @classmethod
    def grammar(cls) -> str:
        return "FORMAT | w=FORMAT[,a=FORMAT], with a FORMAT such as int8, int4/128, fp8 or nvfp4"

    @classmethod
    def read(cls, text: str) -> dict[str, Any]:
        body, *suffixes = text.split("+")
        size = re.search(r"\+rotate\(([0-9]{1,9})\)(\+|$)", text)
        suffixes = ["rotate" if size and s == f"rotate({size[1]})" else s for s in suffixes]
        if len(set(suffixes)) < len(suffixes) or set(suffixes) - set(_SUFFIXES):
            raise ValueError("The suffixes are +smooth, +rotate[(N)] and +stochastic, once each.")
        options: dict[str, Any] = {suffix: suffix in suffixes for suffix in _SUFFIXES}
        if size:
            options["rotate"] = int(size[1]) or -1
        if re.search("(^|,)g=", body):
            match = re.fullmatch(r"g=([^,=]+)(?:,w=([^,=]+))?(?:,a=([^,=]+))?", body)
            if not match:
                raise ValueError(
                    "A backward spec is g=FORMAT[,w=FORMAT][,a=FORMAT], in that order."
                )
            named = zip(("gradients", "weights", "activations"), match.groups(), strict=True)
            return options | {name: Format.parse(format) for name, format in named if format}
        body = _SCHEMES.get(body, body)
        match = re.fullmatch(r"w=([^,=\s]+)(?:,a=([^,=\s]+))?|([^,=\s]+)", body)
        if not match:
            raise ValueError("It is neither FORMAT nor w=FORMAT[,a=FORMAT].")
        if match[3] == _STORED:
            raise ValueError("Only weights are stored: write w=stored.")
        if match[3] == _WIDE:
            raise ValueError(f"intN has 2 to 8 bits. For 16-bit grids, write w={_WIDE},a={_WIDE}.")
        weights, activations = match[1] or match[3], match[2] or match[3]
        return options | {
            "weights": None if weights == _STORED else Format.parse(weights),
            "activations": Format.parse(activations) if activations else None,
            "stored": weights == _STORED,
        }

    @classmethod
    def nearest(cls, text: str) -> str:
        body, *suffixes = "".join(text.split()).replace(";a=", ",a=").split("+")
        if _mended(body, ("native", "ozaki", _STORED)) == _STORED:
            body = f"w={_STORED}"
        body = f"w={_WIDE},a={_WIDE}" if body == _WIDE else _mended(body, ("native", "ozaki"))
        body = re.sub(r":(?=[0-9]{2,}(,|$))", "/", body)
        body = re.sub(r"(?:^|(?<==))[\w.-]+(?![^/:,])", lambda m: respelled(m[0], _SCHEMES), body)
        suffixes = [re.sub(r"^rotate\W?([0-9]+)\W?$", r"rotate(\1)", s) for s in suffixes]
        mended = (s if "(" in s else _SYNONYMS.get(s) or _mended(s, _SUFFIXES) for s in suffixes)
        return "+".join([body, *mended])

    @classmethod
    def settle(cls, p: Fields) -> dict[str, Any]:
        for format in filter(None, (p.weights, p.activations, p.gradients)):
            if p.stochastic or format.stochastic:
                stochastic.check(format)
        if not isinstance(p.rotate, bool) and p.rotate not in _ROTATIONS:
            raise ValueError(f"Hadamard blocks have a power of two, from 2 to {_ROTATIONS[-1]}.")
        return cls._formats(p) | {"rotate": p.rotate == transforms.ROTATION_BLOCK or p.rotate}

    @staticmethod
    def _formats(p: Fields) -> dict[str, Any]:
        if p.gradients and not p.stored:
            return {"parameter": 0}
        if p.stored:
            if p.weights or p.gradients or any(getattr(p, s) for s in _SUFFIXES):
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
        weights, activations = (p.weights, p.activations) if p.weights or p.stored else p.formats
        text = _STORED if p.stored else str(weights)
        if p.gradients:
            named = zip("gwa", (p.gradients, p.weights, p.activations), strict=True)
            text = ",".join(f"{letter}={format}" for letter, format in named if format)
        elif weights != activations or text in (_WIDE, _STORED):
            text = f"w={text}" + (f",a={activations}" if activations else "")
        return text + transforms.suffixes(p.smooth, p.rotate) + "+stochastic" * p.stochastic

    @classmethod
    def price(cls, p: Fields) -> float:
        bits = 0.0
        for format in p.formats:
            block = format and format.scale and format.scale.block[-1]
            bits += 32 if format is None else format.bits + (16 / block if block else 0)
        return bits / 16 * (1 + 0.03 * p.smooth + 0.2 * bool(p.rotate))

    @classmethod
    def declines(cls, dtypes: Sequence[np.dtype]) -> str | None:
        is_complex = any(dtype.kind == "c" for dtype in dtypes)
        return "complex product: only Ozaki serves complex types" if is_complex else None


def _mended(word: str, words: Sequence[str]) -> str:
    """The one of `words` that is a slip of the finger away, or else `word` as it is."""
    return (difflib.get_close_matches(word, words, 1, 0.8) or [word])[0]
