"""oneDNN's masks, groups, scales and zero points: `x = scale · (code − zero point)`.

Bit `d` of a mask is set if the parameter varies along logical dimension `d`. Groups are block
sizes for the last two dimensions.
"""

import dataclasses
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._util.warnings import explained
from jaxquant.formats import DataType, Float, Integer, QArray
from jaxquant.formats.blocks import counts
from jaxquant.formats.scales import FLOAT_TYPES
from jaxquant.interchange import affine, bits
from jaxquant.interchange.tensors import Axes, Blocked, Shape

__all__ = ["Memory", "Parameter", "from_qarray"]

_NAMES = ("S4", "U4", "S8", "U8", "S32", "F4_E2M1", "F4_E3M0", "F8_E4M3", "F8_E5M2")
_TYPES: dict[Any, DataType] = {DataType[name].element: DataType[name] for name in _NAMES}
_PLAIN = {t.element: t for t in (DataType.F16, DataType.BF16, DataType.F32)}


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """Scales or zero points, with the arguments of `set_scales` or `set_zero_points`.

    Attributes:
        values: In row-major order; flat, or with one axis for each of the tensor's.
        mask: Bit `d` is set if they vary along dimension `d`.
        groups: Empty, or the block sizes of the last two dimensions.
    """

    values: np.ndarray
    mask: int = 0
    groups: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if np.ndim(self.groups) != 1:
            raise TypeError(f"groups holds two sizes, as in (64, 1), but got {self.groups!r}.")
        object.__setattr__(self, "values", np.asarray(self.values))
        object.__setattr__(self, "mask", operator.index(self.mask))
        object.__setattr__(self, "groups", tuple(map(operator.index, self.groups)))

    @property
    def data_type(self) -> DataType:
        """The type of the values."""
        return DataType.of(self.values.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """A quantized tensor in its logical dimensions.

    Attributes:
        codes: One to an entry: integers as they are, and floats as bit patterns or in their type.
        data_type: The type of the codes.
        scales: None means 1.
        zero_points: None means 0.

    Example:
        >>> by_column = Parameter([0.5, 2.0], mask=0b10)
        >>> memory = Memory(np.array([[1, 2], [3, 4]]), DataType.U4, by_column, Parameter(1))
        >>> memory.to_qarray().dequantize().tolist()
        [[0.0, 2.0], [1.0, 6.0]]
        >>> memory.tobytes().hex()
        '2143'
    """

    codes: np.ndarray
    data_type: DataType
    scales: Parameter | None = None
    zero_points: Parameter | None = None

    def __post_init__(self) -> None:
        for name in ("scales", "zero_points"):
            if not isinstance(given := getattr(self, name), Parameter | None):
                raise TypeError(
                    f"Memory's {name} must be a Parameter, not {type(given).__name__}. Pass "
                    "Parameter(values, mask, groups)."
                )

    def _codes(self) -> tuple[np.ndarray, Integer | Float]:
        if self.data_type in _PLAIN.values():
            raise ValueError(
                f"{DataType(self.data_type).name} is a plain float type to oneDNN, and no "
                "quantized one. Use its values as an array."
            )
        if self.data_type not in _TYPES.values():
            names = ", ".join(_NAMES)
            raise ValueError(
                f"data_type must be one of DataType's {names}, not {self.data_type!r}."
            )
        data_type, codes = DataType(self.data_type), np.asarray(self.codes)
        element: Any = data_type.element
        if affine.ELEMENTS.get(codes.dtype) == element:
            return affine.plain_codes(codes)
        low, high = element.code_range if isinstance(element, Integer) else (0, 2**element.bits - 1)
        if codes.dtype.kind not in "iu" or ((codes < low) | (codes > high)).any():
            raise ValueError(f"{data_type.name} codes must be integers from {low} to {high}.")
        return codes.astype(element.dtype), element

    def tobytes(self) -> bytes:
        """The buffer of a plain row-major memory object, with 4-bit codes two to a byte."""
        codes, element = self._codes()
        if element.bits < 8:
            codes = bits.pack(codes.ravel(), element.bits)
        return codes.astype(codes.dtype.newbyteorder("<")).tobytes()

    def to_qarray(self, contract: Axes = None, dtype: DTypeLike = jnp.float32) -> QArray:
        """The same values as a `QArray`.

        Args:
            contract: The axes that a product will contract. It decides only how codes are stored.
                By default the grouped axis, or those that the scales are constant along.
            dtype: The type of the dequantized array.
        """
        with explained("Cannot read this oneDNN tensor: "):
            codes, element = self._codes()
            scale = _blocked(self.scales or Parameter(np.ones(1)), codes.shape, "scales")
            points = self.zero_points
            zero = _blocked(points, codes.shape, "zero points") if points else None
            if zero and not jnp.issubdtype(zero.values.dtype, jnp.integer):
                raise ValueError(f"its zero points must be integers, not {zero.values.dtype}.")
            return affine.to_qarray(codes, element, scale, zero, contract, dtype)


def _blocked(parameter: Parameter, shape: Shape, what: str) -> Blocked:
    values, mask, groups = parameter.values, parameter.mask, parameter.groups
    rank = len(shape)
    if not 0 <= mask < 2**rank:
        raise ValueError(f"the mask of its {what} is {mask}, but it has {rank} dimensions.")
    block = [1 if mask >> axis & 1 else None for axis in range(rank)]
    if groups:
        if len(groups) != 2 or block[-2:] != [1, 1]:
            raise ValueError(
                f"its {what} have groups {groups} and mask {mask}. Groups are two sizes, for the "
                "last two dimensions, and both of their mask bits must be set."
            )
        if any(size < 1 or n % size for size, n in zip(groups, shape[-2:], strict=True)):
            raise ValueError(f"the groups {groups} of its {what} do not divide {shape[-2:]}.")
        block[-2:] = groups
    needed = counts(shape, tuple(block))
    given, wanted = ([n for n in sizes if n != 1] for sizes in (values.shape, needed))
    if given != wanted and values.shape != (math.prod(needed),):
        raise ValueError(
            f"its {what} have shape {values.shape}, but mask {mask} and groups {groups} on "
            f"{shape} need {needed}. Set bit d of the mask if they vary along dimension d."
        )
    return Blocked.of(values, tuple(block), shape)


def _parameter(part: Blocked, shape: Shape) -> Parameter:
    """`part` as a oneDNN `Parameter`. Blocks that oneDNN lacks are split by repeating values."""
    rank = len(shape)
    block = tuple(
        size and (math.gcd(size, n) if axis >= rank - 2 and rank > 1 else 1)
        for axis, (size, n) in enumerate(zip(part.block, shape, strict=True))
    )
    mask, groups = sum(1 << axis for axis in part.axes), ()
    if any(size not in (1, None) for size in block):
        mask |= 3 << (rank - 2)
        groups = tuple(size or n for size, n in zip(block[-2:], shape[-2:], strict=True))  # type: ignore[assignment]
    return Parameter(part.refined(block, shape), mask, groups)


def from_qarray(q: QArray) -> Memory:
    """The same values in oneDNN's terms. A matmul's weights are [K, N]: quantize with `axis=0`.

    Codes go into the smallest oneDNN type that holds them exactly, and two levels of scale are
    multiplied out.

    Raises:
        ValueError: For float offsets, tables of levels, and smoothed or rotated arrays.

    Example:
        >>> import jaxquant as jq
        >>> memory = from_qarray(jq.quantize(np.ones((128, 8), np.float32), "int4/64", axis=0))
        >>> memory.data_type.name, memory.scales.mask, memory.scales.groups
        ('S4', 3, (64, 1))
    """
    with explained(f"oneDNN cannot express {q}: "):
        if isinstance(q, QArray) and q.format.element in _PLAIN:
            raise ValueError(
                f"{_PLAIN[q.format.element].name} is a plain float type to it, and no "
                "quantized one. Hand it the array from dequantize()."
            )
        tensor, codes = affine.standardized(q, _TYPES, typed_zero=False)
    scale, zero = tensor.scale, tensor.offset
    if scale.values.dtype not in map(np.dtype, FLOAT_TYPES.values()):
        scale = Blocked(scale.values.astype(np.float32), scale.block)
    zero = zero and Blocked(zero.values.astype(np.int32), zero.block)
    parameters = (_parameter(scale, q.shape), zero and _parameter(zero, q.shape))
    return Memory(codes, _TYPES[tensor.element], *parameters)
