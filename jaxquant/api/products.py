"""`dot_general` with explicit operand, accumulator and output types, as in a vendor's matmul."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxquant.contraction import Contraction
from jaxquant.formats import DataType, Format, Integer, QArray, quantize
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import Product, interpret
from jaxquant.plan import Plan, Spec
from jaxquant.precision import NATIVE, ContractionPrecision
from jaxquant.replace import primitive, x64
from jaxquant.replace.policy import in_own_formats
from jaxquant.replace.primitive import SiteConfig
from jaxquant.schemes import family
from jaxquant.schemes.quantized import QuantizedScheme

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


def _as_matrix(c: Contraction, x: jax.Array | Prepared, side: int) -> Prepared | None:
    """A prepared operand as (batch, rows, K), if it was prepared along the contracted axes."""
    if not isinstance(x, Prepared):
        return None
    if isinstance(x, QArray) and any(len(block) > 2 for block in x.format.blocks.values()):
        return None
    stored = c.matrix_shape(side)
    wanted = Layout.identity(x.shape).transpose(c.order(side)).reshape(stored)
    aligned = x.layout.reshape(stored) == wanted and x.layout.storage_shape[-1] == c.k
    return x.regroup(stored) if aligned else None


def _config(c: Contraction, operands: Sequence[Any], precision: Spec | None) -> SiteConfig:
    """The site's config: `precision` with the rhs as the weight, or by default no new rounding."""
    forward = ContractionPrecision.parse(NATIVE if precision is None else precision)
    stored = [x if isinstance(x, QArray) else None for x in operands]
    if precision is None:
        lhs, rhs = (jax.eval_shape(partial(_as_matrix, c, side=s), stored[s]) for s in (0, 1))
        if lhs and rhs:  # Under unlike transforms, only the rhs is read as codes.
            alike = lhs.rotated == rhs.rotated and lhs.balance is None and rhs.balance is None
            lhs = lhs if alike else None
        stored = [lhs, rhs]
    if any(stored) and (precision is None or family(forward).rounds):
        forward, weights = in_own_formats(forward, stored, (False, True))
        return SiteConfig(forward, weights=weights)
    backward = forward if family(forward).emulates else NATIVE
    return SiteConfig(forward, (backward, backward), (False, True))


def _replaced(
    c: Contraction, config: SiteConfig, key: jax.Array | None, *operands: Any
) -> jax.Array:
    scheme = config.scheme(jax.default_backend())
    matrices = [_as_matrix(c, x, side) for side, x in enumerate(operands)]
    prepared = [x if scheme and scheme.accepts(x, s) else None for s, x in enumerate(matrices)]
    if isinstance(scheme, QuantizedScheme):  # Codes that cannot be read are not rounded again.
        sides = zip(operands, prepared, scheme.formats, strict=True)
        formats: Any = tuple(None if isinstance(x, QArray) and not p else f for x, p, f in sides)
        scheme = dataclasses.replace(scheme, formats=formats)
        config = dataclasses.replace(config, adapted=scheme) if any(formats) else SiteConfig(NATIVE)
    key = None if key is None else jax.random.bits(key, (2,), jnp.uint32)
    common = jnp.promote_types(operands[0].dtype, operands[1].dtype)
    arrays = [(x.dequantize() if isinstance(x, Prepared) else x).astype(common) for x in operands]
    dims = c.dimension_numbers
    product = partial(lax.dot_general, dimension_numbers=dims, preferred_element_type=c.dtype)
    if config.forward.differentiated:
        return interpret(product, arrays, {}, lambda _: partial(_inline, config), weights=())
    return primitive.replacing(product, arrays, config, prepared=prepared, key=key)


def _inline(config: SiteConfig, product: Product) -> jax.Array:
    return primitive.inline(*primitive.describe(product, config))


_cached = jax.jit(_replaced, static_argnums=(0, 1))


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


def _accumulator(
    given: DataType | DTypeLike | None, precision: ContractionPrecision
) -> np.dtype | None:
    """The float type of the sum, or None for the operands' own."""
    if given is None or DataType.of(given) is DataType.UNDEF:
        return None
    accumulator = DataType.of(given)
    if accumulator not in _ACCUMULATORS:
        names = ", ".join(member.name for member in _ACCUMULATORS)
        raise ValueError(f"The accumulator is one of {names}, not {accumulator.name}.")
    if accumulator is not DataType.S32:
        return _available(accumulator)
    if not all(format and format.integer for format in precision.formats):
        raise ValueError(
            f"An S32 accumulator needs integers on both sides, with scales along the contracted "
            f"axes, but this product is {precision}. Use F32."
        )
    return jnp.dtype(jnp.float32)


def _available(data_type: DataType) -> np.dtype:
    if jax.dtypes.canonicalize_dtype(data_type.dtype) != data_type.dtype:
        raise ValueError(f"{data_type.name} needs 64-bit types: turn on jax_enable_x64.")
    return data_type.dtype


def _converted(total: jax.Array, data_type: DataType) -> jax.Array | QArray:
    """Converts to the output type, ties to even. Integers and narrow floats saturate."""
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
    asked = ContractionPrecision.parse(NATIVE if precision is None else precision)
    Plan(asked)  # Refuses a spec that only a backward pass can take.
    if asked.random != (key is not None):
        raise TypeError(
            "Stochastic rounding takes both a precision with +stochastic and key=, a new "
            f"jax.random.key on each call, but got {asked} and {'no' if key is None else 'a'} key."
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
    config = _config(c, operands, precision)
    dtype = _accumulator(accumulator, config.forward)
    asks_s32 = accumulator is not None and DataType.of(accumulator) is DataType.S32

    if family(config.forward).rounds and any(x.dtype.kind == "c" for x in operands):
        raise TypeError("Complex operands cannot be quantized. Only Ozaki serves them.")

    integers = all(_is_narrow(x) and jnp.issubdtype(x.dtype, jnp.integer) for x in given)
    if integers and precision is None and (dtype is None or asks_s32):
        total = _exact_sum(c, *given)  # type: ignore[arg-type]
        if total is None:
            raise ValueError(f"A sum of {c.k} such terms could overflow S32. Use F32 or F64.")
    else:
        common = jnp.promote_types(operands[0].dtype, operands[1].dtype)
        wide = jnp.promote_types(common, jnp.promote_types(dtype or common, jnp.float32))
        wide = jnp.promote_types(wide, _available(data_type)) if data_type is DataType.F64 else wide
        run = _cached
        if asked.product:  # What it reads from its closure may have changed since the last call.
            run = jax.jit(partial(_replaced), static_argnums=(0, 1))
        total = run(dataclasses.replace(c, dtype=wide), config, key, *operands)
        total = total.astype(dtype or (common if output is None else wide))
    if to_format:
        total = total if jnp.issubdtype(total.dtype, jnp.inexact) else total.astype(jnp.float32)
        return quantize(total, Format.parse(output), scale=scale, offset=offset)
    return total if data_type is DataType.UNDEF else _converted(total, data_type)
