"""One call of every kernel on random data, for checking, timing and compiling it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import Step
from jaxquant.multiword import Code, Moduli, Recipe, Scale, Slices
from jaxquant.multiword.limbs import LIMB_BITS

_FP8 = jnp.float8_e4m3fn
# Hopper truncates sums of fp8 products to about 14 bits, in runs of at most 16 instructions.
# That is 16 · 2**-13 for each of the two results compared.
_FP8_SUM_ERROR = 2.0**-8


@dataclasses.dataclass(frozen=True)
class Random:
    """An array still to be drawn: any bytes, normal floats, scales in [1, 2), or a constant."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    values: Literal["codes", "scales"] | float = "codes"

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        if isinstance(self.values, float):
            return np.full(self.shape, self.values, self.dtype)
        if self.values == "scales":
            return rng.uniform(1, 2, self.shape).astype(self.dtype)
        if jnp.issubdtype(self.dtype, jnp.integer):
            return rng.integers(0, 256, self.shape, np.uint8).view(self.dtype)
        return rng.standard_normal(self.shape).clip(-7, 7).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A backend call.

    Attributes:
        name: What it does, in a few words.
        call: The backend's method.
        contraction: Its first argument.
        arguments: The others, with a `Random` in place of each array.
        products: How many products of that shape it makes.
        tolerance: How far backends may differ, relative to each entry of the result and to the
            largest. Both are 0 where they must give the same bits.
        recipe: If given, `call` is a method of the backend's Ozaki passes.
    """

    name: str
    call: str
    contraction: Contraction
    arguments: tuple[Any, ...]
    products: int = 0
    tolerance: tuple[float, float] = (0, 0)
    recipe: Recipe | None = None

    @property
    def inputs(self) -> list[Random]:
        return [x for x in jax.tree.leaves(self.arguments) if isinstance(x, Random)]

    def on(self, backend: Any) -> Callable[..., Any]:
        """The call as a function of arrays like `inputs`. Trace it with 64-bit types enabled."""

        def run(*arrays: jax.Array) -> Any:
            rest = iter(arrays)
            filled = jax.tree.map(
                lambda x: next(rest) if isinstance(x, Random) else x, self.arguments
            )
            if self.recipe:
                return getattr(backend.ozaki(self.contraction, self.recipe), self.call)(*filled)
            return getattr(backend, self.call)(self.contraction, *filled)

        return run


def _matrices(m: int, n: int, k: int, dtype: DTypeLike) -> Contraction:
    return Contraction((1, m, k), (1, n, k), (((2,), (2,)), ((0,), (0,))), np.dtype(dtype))


def _operands(c: Contraction, dtype: DTypeLike, *planes: int) -> list[Random]:
    return [Random((*planes, *c.shape(side)), dtype) for side in (0, 1)]


def _scales(c: Contraction, side: int, blocks: int = 1) -> Random:
    return Random((*c.shape(side)[:2], blocks), jnp.float32, "scales")


def _steps(c: Contraction) -> list[Step]:
    fine = _scales(c, 0), _scales(c, 1)
    return [Step(x, Random(x.shape, x.dtype, 0.25)) for x in fine]  # type: ignore[arg-type]


def workloads(m: int, n: int, k: int, float64: bool) -> Iterator[Workload]:
    """Every kernel, at about this size. K must be a multiple of 128."""
    c = _matrices(m, n, k, jnp.bfloat16)
    x = Random(c.lhs_shape, jnp.bfloat16)
    yield Workload("quantize to int8", "quantize_rows", c, (x, 0, 127, jnp.int8))
    # A division's last bit may differ between compilers, and tip a tie to the next code.
    yield Workload("quantize to fp8", "quantize_rows", c, (x, 0, 448.0, _FP8), 0, (1 / 8, 1e-5))
    yield Workload("int8 product", "dot", c, (*_operands(c, jnp.int8),), 1)
    for rows in (m, 3):
        c = _matrices(rows, n, k, jnp.bfloat16)
        arguments = *_operands(c, jnp.int8), *_steps(c)
        yield Workload(f"int8 scaled, {rows} rows", "scaled_dot", c, arguments, 1)
    yield from _rounded_sums(m, n, k)
    yield from _ozaki(_matrices(m, n, k, jnp.float32), Moduli(8), Slices(4, k))
    if float64:
        yield from _ozaki(_matrices(m, n, k, jnp.float64), Moduli(15), Slices(8, k))


def _rounded_sums(m: int, n: int, k: int) -> Iterator[Workload]:
    c = _matrices(m, n, k, jnp.float32)
    # Each of K roundings is at most 2**-24 of a partial sum, which is about as large as a result.
    single, fp8 = (0, k * 2.0**-24), (0, _FP8_SUM_ERROR)
    yield Workload("fp8 scaled", "scaled_dot", c, (*_operands(c, _FP8), *_steps(c)), 1, fp8)
    for name, dtype, block, tolerance in ("int8", jnp.int8, 128, single), ("fp8", _FP8, 32, fp8):
        arguments = *_operands(c, dtype), _scales(c, 0, k // block), _scales(c, 1, k // block)
        yield Workload(
            f"{name} in blocks of {block}", "block_scaled_dot", c, arguments, 1, tolerance
        )
    weights = Random((1, n, k // 2), jnp.uint8)
    for dtype, rows in (jnp.int8, 1), (jnp.bfloat16, 16):
        c = _matrices(rows, n, k, jnp.float32)
        scales = _scales(c, 0) if dtype == jnp.int8 else None, _scales(c, 1, k // 128)
        name = f"int4 weights, {rows} {jnp.dtype(dtype)} rows"
        yield Workload(
            name, "packed_dot", c, (Random(c.lhs_shape, dtype), weights, *scales), 1, single
        )


def _ozaki(c: Contraction, *codes: Code) -> Iterator[Workload]:
    def scale(side: int, size: float) -> Any:
        shape = *c.shape(side)[:2], 1
        return Scale(Random(shape, c.dtype, size), Random(shape, c.dtype, 1.0))  # type: ignore[arg-type]

    for code in codes:
        name = f"Ozaki {'I' if isinstance(code, Slices) else 'II'} {c.dtype}"
        # Entries are below 7, so this takes them to just under the top limb's bound.
        size = 2.0 ** ((code.bits - 1) % LIMB_BITS - 2)
        words = [Random(c.lhs_shape, c.dtype)]
        recipe = Recipe(code, c.k, 0, False, False, c.dtype == np.float64)
        work = functools.partial(Workload, contraction=c, recipe=recipe)
        yield work(f"{name} split", "planes", arguments=(words, scale(0, size), 0))
        planes = tuple(_operands(c, jnp.int8, code.count))
        yield work(f"{name} multiply", "multiply", arguments=planes, products=code.products)
        digits = Random((code.digits, *c.out_shape), jnp.int8)
        yield work(f"{name} join", "words", arguments=(digits, scale(0, 0.5), scale(1, 0.25)))
