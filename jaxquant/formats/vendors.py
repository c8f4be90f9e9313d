"""oneDNN's and QNN's enums, with their own integer values, and the `Format` of each."""

import enum

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._util.warnings import brief
from jaxquant.formats.elements import Element, Float, Integer, Mapping, Vectors
from jaxquant.formats.format import ROW, TENSOR, Block, Format, Offset, Scale
from jaxquant.formats.scales import FLOAT_TYPES


class DataType(enum.IntEnum):
    """oneDNN's `dnnl_data_type_t`.

    Example:
        >>> DataType.of(jnp.int8), DataType.BF16.dtype.name
        (<DataType.S8: 5>, 'bfloat16')
    """

    _dtype: DTypeLike | None
    _element: Element | None

    def __new__(
        cls, value: int, dtype: DTypeLike | None = None, element: Element | None = None
    ) -> "DataType":
        member = int.__new__(cls, value)
        member._value_, member._dtype, member._element = value, dtype, element
        return member

    # Each type's value, then its JAX dtype and its element, where it has them.
    UNDEF = 0
    F16 = 1, jnp.float16, Float(5, 10)
    BF16 = 2, jnp.bfloat16, Float(8, 7)
    F32 = 3, jnp.float32, Float(8, 23)
    S32 = 4, jnp.int32, Integer(32)
    S8 = 5, jnp.int8, Integer(8)
    U8 = 6, jnp.uint8, Integer(8, signed=False)
    F64 = 7, jnp.float64
    BOOLEAN = 8, jnp.bool_
    F8_E5M2 = 9, jnp.float8_e5m2, Float(5, 2)
    F8_E4M3 = 10, jnp.float8_e4m3fn, Float(4, 3)
    S4 = 11, jnp.int4, Integer(4)
    U4 = 12, jnp.uint4, Integer(4, signed=False)
    E8M0 = 13, jnp.float8_e8m0fnu
    F4_E2M1 = 14, jnp.float4_e2m1fn, Float(2, 1)
    F4_E3M0 = 15, None, Float(3, 0)
    S64 = 16, jnp.int64

    @property
    def dtype(self) -> np.dtype:
        """The JAX dtype. UNDEF and F4_E3M0 have none, and raise `ValueError`."""
        if self._dtype is None:
            remedy = " Its values live in a QArray: use its format()." * bool(self._element)
            raise ValueError(f"DataType.{self.name} has no JAX dtype.{remedy}")
        return np.dtype(self._dtype)

    @classmethod
    def of(cls, dtype: "DTypeLike | DataType") -> "DataType":
        """The value for a JAX dtype, or `ValueError` if oneDNN has none."""
        if isinstance(dtype, DataType):
            return dtype
        try:
            dtype = np.dtype(dtype)
        except TypeError:
            raise TypeError(
                f"Expected a DataType such as DataType.S8, or a dtype, but got {brief(dtype)}."
            ) from None
        known = {member.dtype: member for member in cls if member._dtype}
        if dtype not in known:
            names = ", ".join(map(str, known))
            raise ValueError(f"oneDNN has no type for {dtype}. It has {names}.")
        return known[dtype]

    @property
    def element(self) -> Element:
        """The element that an operand of this type has."""
        if self._element is None:
            names = ", ".join(member.name for member in DataType if member._element)
            raise ValueError(f"DataType.{self.name} is not one to round to. These are: {names}.")
        return self._element

    def format(self) -> Format:
        """A plain conversion to this type, with no scale."""
        return Format(self.element, None)


_SCALE_TYPES = {DataType.of(dtype): name for name, dtype in FLOAT_TYPES.items()}


class QuantizationMode(enum.IntEnum):
    """oneDNN's `dnnl_quantization_mode_t`.

    Example:
        >>> QuantizationMode.DYNAMIC_MX.format(DataType.F8_E4M3)
        Format.parse('mxfp8')
    """

    UNDEF = 0
    STATIC_SAZP = 1
    DYNAMIC_MX = 2
    DYNAMIC_FP = 3

    def format(
        self,
        data_type: DataType | DTypeLike,
        block: Block | int | None = None,
        scale_type: DataType | DTypeLike | None = None,
    ) -> Format:
        """The format of a tensor in this mode.

        Args:
            data_type: The type of its codes. Static integers take an s32 zero point.
            block: What shares a scale. By default the tensor, 32 entries and 16 entries.
            scale_type: By default f32, e8m0 and f8_e4m3.
        """
        if self is QuantizationMode.UNDEF:
            raise ValueError("QuantizationMode.UNDEF has no scales. Use DataType.format().")
        element = DataType.of(data_type).element
        if isinstance(element, Float) and element.exponent == 8:
            name = DataType.of(data_type).name
            raise ValueError(
                f"{name} is a plain float type to oneDNN, and {self.name} is for integers and "
                f"small floats. To round to it, use DataType.{name}.format()."
            )
        default, dtype = ((TENSOR, "f32"), ((1, 32), "e8m0"), ((1, 16), "e4m3"))[self - 1]
        if scale_type is not None:
            dtype = _SCALE_TYPES.get(DataType.of(scale_type), DataType.of(scale_type).name)
        if self is not QuantizationMode.STATIC_SAZP and (dtype == "e8m0") != (self == 2):
            raise ValueError(f"{self.name} takes no {dtype} scales: e8m0 goes with DYNAMIC_MX.")
        # oneDNN keeps a dynamic_fp scale at or above its type's epsilon.
        floors = {"e4m3": 2.0**-3, "e5m2": 2.0**-2, "bf16": 2.0**-7, "f16": 2.0**-10}
        minimum = floors.get(dtype, 0.0) if self is QuantizationMode.DYNAMIC_FP else 0.0
        scale = Scale(default if block is None else block, dtype, minimum=minimum)  # type: ignore[arg-type]
        static = self is QuantizationMode.STATIC_SAZP and isinstance(element, Integer)
        return Format(element, scale, Offset("s32") if static else None)


class QuantizationEncoding(enum.IntEnum):
    """QNN's `Qnn_QuantizationEncoding_t`.

    Example:
        >>> QuantizationEncoding.BLOCKWISE_EXPANSION.format(block=64)
        Format.parse('s4/64:scale(u4):outer(row)')
    """

    SCALE_OFFSET = 0
    AXIS_SCALE_OFFSET = 1
    BW_SCALE_OFFSET = 2
    BW_AXIS_SCALE_OFFSET = 3
    BLOCK = 4
    BLOCKWISE_EXPANSION = 5
    VECTOR = 6
    FLOAT_BLOCK = 7
    BW_AXIS_SCALE_OFFSET_MAPPED = 8
    BW_BLOCK_MAPPED = 9
    BW_BLOCKWISE_EXPANSION_MAPPED = 10
    BW_FLOAT_BLOCK = 11
    MICROSCALING = 12

    def format(
        self,
        bits: int | None = None,
        *,
        block: Block | int | None = None,
        mapping: Mapping = Mapping.STANDARD_SYMMETRIC,
        symmetric: bool | None = None,
    ) -> Format:
        """A usual format of this encoding. `Format` itself can express every other.

        Args:
            bits: Of a code, or of a vector's entry. By default 4 for the BW encodings and
                blockwise expansion, else 8. MICROSCALING takes 8, 6 or 4.
            block: For the block encodings; 32 entries by default.
            mapping: For the MAPPED encodings.
            symmetric: Whether codes are signed with no offset, rather than unsigned with one.
                By default true of mapped, expanded and vector encodings.
        """
        name = self.name
        if isinstance(bits, enum.Enum):  # It would pass for its integer value.
            raise TypeError(f"{name}.format takes a number of bits, such as 8, not {bits!r}.")
        mapped, expanded = "MAPPED" in name, "EXPANSION" in name
        blocked = "BLOCK" in name or name == "MICROSCALING"
        if (mapping and not mapped) or (block is not None and not blocked):
            raise ValueError(f"{name} takes no {'mapping' if mapping and not mapped else 'block'}.")
        bits = (4 if "BW" in name or expanded else 8) if bits is None else bits
        unblocked = ROW if "AXIS" in name else (32, None) if name == "VECTOR" else TENSOR
        sizes = Scale(32 if block is None else block).block if blocked else unblocked  # type: ignore[arg-type]
        if name == "MICROSCALING":
            floats = {8: Float(4, 3), 6: Float(2, 3), 4: Float(2, 1)}
            if bits not in floats:
                raise ValueError(f"MICROSCALING has elements of 8, 6 or 4 bits, not {bits}.")
            return Format(floats[bits], Scale(sizes, "e8m0"))
        if symmetric is None:
            symmetric = mapped or expanded or name == "VECTOR"
        integer = Integer(bits, signed=symmetric, mapping=mapping)
        offset = Offset("f32") if "FLOAT" in name else None if symmetric else Offset()
        if expanded:
            scale = Scale(sizes, f"u{(8 if bits < 8 else 16) - bits}")
            return Format(integer, scale, offset and Offset("f32", ROW), ROW)
        return Format(Vectors(entry=integer) if name == "VECTOR" else integer, Scale(sizes), offset)
