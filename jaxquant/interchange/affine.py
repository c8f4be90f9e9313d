"""The form that ONNX and oneDNN share: `scale · (code − zero point)`, in a standard type."""

import dataclasses
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats import Float, Integer, QArray
from jaxquant.formats.scales import scale_type_of
from jaxquant.interchange.tensors import Axes, Blocked, Tensor, codes_of, common_block

# The NumPy type whose bits are the codes of each element.
DTYPES: dict[Integer | Float, DTypeLike] = {
    **{Integer(n): getattr(jnp, f"int{n}") for n in (2, 4, 8, 16, 32)},
    **{Integer(n, signed=False): getattr(jnp, f"uint{n}") for n in (2, 4, 8, 16)},
    Float(2, 1): jnp.float4_e2m1fn,
    Float(4, 3): jnp.float8_e4m3fn,
    Float(5, 2): jnp.float8_e5m2,
    Float(4, 3, "fnuz"): jnp.float8_e4m3fnuz,
    Float(5, 2, "fnuz"): jnp.float8_e5m2fnuz,
}
ELEMENTS = {np.dtype(dtype): element for element, dtype in DTYPES.items()}
# Few tools take these, so they are read but never written.
ELEMENTS |= {np.dtype("float6_e2m3fn"): Float(2, 3), np.dtype("float6_e3m2fn"): Float(3, 2)}


def _integers(
    tensor: Tensor, codes: np.ndarray, types: Sequence[Integer], typed_zero: bool
) -> tuple[Tensor, np.ndarray]:
    integer, scale = tensor.scalar, tensor.scale
    assert isinstance(integer, Integer)
    offset = tensor.offset or Blocked.of(0, (None,) * codes.ndim, codes.shape)
    zero, bounds = offset.values.astype(np.int64), np.array(integer.code_range)
    bounds[0] -= integer.narrow
    if integer.shift % 1:  # Half-integer levels become odd integers at half the scale.
        codes, bounds = 2 * codes.astype(np.int64) + 1, 2 * bounds + 1
        zero = 2 * zero + 1 - int(2 * integer.shift)
        scale = Blocked(np.asarray(scale.values.astype(np.float32) / np.float32(2)), scale.block)
    else:
        zero = zero - int(integer.shift)
    held = np.concatenate([bounds, zero.ravel()]) if typed_zero else bounds
    for element in sorted(types, key=lambda t: (t.bits, t.signed != integer.signed)):
        if element.code_range[0] <= held.min() and held.max() <= element.code_range[1]:
            kept = Blocked(np.asarray(zero), offset.block) if tensor.offset or zero.any() else None
            tensor = dataclasses.replace(tensor, element=element, scale=scale, offset=kept)
            return tensor, codes.astype(element.dtype)
    raise ValueError(f"no integer type holds its codes, from {held.min()} to {held.max()}.")


def _floats(tensor: Tensor, codes: np.ndarray, types: Sequence[Float]) -> tuple[Tensor, np.ndarray]:
    own = tensor.scalar
    if own in types:
        return tensor, codes
    if own.bits <= 8:
        levels = np.asarray(own.decode(jnp.arange(2**own.bits, dtype=jnp.uint8), jnp.float32))
        for element in (element for element in types if element in DTYPES):
            table = levels.astype(DTYPES[element])
            if np.array_equal(table.astype(np.float32), levels, equal_nan=True):
                return dataclasses.replace(tensor, element=element), table.view(np.uint8)[codes]
    raise ValueError("no float type of 8 bits or fewer holds its levels. Export it as floats.")


def standardized(
    q: QArray, types: Collection[Integer | Float], typed_zero: bool
) -> tuple[Tensor, np.ndarray]:
    """Converts `q` to a `Tensor` and codes, in the smallest of `types` that holds them exactly.

    With `typed_zero`, the zero point must fit in the codes' type too.
    """
    tensor = Tensor.of(q)
    if tensor.has_float_offset:
        raise ValueError("it has a float offset. Use a zero point, as uint4 and uint8 do.")
    tensor = dataclasses.replace(tensor, element=tensor.scalar).flattened()
    if isinstance(tensor.element, Float):
        return _floats(tensor, codes_of(q), [t for t in types if isinstance(t, Float)])
    return _integers(tensor, codes_of(q), [t for t in types if isinstance(t, Integer)], typed_zero)


def onnx_sharing(tensor: Tensor) -> tuple[tuple[int | None, ...], dict[str, int]]:
    """The block that ONNX needs for the scales, and DequantizeLinear's attributes for it."""
    block = common_block(tensor.scale, tensor.offset)
    varying = [axis for axis, size in enumerate(block) if size]
    if not varying:
        return block, {}
    if [block[axis] for axis in varying] == [1]:
        return block, {"axis": varying[0]}
    # ONNX blocks one axis, and has a scale for each entry of the others.
    sizes = [size or n for size, n in zip(block, tensor.shape, strict=True)]
    axis = max(range(len(sizes)), key=lambda a: (sizes[a], a in tensor.contracted))
    finer = tuple(block[a] if a == axis else 1 for a in range(len(block)))
    return finer, {"axis": axis, "block_size": sizes[axis]}


def to_qarray(
    codes: np.ndarray,
    element: Integer | Float,
    scale: Blocked,
    zero: Blocked | None,
    contract: Axes,
    dtype: DTypeLike = jnp.float32,
) -> QArray:
    """The array `scale · (codes − zero)`. Floats' codes are bit patterns."""
    shape, values = codes.shape, scale.values.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError(
            f"its scales must be finite, but one is {values[~np.isfinite(values)][0]}."
        )
    if zero:
        points = zero.values.astype(np.float64)
        whole = (points == np.rint(points)).all()
        points = points.clip(-(2**40), 2**40).astype(np.int64) if whole else points.astype("f4")
        unsigned = isinstance(element, Integer) and not element.signed
        zero = Blocked(np.asarray(points), zero.block) if unsigned or points.any() else None
    if zero and isinstance(element, Float):
        raise ValueError("its codes are floats, whose zero point must be 0.")
    if (values < 0).any():
        # ONNX Runtime's block quantizer makes half of its scales negative. Ours never are, so
        # the codes of those blocks are mirrored, with their zero points.
        negative = Blocked(values < 0, scale.block)
        mirrored = negative.refined((1,) * codes.ndim, shape)
        if isinstance(element, Float):
            flips = mirrored & ((codes != 0) | (element.specials != "fnuz"))
            codes = np.where(flips, codes ^ np.uint8(1 << (element.bits - 1)), codes)
        else:
            total, block = sum(element.code_range), common_block(scale, zero)
            codes = np.where(mirrored, total - codes, codes)
            old = zero.refined(block, shape) if zero else 0
            zero = Blocked(np.where(negative.refined(block, shape), total - old, old), block)
    stored = scale_type_of(scale.values.dtype)
    scale = Blocked(np.asarray(np.abs(values)), scale.block)
    if zero and zero.values.dtype.kind == "f":
        block = common_block(scale, zero)
        offset = -zero.refined(block, shape) * scale.refined(block, shape)
        zero = Blocked(np.asarray(offset, np.float32), block)
    # Signed codes that avoid the lowest one are our `intN`, which plans name and kernels serve.
    symmetric = isinstance(element, Integer) and element.signed and not zero and element.bits <= 16
    if symmetric and codes.size and codes.min() > -(2 ** (element.bits - 1)):
        element = Integer(element.bits, narrow=True)
    return Tensor(shape, element, scale, zero, scale_type=stored).with_codes(codes, contract, dtype)


def plain_codes(array: np.ndarray) -> tuple[np.ndarray, Integer | Float]:
    """The codes of an int4, float8 or similar array as plain integers, and their element."""
    element = ELEMENTS.get(array.dtype)
    if element is None:
        names = ", ".join(dtype.name for dtype in ELEMENTS)
        raise ValueError(f"its codes are of type {array.dtype}, and not one of {names}.")
    floats = isinstance(element, Float)
    return (array.view(np.uint8) if floats else array.astype(element.dtype)), element
