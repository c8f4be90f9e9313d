"""Formats as text: a name, then an optional block, then options.

Every format has one canonical spelling, with no comma, plus sign, equals sign or space.

    >>> spell(parse("E2M1/16:scale(e4m3):min(0.015625):outer(tensor)"))
    'nvfp4'
    >>> parse("fp8/128x128").scale.block
    (128, 128)
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxquant._util.warnings import brief, explained
from jaxquant.formats.elements import Codebook, Element, Float, Integer, Mapping, Vectors
from jaxquant.formats.format import (
    DATA_RULES,
    FLOAT_RULES,
    FLOAT_SCALES,
    POWER_RULES,
    ROW,
    TENSOR,
    Block,
    Format,
    Offset,
    Scale,
)
from jaxquant.formats.vendors import DataType, QuantizationEncoding, QuantizationMode

GRAMMAR = """\
A format is NAME[/BLOCK][:OPTION]...
  NAME    int2..int8, int16, uint2..uint8, uint16, fp8, fp8_e5m2, mxfp8, mxfp8_e5m2, mxfp6,
          mxfp6_e3m2, mxfp4, mxint8, nvfp4, nf4, ternary, f16, bf16, f32, sN, uN, eXmY, vq,
          lut(a;b;...), q4_0, q4_1, q5_0, q5_1, q8_0, q2_k..q6_k, iq4_nl, iq4_xs, tq2_0,
          sint2..sint8, nl3, nl4
  BLOCK   128, 128x128, 32xall, row, tensor
  OPTION  floor, ceil, rceil, even, scale(TYPE), min(X), outer(BLOCK), zp, offset, unscaled,
          signed, mse, absmean, stochastic, permuted, divided, narrow, plus1, half, point(N)"""

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) chose.
_NF4 = Codebook((
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))  # fmt: skip
_MX = Scale((1, 32), "e8m0")
_WIDTHS = (*range(2, 9), 16)
# The levels of GGUF's IQ4 types.
_IQ4 = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# Lloyd's levels for blocks of 64 normal values, each block under its best signed scale.
_NL = {
    3: Codebook((-127, -77, -44, -18, 7, 32, 61, 100)),
    4: Codebook((-127, -97, -76, -60, -46, -33, -21, -10, 1, 13, 25, 37, 50, 65, 84, 109)),
}
_HALF, _SUPERBLOCK = Scale((1, 32), "f16", "signed"), (1, 256)
_GGUF = {
    **{f"q{n}_0": Format(Integer(n), _HALF) for n in (4, 5)},
    **{f"q{n}_1": Format(Integer(n, signed=False), _HALF, Offset("f16")) for n in (4, 5)},
    "q8_0": Format(Integer(8, narrow=True), _HALF),
    "q2_k": Format(Integer(2, signed=False), Scale((1, 16), "n4"), Offset("n4"), _SUPERBLOCK),
    "q3_k": Format(Integer(3), Scale((1, 16), "s6"), outer=_SUPERBLOCK),
    "q4_k": Format(Integer(4, signed=False), Scale((1, 32), "n6"), Offset("n6"), _SUPERBLOCK),
    "q5_k": Format(Integer(5, signed=False), Scale((1, 32), "n6"), Offset("n6"), _SUPERBLOCK),
    "q6_k": Format(Integer(6), Scale((1, 16), "s8"), outer=_SUPERBLOCK),
    "iq4_nl": Format(_IQ4, _HALF),
    "iq4_xs": Format(_IQ4, Scale((1, 32), "s6"), outer=_SUPERBLOCK),
    "tq2_0": Format(Integer(2, narrow=True), Scale(_SUPERBLOCK, "f16", "signed")),
}
_NAMED = {
    **{f"int{n}": Format(Integer(n, narrow=True)) for n in _WIDTHS},
    **{f"uint{n}": Format(Integer(n, signed=False), offset=Offset()) for n in _WIDTHS},
    **{f"sint{n}": Format(Integer(n), Scale(rule="signed")) for n in range(2, 9)},
    "fp8": Format(Float(4, 3)),
    "fp8_e5m2": Format(Float(5, 2)),
    "mxfp8": Format(Float(4, 3), _MX),
    "mxfp8_e5m2": Format(Float(5, 2), _MX),
    "mxfp6": Format(Float(2, 3), _MX),
    "mxfp6_e3m2": Format(Float(3, 2), _MX),
    "mxfp4": Format(Float(2, 1), _MX),
    "mxint8": Format(Integer(8, narrow=True, point=6), _MX),
    "nvfp4": Format(Float(2, 1), Scale((1, 16), "e4m3", minimum=2**-6), outer=TENSOR),
    "nf4": Format(_NF4, Scale((1, 64))),
    **{f"nl{n}": Format(levels, Scale((1, 64), "s8"), outer=ROW) for n, levels in _NL.items()},
    "ternary": Format(Integer(2, narrow=True), Scale(TENSOR, rule="absmean")),
    "f16": Format(Float(5, 10), None),
    "bf16": Format(Float(8, 7), None),
    "f32": Format(Float(8, 23), None),
    "vq": Format(Vectors(), Scale((32, None))),
    **_GGUF,
}
NAMES = tuple(_NAMED)
_ALIASES = {"fp8_e4m3": "fp8", "mxfp8_e4m3": "mxfp8", "mxfp6_e2m3": "mxfp6", "mxfp4_e2m1": "mxfp4"}
# What NumPy, PyTorch and papers call the same formats. They serve only for hints in errors.
_SYNONYMS = {"float8_e4m3fn": "fp8", "float8_e4m3": "fp8", "float8_e5m2": "fp8_e5m2"}
_SYNONYMS |= {"fp16": "f16", "float16": "f16", "bfloat16": "bf16", "fp32": "f32", "float32": "f32"}
_FLAGS = ("divided", "permuted", "stochastic")
_BLOCKS = {"row": ROW, "tensor": TENSOR}
_MAPPINGS = {"plus1": Mapping.ASYMMETRIC_PLUS_ONE, "half": Mapping.LINEAR_SYMMETRIC_EXCLUDE_ZERO}


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise ValueError(f"{text!r} is not a whole number.")
    return int(text)


def _parse_block(text: str) -> Block:
    return _BLOCKS.get(text) or tuple(None if s == "all" else _count(s) for s in text.split("x"))


def _parse_name(name: str) -> Format:
    if (name := _ALIASES.get(name, name)) in _NAMED:
        return _NAMED[name]
    if match := re.fullmatch(r"([su])([0-9]+)", name):
        return Format(Integer(_count(match[2]), signed=match[1] == "s"))
    if match := re.fullmatch(r"e([0-9]+)m([0-9]+)([a-z]*)", name):
        element = Float(_count(match[1]), _count(match[2]), match[3])
        return Format(element, None if element.exponent == 8 else Scale())
    if match := re.fullmatch(r"lut\((.*)\)", name):
        return Format(Codebook(tuple(float(level) for level in match[1].split(";"))))
    if match := re.fullmatch(r"vq\((\w+);(\w+);(\w+)x(\w+);([su])(\w+)\)", name):
        dimension, index_bits, rows, columns, bits = map(_count, match.group(1, 2, 3, 4, 6))
        vectors = Vectors(dimension, index_bits, (rows, columns), Integer(bits, match[5] == "s"))
        return Format(vectors, Scale((rows, None)))
    meant = respelled(name)
    raise ValueError(f"No format is named {name!r}." + f" Try {meant!r}." * (meant != name))


def respelled(name: str, more: Iterable[str] = ()) -> str:
    """The name of ours, or of `more`, that `name` is another spelling of. Else `name` itself.

    Only punctuation may differ, since one more letter or digit makes another format.
    """
    bare = functools.partial(re.sub, r"[-_. ]", "")
    known = {own: own for own in (*NAMES, *more)} | _ALIASES | _SYNONYMS
    return next((own for other, own in known.items() if bare(other) == bare(name)), name)


def _with_integer(element: Element, option: str, **changes: Any) -> Element:
    if isinstance(element, Vectors):
        return dataclasses.replace(element, entry=dataclasses.replace(element.entry, **changes))
    if not isinstance(element, Integer):
        raise ValueError(f"The option {option!r} applies only to integers.")
    return dataclasses.replace(element, **changes)


def _parse(text: str) -> Format:
    head, *options = text.split(":")
    name, slash, block = head.partition("/")
    base = _parse_name(name)
    element, offset, outer = base.element, base.offset, base.outer
    scale: dict[str, Any] = {"block": _parse_block(block)} if slash else {}
    for option in options:
        match = re.fullmatch(r"([a-z0-9]+)(?:\(([^()]+)\))?", option)
        word, value = match.groups() if match else (None, None)
        if option in (*POWER_RULES, *FLOAT_RULES):
            had = scale.get("rule") or (base.scale and base.scale.rule)
            if option in DATA_RULES and had != option and (had == "signed" or had in options):
                raise ValueError(
                    f"A scale has one rule, and this one has {had} "
                    f"already. Drop one, or start from a plain format such as s4/32."
                )
            scale["rule"] = option
        elif option in _MAPPINGS:
            element = _with_integer(element, option, mapping=_MAPPINGS[option])
        elif option == "narrow":
            element = _with_integer(element, option, narrow=True)
        elif word == "point" and value:
            element = _with_integer(element, option, point=_count(value))
        elif word == "scale" and value:
            rule = base.scale.rule if base.scale and value in FLOAT_SCALES[:-1] else ""
            scale = {"rule": rule * (rule in FLOAT_RULES)} | scale | {"dtype": value}
        elif word == "min" and value:
            scale["minimum"] = float(value)
        elif word == "outer" and value:
            outer = _parse_block(value)
        elif word in ("zp", "offset"):
            dtype, _, sizes = (value or ("code" if word == "zp" else "f32")).partition(";")
            offset = Offset(dtype, _parse_block(sizes) if sizes else None)
            if offset.is_zero_point != (word == "zp"):
                raise ValueError("zp takes the type code or s32, and offset a float type.")
        elif option not in ("unscaled", *_FLAGS):
            raise ValueError(f"There is no option {option!r}.")
    flags = {flag: flag in options for flag in _FLAGS}
    if "unscaled" in options or not (base.scale or scale):
        if scale:
            raise ValueError("An unscaled format has no block and no options for its scale.")
        return Format(element, None, offset, outer, **flags)
    scaled = dataclasses.replace(base.scale or Scale(), **scale)
    return Format(element, scaled, offset, outer, **flags)


def parse(text: str | DataType) -> Format:
    """See `Format.parse`."""
    if isinstance(text, DataType):
        return text.format()
    if not isinstance(text, str):
        remedy = " Call its format()." * isinstance(text, QuantizationMode | QuantizationEncoding)
        raise TypeError(
            f"A format is a name such as 'int8' or a Format, not {brief(text)}.{remedy}"
        )
    with explained(f"Cannot read the format {text!r}. ", f"\n{GRAMMAR}"):
        return _parse(text.strip().lower())


def _spell_block(block: Block) -> str:
    for name, named in _BLOCKS.items():
        if block == named:
            return name
    sizes = block[1:] if block[0] == 1 else block
    return "x".join("all" if size is None else str(size) for size in sizes)


def _spell_element(element: Element) -> str:
    if isinstance(element, Integer):
        return f"{'s' if element.signed else 'u'}{element.bits}"
    if isinstance(element, Float):
        usual = element == Float(element.exponent, element.mantissa)
        return f"e{element.exponent}m{element.mantissa}{'' if usual else element.specials}"
    if isinstance(element, Codebook):
        return f"lut({';'.join(str(np.float32(level)) for level in element.levels)})"
    rows, columns = element.tile
    entry = _spell_element(element.entry)
    return f"vq({element.dimension};{element.index_bits};{rows}x{columns};{entry})"


def _spell_from(name: str, format: Format) -> str:
    """Spells `format` as `name` plus options. The caller must check that it parses back."""
    base, options = _parse_name(name), []
    if (integer := format.integer) and base.integer:
        options += ["narrow"] * (integer.narrow and not base.integer.narrow)
        options += [word for word, mapping in _MAPPINGS.items() if mapping == integer.mapping]
        options += [f"point({integer.point})"] * (integer.point != base.integer.point)
    if scale := format.scale:
        old = base.scale or Scale()
        if scale.block != old.block or not base.scale:
            name += "/" + _spell_block(scale.block)
        options += [f"scale({scale.dtype})"] * (scale.dtype != old.dtype)
        options += [scale.rule] * (scale.rule in {*POWER_RULES[1:], *FLOAT_RULES} - {old.rule})
        options += [f"min({scale.minimum})"] * (scale.minimum != old.minimum)
    elif base.scale:
        options.append("unscaled")
    if format.outer and format.outer != base.outer:
        options.append(f"outer({_spell_block(format.outer)})")
    if (offset := format.offset) and offset != base.offset:
        value = offset.dtype + (f";{_spell_block(offset.block)}" if offset.block else "")
        word = "zp" if offset.is_zero_point else "offset"
        options.append(word if value in ("code", "f32") else f"{word}({value})")
    options += [flag for flag in _FLAGS if getattr(format, flag)]
    return ":".join([name, *options]).replace("+", "")


def _is_signed(format: Format) -> bool:
    return format.scale is not None and format.scale.rule == "signed"


@functools.lru_cache(maxsize=256)
def spell(format: Format) -> str:
    """The canonical spelling of a format: the one with the fewest options that parses back."""
    if exact := [name for name, named in _GGUF.items() if named == format]:
        return exact[0]
    spellings = []
    # GGUF's names stand for types of its files, so variations are not spelled from them.
    for name in (*(name for name in NAMES if name not in _GGUF), _spell_element(format.element)):
        if _is_signed(_parse_name(name)) and not _is_signed(format):
            continue
        text = _spell_from(name, format)
        with contextlib.suppress(ValueError):
            if _parse(text) == format:
                spellings.append(text)
    return min(spellings, key=lambda text: (text.count(":"), "/" in text))


Format._read, Format._spell = parse, spell
