"""Operations across the lanes of SIMD vectors, for the CPU kernels."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxquant.backends.cpu.ir import F32, I32, Function, IrValue, Pointer, routine


def joined(parts: Sequence[IrValue]) -> IrValue:
    """Concatenates vectors of equal length, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def pieces(x: IrValue, lanes: int) -> list[IrValue]:
    return [x.shuffle(range(start, start + lanes)) for start in range(0, x.lanes, lanes)]


def zipped(a: IrValue, b: IrValue) -> list[IrValue]:
    """Interleaves two vectors within each 128 bits: the lower halves, and then the upper halves."""
    n = 16 // a.dtype.itemsize
    order = [i // n * n + i % n // 2 + i % 2 * a.lanes for i in range(a.lanes)]
    return [a.shuffle((i + half for i in order), b) for half in (0, n // 2)]


def fold(parts: Sequence[IrValue], combine: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
    """Concatenates `n` vectors, a power of two, and reduces each run of `n` lanes to one.

    So with as many vectors as lanes, lane `i` of the result is the reduction of vector `i`.
    """
    if len(parts) == 1:
        return parts[0]
    low, high = fold(parts[: len(parts) // 2], combine), fold(parts[len(parts) // 2 :], combine)
    return combine(*(low.shuffle(range(first, 2 * low.lanes, 2), high) for first in (0, 1)))


def across(x: IrValue, combine: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
    """Reduces a vector's lanes to a scalar with `combine`."""
    while x.lanes > 1:
        x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
    return x.lane(0)


def peak_of(f: Function, dtype: np.dtype, vectors: Iterable[IrValue]) -> IrValue:
    """The largest magnitude among the floats that a loop yields, or a NaN if there is one."""
    bits = np.dtype(f"i{dtype.itemsize}")
    peak = f.variable(f.constant(0, bits, f.lanes))
    for x in vectors:
        peak.set(peak.get().max(x.view(bits) & np.iinfo(bits).max))
    return peak.get().reduce("smax").view(dtype)


def spread(at: Pointer, order: Sequence[int]) -> IrValue:
    """Loads the floats at the ascending indices `order`, whose range is a power of two long."""
    count = order[-1] - order[0] + 1
    return (at + 4 * order[0]).load(F32, count).shuffle(i - order[0] for i in order)


@routine
def transpose(f: Function) -> None:
    """Transposes a square of 32-bit words, as wide as a vector. Strides are in bytes."""
    source, to, lanes = f.buffer("source"), f.buffer("to"), f.lanes
    rows = [(source + f.size("source_stride") * r).load(I32, lanes) for r in range(lanes)]

    def exchange(distance: int, order: Callable[[int, int], int]) -> None:
        for r in (r for r in range(lanes) if not r & distance):
            a, b = rows[r], rows[r + distance]
            for half in (0, 1):
                rows[r + half * distance] = a.shuffle((order(i, half) for i in range(lanes)), b)

    # The cheapest shuffles stay within 128 bits, or move 128 bits as a whole.
    exchange(1, lambda i, half: i // 4 * 4 + 2 * half + i % 4 // 2 + i % 2 * lanes)
    exchange(2, lambda i, half: i // 4 * 4 + 2 * half + i % 2 + i % 4 // 2 * lanes)
    for distance in (4, 8)[: lanes // 8]:
        exchange(distance, lambda i, half: (i // 4 * 2 + half) * 4 + i % 4)
    for r, row in enumerate(rows):
        (to + f.size("to_stride") * (r // 4 * 4 + (0, 2, 1, 3)[r % 4])).store(row)
