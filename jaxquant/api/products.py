"""The products that are called directly, and not found by the decorator.

`dot_general` has explicit operand, accumulator and output types, as a vendor's matmul has.
`exact_matmul` is the correctly rounded `a @ b + add`.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxquant._util.types import PyTree
from jaxquant.contraction import Contraction
from jaxquant.formats import DataType, Format, Integer, QArray, quantize
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import Multiply, SiteInfo, interpret
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.replace import primitive, x64
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes import family
from jaxquant.schemes.ozaki import ExactScheme
from jaxquant.schemes.quantized import QuantizedScheme

Addends = tuple[jax.Array, ...]

_EXACT = ContractionPrecision.parse("exact")
_STORED = ContractionPrecision.parse("w=stored")
_ACCUMULATORS = (DataType.S32, DataType.F16, DataType.F32, DataType.F64)
_NOT_VALUES = (DataType.BOOLEAN, DataType.E8M0, DataType.S64)


def _is_narrow(x: jax.Array | Prepared) -> bool:
    """Whether an operand is a plain array of integers or of floats under 16 bits."""
    if isinstance(x, Prepared):
        return False
    return x.dtype.itemsize == 1 or not jnp.issubdtype(x.dtype, jnp.inexact)


def _operand(c: Contraction, x: Any, side: int) -> Any:
    """A plain narrow array as a QArray with no scale."""
    if not _is_narrow(x):
        return x
    data_type = DataType.of(x.dtype)
    if data_type in (*_NOT_VALUES, DataType.S32):
        raise TypeError(
            f"An operand cannot be {x.dtype}. Cast it to a float type, or to s8, u8, s4 or u4."
        )
    return quantize(x.astype(jnp.float32), data_type.format(), c.contracted(side))


def _replaced(
    c: Contraction, precision: ContractionPrecision, s32: bool, key: jax.Array | None, *pair: Any
) -> jax.Array:
    """The product as the decorator computes it, with the rhs as the weight."""

    def product(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        common = jnp.promote_types(lhs.dtype, rhs.dtype)
        lhs, rhs = lhs.astype(common), rhs.astype(common)
        return lax.dot_general(lhs, rhs, c.dimension_numbers, preferred_element_type=c.dtype)

    def handler(info: SiteInfo) -> Multiply | None:
        return Replacer(Plan(precision), key=key)(dataclasses.replace(info, source="dot_general"))

    run = partial(interpret, product, pair, {}, handler, weights=(1,))
    if s32 and c.flops:
        calls = (e.params for e in jax.make_jaxpr(run)().eqns if e.primitive is primitive.dot_p)
        scheme = next((params["call"].config.nominal for params in calls), None)
        formats = scheme.formats if type(scheme) is QuantizedScheme else (None, None)
        if not all(format and format.integer for format in formats):
            raise ValueError(
                "An S32 accumulator needs integers on both sides, with scales along the contracted "
                f"axes, but this product is {' by '.join(str(f or 'floats') for f in formats)}. "
                "Use F32."
            )
    return run()


_cached = jax.jit(_replaced, static_argnums=(0, 1, 2))


def _exact_sum(c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array | None:
    """The int32 product of 4 and 8-bit integers, or None if it could wrap."""
    a, b = (max(-int(jnp.iinfo(x.dtype).min), int(jnp.iinfo(x.dtype).max)) for x in (lhs, rhs))
    if a * b * c.k >= 2**31:
        return None
    # Only signed bytes multiply fast, so u8 is moved down by 128. Parts may wrap; the sum cannot.
    y, z = (128 * (x.dtype == jnp.uint8) for x in (lhs, rhs))
    lhs, rhs = ((x.astype(jnp.int32) - s).astype(jnp.int8) for x, s in ((lhs, y), (rhs, z)))
    total = lax.dot_general(lhs, rhs, c.dimension_numbers, preferred_element_type=jnp.int32)
    for side, (x, shift) in enumerate(((lhs, z), (rhs, y))):
        if shift:
            total += shift * c.spread(x.sum(c.contracted(side), jnp.int32, keepdims=True), side)
    return total + y * z * c.k


def _accumulator(data_type: DataType) -> np.dtype | None:
    """The float type of the sum, or None for the operands' own."""
    if data_type is DataType.UNDEF:
        return None
    if data_type not in _ACCUMULATORS:
        names = ", ".join(member.name for member in _ACCUMULATORS)
        raise ValueError(f"The accumulator is one of {names}, not {data_type.name}.")
    return _available(DataType.F32 if data_type is DataType.S32 else data_type)


def _available(data_type: DataType) -> np.dtype:
    if jax.dtypes.canonicalize_dtype(data_type.dtype) != data_type.dtype:
        raise ValueError(f"{data_type.name} needs 64-bit types: turn on jax_enable_x64.")
    return data_type.dtype


def _converted(total: jax.Array, data_type: DataType) -> jax.Array | QArray:
    """Rounds to nearest, ties to even. Integers and narrow floats saturate."""
    if data_type in _NOT_VALUES:
        raise ValueError(f"A product cannot be written as {data_type.name}.")
    if data_type in (DataType.F16, DataType.BF16, DataType.F32, DataType.F64):
        return total.astype(_available(data_type))
    if data_type is DataType.S32 and total.dtype == jnp.int32:
        return total
    total = total.astype(jnp.promote_types(total.dtype, jnp.float32))
    if isinstance(element := data_type.element, Integer):
        return element.encode(total).astype(data_type.dtype)
    q = quantize(total, data_type.format())
    return q if data_type is DataType.F4_E3M0 else q.dequantize().astype(data_type.dtype)


def dot_general(
    lhs: ArrayLike | QArray,
    rhs: ArrayLike | QArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: str | Format | ContractionPrecision | None = None,
    *,
    accumulator: DataType | DTypeLike | None = None,
    output: Format | str | DataType | DTypeLike | None = None,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array | QArray:
    """`lax.dot_general` for quantized operands and results.

    Args:
        lhs: A `QArray`, or an array of a float type or of 4 or 8-bit integers.
        rhs: The same. It is the weight, in a precision such as "w=int4/128,a=int8".
        dimension_numbers: As for `lax.dot_general`.
        precision: How to compute the product. By default nothing is rounded. A `QArray` is
            always used in the format that it has.
        accumulator: S32 (for integers), F16, F32 or F64: the type that the sum is rounded to
            before it becomes the output.
        output: A format or its name gives a `QArray` with blocks along the last axis. A
            `DataType` or dtype gives a plain array; F4_E3M0, which JAX lacks, a `QArray`.
        scale: The output's static scales, as for `quantize`. By default they are fitted.
        offset: The output's static zero points.
        key: A JAX random key, which a precision with +stochastic needs.

    Example:
        >>> x = quantize(jnp.array([[1.0, 2.0]]), "mxfp8")
        >>> w = quantize(jnp.array([[3.0], [4.0]]), "mxfp8", axis=0)
        >>> y = dot_general(x, w, (((1,), (0,)), ((), ())), output="mxfp8")
        >>> y.dequantize().tolist(), float(y.scale[0, 0])
        ([[11.0]], 0.03125)
    """
    to_format = isinstance(output, Format | str)
    if not to_format and (scale is not None or offset is not None):
        raise ValueError("scale and offset are the output's: name its format, as in 's8/tensor'.")
    data_type = DataType.UNDEF if to_format or output is None else DataType.of(output)  # type: ignore[arg-type]
    asked = _STORED if precision is None else ContractionPrecision.parse(precision)
    if asked.random != (key is not None):
        raise TypeError(
            "Stochastic rounding takes both a precision with +stochastic and key=, a new "
            f"jax.random.key on each call, but got precision={precision} and "
            f"{'no' if key is None else 'a'} key."
        )
    if family(asked).emulates:
        x64.check_arguments((lhs, rhs))
    given = [x if isinstance(x, Prepared) else jnp.asarray(x) for x in (lhs, rhs)]
    try:
        dims: Any = tuple(tuple(tuple(map(int, a)) for a in pair) for pair in dimension_numbers)
    except TypeError:
        raise TypeError(
            "dimension_numbers is ((lhs contracted, rhs contracted), (lhs batch, rhs batch)), as "
            f"(((1,), (0,)), ((), ())) is for two matrices, but got {dimension_numbers!r}."
        ) from None
    shapes = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in given]
    jax.eval_shape(lambda a, b: lax.dot_general(a, b, dims), *shapes)  # Raises JAX's own errors.
    c = Contraction(given[0].shape, given[1].shape, dims, jnp.dtype(jnp.float32))

    operands = [_operand(c, x, side) for side, x in enumerate(given)]
    summed = DataType.UNDEF if accumulator is None else DataType.of(accumulator)
    dtype, s32 = _accumulator(summed), summed is DataType.S32

    stored = any(isinstance(x, QArray) for x in operands)
    rounds = stored if precision is None else family(asked).rounds
    if rounds and any(x.dtype.kind == "c" for x in operands):
        raise TypeError("Complex operands cannot be quantized. Only Ozaki serves them.")
    if rounds and all(isinstance(x, QArray) and x.balance is not None for x in operands):
        # Only one smoothing can hold, and the other side must not be rounded again under it.
        operands[0], asked = operands[0].dequantize(), _STORED

    integers = all(_is_narrow(x) and jnp.issubdtype(x.dtype, jnp.integer) for x in given)
    if integers and precision is None and (dtype is None or s32):
        total = _exact_sum(c, *given)  # type: ignore[arg-type]
        if total is None:
            raise ValueError(f"A sum of {c.k} such terms could overflow S32. Use F32 or F64.")
    else:
        common = jnp.promote_types(operands[0].dtype, operands[1].dtype)
        wide = jnp.promote_types(common, jnp.promote_types(dtype or common, jnp.float32))
        wide = jnp.promote_types(wide, _available(data_type)) if data_type is DataType.F64 else wide
        run = _cached
        if asked.product:  # What it reads from its closure may have changed since the last call.
            run = jax.jit(partial(_replaced), static_argnums=(0, 1, 2))
        total = run(dataclasses.replace(c, dtype=wide), asked, s32, key, *operands)
        total = total.astype(dtype or (common if output is None else wide))
    if to_format:
        total = total if jnp.issubdtype(total.dtype, jnp.inexact) else total.astype(jnp.float32)
        return quantize(total, Format.parse(output), scale=scale, offset=offset)
    return total if data_type is DataType.UNDEF else _converted(total, data_type)


def _matmul(a: jax.Array, b: jax.Array, dtype: np.dtype, addends: Addends = ()) -> jax.Array:
    """Unlike `jnp.matmul`, this never transposes its result, so addends line up with it."""
    batch: tuple[int, ...] = ()
    if a.ndim > 1 and b.ndim > 2:
        shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (jnp.broadcast_to(x, shape + x.shape[-2:]) for x in (a, b))
        batch = tuple(range(len(shape)))
    dims = (((a.ndim - 1,), (max(b.ndim - 2, 0),)), (batch, batch))
    if a.shape[-1] == 0:  # An empty product is skipped, and its addends would be too.
        a = jnp.zeros((*a.shape[:-1], 1), a.dtype)
        b = jnp.zeros([1 if i == dims[0][1][0] else n for i, n in enumerate(b.shape)], b.dtype)
    adding = ExactScheme(adds=True) if addends else None
    config = primitive.SiteConfig(_EXACT, (_EXACT, _EXACT), adapted=adding)
    product = partial(lax.dot_general, dimension_numbers=dims, preferred_element_type=dtype)
    return primitive.replacing(product, (a, b), config, static=addends or None)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _words(
    dtype: np.dtype, count: int, a: jax.Array, b: jax.Array, addends: Addends
) -> list[jax.Array]:
    high = _matmul(a, b, dtype, addends)
    if count == 1:
        return [high]
    low = _matmul(a, b, dtype, (*addends, -high))
    return [high, jnp.where(jnp.isfinite(high), low, jnp.zeros_like(low))]


@_words.defjvp
def _words_jvp(dtype: np.dtype, count: int, primals: PyTree, tangents: PyTree) -> PyTree:
    def total(a: jax.Array, b: jax.Array, addends: Addends) -> jax.Array:
        return sum((x.astype(dtype) for x in addends), _matmul(a, b, dtype))

    words = _words(dtype, count, *primals)
    return words, [jax.jvp(total, primals, tangents)[1], *map(jnp.zeros_like, words[1:])]


@partial(jax.jit, static_argnums=0)
def _exact_matmul(words: int, a: jax.Array, b: jax.Array, *addends: jax.Array) -> list[jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        shape, dtype = jax.eval_shape(jnp.matmul, a, b).shape, jnp.result_type(a, b, *addends)
    if dtype.kind == "c" and not (jnp.iscomplexobj(a) or jnp.iscomplexobj(b)):
        a = lax.complex(a, jnp.zeros_like(a))
    try:
        addends = tuple(jnp.broadcast_to(x, shape) for x in addends)
    except ValueError:
        raise ValueError(
            f"exact_matmul's add has shape {addends[0].shape}, which does not broadcast to the "
            f"shape of a @ b, {shape}."
        ) from None
    return _words(dtype, words, a, b, addends)


def exact_matmul(a: ArrayLike, b: ArrayLike, add: ArrayLike | None = None, words: int = 1) -> Any:
    """`a @ b + add`, with each entry the exact sum, rounded once to nearest even.

    The bits are the same on any device and mesh, and for any order of the terms. Derivatives are
    those of `a @ b + add`, with exact products.

    Args:
        a: Floats or complex numbers, shaped as for `jnp.matmul`.
        b: The same.
        add: Broadcasts to the shape of `a @ b`.
        words: With 2, returns `(hi, lo)`, where `lo` is the exact sum minus `hi`, rounded once.
            `lo` is 0 where `hi` is not finite.

    Example:
        >>> a, ones = jnp.array([1e30, 1.0, -1e30]), jnp.ones(3)
        >>> float(exact_matmul(a, ones))
        1.0
        >>> [float(word) for word in exact_matmul(a, ones, add=2.0**-40, words=2)] == [1, 2**-40]
        True
    """
    if words not in (1, 2):
        raise ValueError(f"exact_matmul gives 1 word, or 2 as (hi, lo), but got words={words!r}.")
    given = {"a": a, "b": b} | ({} if add is None else {"add": add})
    x64.check_arguments(given)
    arrays = [jnp.asarray(float(x) if type(x) is int else x) for x in given.values()]
    for name, x in zip(given, arrays, strict=True):
        if not jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype.itemsize == 1:
            raise TypeError(
                f"exact_matmul takes floats of 16 bits or more, or complex numbers, but {name} is "
                f"{x.dtype}. Cast it to a float type that holds its values."
            )
    result = _exact_matmul(words, *arrays)
    return result[0] if words == 1 else tuple(result)
