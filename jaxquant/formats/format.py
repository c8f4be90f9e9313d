"""One model for every number format: `x ≈ (decode(code) − zero) · scale · outer + offset`.

An array is seen as (..., rows, K), with K the axis to be contracted. A *block* gives the sizes,
along the last axes, of the entries that share a parameter; None spans a whole axis, and axes
further left have size 1. So `(1, None)` is one scale per row and `(None, None)` one per matrix.

    >>> Format.parse("int4/128") == Format(Integer(4, narrow=True), Scale((1, 128)))
    True
    >>> str(Format(Float(2, 1), Scale((1, 32), "e8m0", "rceil")))
    'mxfp4:rceil'
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from jaxquant.formats.elements import Codebook, Element, Float, Integer, Vectors, check_count

Block = tuple[int | None, ...]
ROW: Block = (1, None)
TENSOR: Block = (None, None)
FLOAT_SCALES = ("f32", "f16", "bf16", "e4m3", "e5m2", "e8m0")
_FLOAT32_MAX = math.ldexp(2 - 2**-23, 127)
# The rules that read all of a block's values, and not only its extremes.
DATA_RULES = ("mse", "absmean")
FLOAT_RULES = ("signed", *DATA_RULES)
POWER_RULES = ("floor", "ceil", "rceil", "even")
OFFSET_TYPES = ("code", "s32", "f32", "f16", "bf16")


def whole_range(dtype: str) -> tuple[int, int] | None:
    """The bounds of an integer scale type ("uK", "nK" or "sK"), or None for any other type.

    >>> whole_range("u4"), whole_range("n4"), whole_range("s4"), whole_range("f16")
    ((1, 16), (0, 15), (-8, 7), None)
    """
    if not re.fullmatch(r"u([1-9]|1[0-6])|[ns][2-8]", str(dtype)):
        return None
    count = 2 ** int(dtype[1:])
    low = {"u": 1, "n": 0, "s": -count // 2}[dtype[0]]
    return low, low + count - 1


def _block(sizes: Sequence[int | None] | int) -> Block:
    """Normalizes a block to two or more sizes, with no needless leading 1."""
    block = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    for size in block:
        if size is not None:
            check_count("A block's size", size, 1, 2**31)
    block = (1,) * (2 - len(block)) + block
    while len(block) > 2 and block[0] == 1:
        block = block[1:]
    return block


@dataclasses.dataclass(frozen=True)
class Scale:
    """Which entries share a scale, how it is stored, and how it is fitted.

    The ideal scale is the smallest at which nothing clips.

    Attributes:
        block: The entries that share a scale.
        dtype: "f32" (float64 for float64 data), "f16", "bf16", "e4m3", "e5m2", "e8m0", or whole
            multipliers of an outer scale: "uK" from 1 to 2**K, "nK" from 0, or signed "sK".
        rule: "nearest" rounds the ideal scale to `dtype`. "signed" lets it be negative, so that a
            block's largest value takes the longer end of lopsided levels. "mse" takes the scale
            with the least squared error that a search finds, and "absmean" the mean magnitude. The
            others choose a power of two for "e8m0": "floor" (the OCP rule, and the default),
            "ceil", "rceil" or "even".
        minimum: A floor under fitted scales.
    """

    block: Block = ROW
    dtype: str = "f32"
    rule: str = ""
    minimum: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", _block(self.block))
        object.__setattr__(self, "minimum", float(self.minimum))
        if self.dtype not in FLOAT_SCALES and not whole_range(self.dtype):
            raise ValueError(
                f"A scale's type must be one of {FLOAT_SCALES}, u1 to u16, n2 to n8 or s2 to s8, "
                f"not {self.dtype!r}."
            )
        rules: tuple[str, ...] = POWER_RULES if self.dtype == "e8m0" else ("nearest", *FLOAT_RULES)
        rules = rules[:1] if whole_range(self.dtype) else rules
        object.__setattr__(self, "rule", self.rule or rules[0])
        if self.rule not in rules:
            raise ValueError(f"{self.dtype} scales round by one of {rules}, not {self.rule!r}.")
        if not 0 <= self.minimum <= _FLOAT32_MAX:
            raise ValueError(
                f"A scale's minimum must be at least 0, and finite in float32: {self.minimum}."
            )

    @property
    def multiplier_bits(self) -> int:
        """K of a "uK" scale, and 0 for any other."""
        return int(self.dtype[1:]) if self.dtype[0] == "u" else 0

    @property
    def signed(self) -> bool:
        """Whether it may be negative."""
        return self.rule == "signed" or self.dtype[0] == "s"


@dataclasses.dataclass(frozen=True)
class Offset:
    """A zero point, subtracted from the codes, or a float offset, added after scaling.

    Attributes:
        dtype: "code" for a zero point within the codes' range, "s32" for any zero point,
            "f32", "f16" or "bf16" for a float offset, or "nK" for a float offset with two levels:
            a whole multiple, from 0 to 2**K − 1, of minus the outer offset.
        block: The entries that share one, if not those that share a scale.
    """

    dtype: str = "code"
    block: Block | None = None

    def __post_init__(self) -> None:
        if self.block is not None:
            object.__setattr__(self, "block", _block(self.block))
        if self.dtype not in OFFSET_TYPES and not re.fullmatch("n[2-8]", str(self.dtype)):
            raise ValueError(
                f"An offset's type must be one of {OFFSET_TYPES} or n2 to n8: {self.dtype!r}."
            )

    @property
    def is_zero_point(self) -> bool:
        """Whether it is subtracted from the codes, and not added after scaling."""
        return self.dtype in ("code", "s32")


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """How an array is rounded and stored. Whether scales are static is no part of it.

    Attributes:
        element: What a code stands for.
        scale: None for a plain conversion.
        offset: A zero point or float offset, if any.
        outer: The block of a second scale that multiplies the first, if any. It is float32, or
            float16 in `superblocks`.
        permuted: Whether each matrix keeps its columns in an order of its own, in which they are
            cut into blocks. This is GPTQ's activation order.
        divided: Whether scales are divided by the outer scale, and not multiplied by it.
        stochastic: Whether values are rounded to it at random. A `QArray`'s format never says so.

    Example:
        >>> format = Format.parse("uint4/64")
        >>> format.bits, format.scale.block, format.offset.is_zero_point
        (4, (1, 64), True)
    """

    element: Element
    scale: Scale | None = Scale()
    offset: Offset | None = None
    outer: Block | None = None
    permuted: bool = False
    divided: bool = False
    stochastic: bool = False

    # The parser and the printer. `names` sets them, since it imports this module.
    _read: ClassVar[Callable[[Any], "Format"]]
    _spell: ClassVar[Callable[["Format"], str]]

    def __post_init__(self) -> None:
        kinds = {"element": Element, "scale": Scale | None, "offset": Offset | None}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):  # type: ignore[arg-type]
                raise TypeError(
                    f"{getattr(self, name)!r} is no {name} of jaxquant.formats. To build a format "
                    "from its name, call Format.parse."
                )
        if self.permuted and (self.scale is None or isinstance(self.element, Vectors)):
            raise ValueError("Only scalar codes with scales can be permuted.")
        if self.divided and not (self.outer and self.scale and self.scale.dtype in FLOAT_SCALES):
            raise ValueError("Only float scales under an outer scale can be divided by it.")
        if self.scale is None:
            if self.offset or self.outer or isinstance(self.element, Vectors):
                raise ValueError("An offset, an outer scale and vectors each need a scale.")
            return
        if isinstance(self.element, Float) and self.element.exponent == 8:
            raise ValueError("bf16 and f32 have the range of a scale already: pass scale=None.")
        if self.scale.rule in DATA_RULES and (self.offset or isinstance(self.element, Vectors)):
            raise ValueError(
                f"The rule {self.scale.rule} takes neither an offset nor vectors. Drop one of them."
            )
        if self.offset and self.offset.block == self.scale.block:
            object.__setattr__(self, "offset", Offset(self.offset.dtype))
        if self.offset and self.offset.is_zero_point and self.integer is None:
            raise ValueError("Only integers take a zero point. Use a float offset.")
        if self.offset and (self.superblocks or self.offset.dtype[0] == "n"):
            kinds_of = self.scale.dtype[0] + self.offset.dtype[0]
            if kinds_of != "nn" or self.offset.block:
                raise ValueError(
                    "An nK offset goes with an nK scale of the same block, and nK and sK scales "
                    "take no other offset."
                )
        if self.superblocks and (isinstance(self.element, Vectors) or self.scale.minimum):
            raise ValueError(f"{self.scale.dtype} scales take neither vectors nor a minimum.")
        if self.outer is None:
            if whole_range(self.scale.dtype):
                raise ValueError("Whole multipliers need an outer scale, such as :outer(row).")
            return
        object.__setattr__(self, "outer", _block(self.outer))
        if self.scale.dtype in ("f32", "bf16", "e8m0"):
            raise ValueError(f"{self.scale.dtype} scales have full range: drop the outer scale.")
        rank = max(len(self.outer), len(self.scale.block))
        pairs = zip(aligned(self.outer, rank), aligned(self.scale.block, rank), strict=True)
        if any(big is not None and (small is None or big % small) for big, small in pairs):
            raise ValueError(
                f"An outer block of {self.outer} must hold whole blocks of {self.scale.block}."
            )

    @classmethod
    def parse(cls, text: object) -> "Format":
        """The format with this name, or a `DataType`'s. A `Format` is returned as it is.

        Raises:
            ValueError: With the cause and the grammar.
        """
        return text if isinstance(text, Format) else cls._read(text)

    def __str__(self) -> str:
        return type(self)._spell(self)

    def __repr__(self) -> str:
        return f"Format.parse({str(self)!r})"

    @property
    def nearest(self) -> "Format":
        """The same format, without `stochastic`."""
        return dataclasses.replace(self, stochastic=False) if self.stochastic else self

    @property
    def bits(self) -> int:
        """The bits of one code. Scales and codebooks come on top."""
        return self.element.bits

    @property
    def scalar(self) -> Integer | Float | Codebook:
        """The type of one value: the element, or that of a vector's entries."""
        return self.element.entry if isinstance(self.element, Vectors) else self.element

    @property
    def integer(self) -> Integer | None:
        """`scalar`, if that is an integer type."""
        return scalar if isinstance(scalar := self.scalar, Integer) else None

    @property
    def superblocks(self) -> bool:
        """Whether scales are "nK" or "sK" under a float16 outer scale, as in GGUF's K-quants."""
        return self.scale is not None and self.scale.dtype[0] in "ns"

    @property
    def offset_block(self) -> Block | None:
        """The entries that share a zero point or offset, if there is one."""
        return (self.offset.block or self.scale.block) if self.offset and self.scale else None

    @property
    def shares_byte(self) -> bool:
        """Whether offsets have no array, but lie in the high four bits of their scales' bytes."""
        if not (self.superblocks and self.scale and self.offset):
            return False
        return max(int(self.scale.dtype[1:]), int(self.offset.dtype[1:])) <= 4

    @property
    def blocks(self) -> dict[str, Block]:
        """The block of each array of parameters that this format has, by its name in a `Grid`."""
        if self.scale is None:
            return {}
        blocks = {
            "scale": self.scale.block,
            "offset": None if self.shares_byte else self.offset_block,
            "outer": self.outer,
            "outer_offset": self.outer if self.superblocks and self.offset else None,
            "order": (None, 1) if self.permuted else None,
            "codebook": self.element.tile if isinstance(self.element, Vectors) else None,
        }
        return {name: block for name, block in blocks.items() if block}

    @property
    def row_local(self) -> bool:
        """Whether no parameter is shared between rows."""
        return all(block[:-1] == (1,) for block in self.blocks.values())


def aligned(block: Block, rank: int) -> Block:
    """Pads `block` with leading 1s, so that it has one size for each of `rank` axes."""
    return (1,) * (rank - len(block)) + block


def reblocked(format: Format, change: Callable[[Block], Block]) -> Format:
    """`format`, with `change` applied to the blocks of its scales and offsets."""
    scale, offset, outer = format.scale, format.offset, format.outer
    scale = scale and dataclasses.replace(scale, block=change(scale.block))
    offset = offset and Offset(offset.dtype, offset.block and change(offset.block))
    return dataclasses.replace(format, scale=scale, offset=offset, outer=outer and change(outer))
