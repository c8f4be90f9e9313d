"""Exact products in Python integers, and the data that Ozaki is measured and tested on."""

import math
from typing import Any

import numpy as np

# Every float64 is a whole multiple of 2**-1074.
_SHIFT = 1074


def _whole(x: float) -> int:
    numerator, denominator = x.as_integer_ratio()
    return (numerator << _SHIFT) // denominator


def _integers(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The real and imaginary parts of a finite array, times 2**1074."""
    x = np.asarray(x).astype(np.complex128)
    whole = np.vectorize(_whole, otypes=[object])
    return whole(x.real), whole(x.imag)


def _modulus(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    if not imaginary.any():
        return abs(real)
    return np.vectorize(math.isqrt, otypes=[object])(real * real + imaginary * imaginary)


def _ratio(error: int, size: int) -> float:
    if error.bit_length() > size.bit_length() + 1000 or (error and not size):
        return math.inf
    return error / size if error else 0.0


class Exact:
    """The exact product of two finite matrices, or stacks of them."""

    def __init__(self, lhs: Any, rhs: Any) -> None:
        (a, b), (c, d) = _integers(lhs), _integers(rhs)
        self._real, self._imaginary = a @ c - b @ d, a @ d + b @ c
        self._magnitude = _modulus(a, b) @ _modulus(c, d)

    def error(self, result: Any) -> np.ndarray:
        """`|result − exact| / (|A||B|)` for each entry, and infinite where it is not finite."""
        result = np.asarray(result).astype(np.complex128)
        finite = np.isfinite(result)
        real, imaginary = (x << _SHIFT for x in _integers(np.where(finite, result, 0)))
        errors = _modulus(real - self._real, imaginary - self._imaginary)
        return np.where(finite, np.vectorize(_ratio)(errors, self._magnitude), np.inf)


def sample(rng: np.random.Generator, kind: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Draws "normal" or "uniform" entries, or for a number φ, `(uniform − ½)·exp(φ·normal)`."""

    def part() -> np.ndarray:
        if kind == "normal":
            return rng.normal(size=shape)
        spread = 2 if kind == "uniform" else np.exp(kind * rng.normal(size=shape))
        return (rng.random(shape) - 0.5) * spread

    return (part() + 1j * part() if np.dtype(dtype).kind == "c" else part()).astype(dtype)
