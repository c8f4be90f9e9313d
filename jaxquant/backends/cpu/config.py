"""The compile-time configuration of a CPU product kernel, and the epilogue that all share.

One operand is the *weight*, whose codes are read in place. The other gives the *rows* (usually
activations), which are first *arranged*: packed for the kernel. Either side may play either part.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxquant.backends.cpu.floats import convert
from jaxquant.backends.cpu.ir import F32, I32, Function, IrValue, Pointer
from jaxquant.backends.cpu.isa import Range
from jaxquant.backends.cpu.matrix import COARSE, FINE, SUM, ZERO, Matrix
from jaxquant.backends.cpu.rounding import Rounding
from jaxquant.backends.cpu.views import ViewKind

# Byte offsets in an arranged row: a header, then its levels. Arrays of per-block values follow.
ROW_FINE, ROW_COARSE, ROW_ZERO, ROW_SUM, ROW_RESTS, LEVELS = 0, 8, 16, 20, 24, 64


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """Everything that is fixed when a product kernel is compiled. Sizes are not.

    Attributes:
        w: The weight.
        x: The rows, or None if they are not rounded.
        view: The layout of the rows' floats, or None if the rows come as codes.
        rounding: How those floats are rounded, if they are.
        dtype: The result's type.
        few: Whether to use `gemv`, whose vectors run along K, or else `gemm`.
        tile: The register tile: how many rows, by how many weight rows (in `gemm`, vectors).
        passes: With few rows, how many tiles they make.
        masked: Whether the codes that follow a weight's row might not be finite.
        picks: Whether an index gives the weight's entry for each product of the batch.
        columns: Whether the weight's codes lie as (K, rows), packed along the rows.
        epilogue: If given, it replaces `finish`.
        streams: Whether a few float rows multiply `columns` directly, with no packed panel.
        nibbles: Whether a few float rows multiply unscaled 4-bit levels, and the sums are scaled.
        image: Whether the rows are windows of an input that is rounded once.
        ragged: Whether the last span of a row runs past scales that are read in place.
        halves: Whether rows are arranged so that no two neighbouring bytes add up to over 128.
    """

    w: Matrix
    x: Matrix | None
    view: ViewKind | None
    rounding: Rounding | None
    dtype: np.dtype
    few: bool
    tile: tuple[int, int]
    passes: int
    masked: bool
    picks: bool
    columns: bool
    epilogue: Callable[[IrValue, Pointer, Pointer], IrValue] | None
    streams: bool
    nibbles: bool
    image: bool
    ragged: bool
    halves: bool = False

    @property
    def exact(self) -> bool:
        """Whether each result is one integer sum."""
        return self.w.integer and not self.w.block

    @property
    def total(self) -> np.dtype:
        """The type of the sums."""
        return I32 if self.exact else F32

    @property
    def range(self) -> Range:
        assert self.x is not None
        table, integer = self.w.bytes.table, self.x.format.integer
        # Only codes made here are known to avoid a narrow integer's lowest.
        narrow = self.rounding and integer and integer.narrow and not integer.shift
        other = 64 if self.halves else max(map(abs, self.x.bytes.table)) - bool(narrow)
        return Range(min(table), max(table), other)

    @property
    def sums_weights(self) -> bool:
        return self.exact and self.x is not None and self.x.has_offset

    def entry(self, f: Function, batch: IrValue) -> IrValue:
        """The weight's entry for this batch index. One picked out of bounds is clamped."""
        if not self.picks:
            return batch
        index = (f.buffer("index") + 4 * batch).load(I32).cast(batch.dtype)
        return index.max(0).min(f.size("entries") - 1)

    def finish(self, total: IrValue, row: Pointer, terms: Pointer) -> IrValue:
        """Applies zero points and scales to the sums of one row with a group of weight rows."""
        f, real = total.f, self.w.real
        if self.exact:
            # Σ (x − y)(w − z) = Σ xw − z Σ x − y (Σ w − K z), in which parts may wrap.
            zero = f.constant(f.isa.bias(self.range), I32, f.lanes)
            zero = zero + (terms + ZERO).load(I32, f.lanes) if self.w.has_offset else zero
            total -= zero * (row + ROW_SUM).load(I32)
            if self.sums_weights:
                sums = (terms + SUM).load(I32, f.lanes) - zero * f.size("k").cast(I32)
                total -= sums * (row + ROW_ZERO).load(I32)
        if self.epilogue:
            return self.epilogue(total, row, terms)
        fine, coarse = ((terms + at).load(real, f.lanes) for at in (FINE, COARSE))
        own_fine, own_coarse = ((row + at).load(real) for at in (ROW_FINE, ROW_COARSE))
        total = total.cast(real) * (fine * own_fine)
        # Blocks may give up far larger powers, which must come last. Rows alone are rescaled in
        # the order of `rounding.rescale`.
        if self.w.block:
            total = total * own_coarse * coarse
        elif self.x and self.x.block:
            total = total * coarse * own_coarse
        else:
            total = total * (coarse * own_coarse)
        return convert(total, self.dtype)
