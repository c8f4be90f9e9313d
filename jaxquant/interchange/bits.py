"""`formats.packing` in NumPy, so that reading a file compiles nothing and touches no device.

>>> pack(np.uint8([[1, 14, 7]]), 4).tolist(), unpack(np.uint8([[225, 7]]), 4, 3).tolist()
([[225, 7]], [[1, 14, 7]])
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxquant.formats.packing import packed_length

T = TypeVar("T")
# Entries that are unpacked at a time.
_CHUNK = 2**20


def _mask(bits: int, lane: int) -> np.uint64:
    """The low `bits` bits of every `2 * lane` bits."""
    return np.uint64(sum((2**bits - 1) << start for start in range(0, 64, 2 * lane)))


def _groups(x: np.ndarray, size: int) -> np.ndarray:
    extra = -x.shape[-1] % size
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else np.ascontiguousarray(x)
    return x.view(np.uint8).reshape(*x.shape[:-1], x.shape[-1] // size, size)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """The low `bits` bits of each byte, as a little-endian stream along the last axis."""
    words = _groups(codes, 8).view("<u8")
    # The gaps between codes are squeezed out within pairs of bytes, then fours, then eights.
    for count in (1, 2, 4):
        mask = _mask(count * bits, 8 * count)
        words = (words & mask) | ((words >> 8 * count) & mask) << count * bits
    stream = words.view(np.uint8)[..., :bits].reshape(*codes.shape[:-1], words.shape[-2] * bits)
    return stream[..., : packed_length(codes.shape[-1], bits)]


def unpack(stream: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes of a stream of bytes, unsigned."""
    if bits == 8:
        return stream.view(np.uint8)[..., :count]
    groups = _groups(stream, bits)
    words = np.zeros((*groups.shape[:-1], 1), "<u8")
    words.view(np.uint8)[..., :bits] = groups
    for held in (4, 2, 1):
        mask = _mask(held * bits, 8 * held)
        words = (words & mask) | ((words >> held * bits) & mask) << 8 * held
    return words.view(np.uint8).reshape(*stream.shape[:-1], 8 * words.shape[-2])[..., :count]


def toggle_sign(stream: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Converts `count` packed codes between offset binary and two's complement, either way."""
    signs = pack(np.full(count, 1 << (bits - 1), np.uint8), bits)
    return stream[..., : len(signs)] ^ signs


def by_rows(convert: Callable[[slice], T], rows: int, k: int) -> T:
    """Joins the arrays that `convert` makes of slices of rows, so that temporaries stay small."""
    step = max(8, _CHUNK // max(k, 1) // 8 * 8)
    for start in range(0, max(rows, 1), step):
        parts, tree = jax.tree.flatten(convert(slice(start, min(start + step, rows))))
        if not start:
            wholes = [np.empty((rows, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + step] = part
    return jax.tree.unflatten(tree, wholes)


def gathered(stream: np.ndarray, bits: int, order: np.ndarray) -> np.ndarray:
    """Packed rows with their columns taken in this order."""

    def convert(rows: slice) -> np.ndarray:
        return pack(unpack(stream[rows], bits, len(order))[:, order], bits)

    return by_rows(convert, len(stream), len(order))
