"""`Qnn_QuantizeParams_t`, with QNN's sign: `x = scale · (code + offset)`."""

import contextlib
import dataclasses
import enum
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._util.warnings import explained
from jaxquant.formats import Float, Format, Integer, Mapping, QArray, quantize
from jaxquant.formats import QuantizationEncoding as Encoding
from jaxquant.interchange.qnn import conversion, shapes, structs
from jaxquant.interchange.qnn.enums import Definition, TensorType, ValueEncoding
from jaxquant.interchange.qnn.structs import MAX_RANK, VECTOR_SIZES, Struct, family
from jaxquant.interchange.tensors import Axes, Tensor

E = TypeVar("E", bound=enum.IntEnum)
_FAMILY_FIELDS = {
    "tensor": (),
    "axis": ("axis",),
    "block": ("axis", "block_size"),
    "expansion": ("axis", "block_size", "block_scales", "block_scale_bitwidth"),
    "vector": ("axis", *VECTOR_SIZES, "index_bitwidth"),
    "micro": ("axis", "block_size", "value_encoding", "scale_data_type"),
}
_OPTIONAL = {name for names in _FAMILY_FIELDS.values() for name in names} | {"bitwidth", "mapping"}
_BOUNDS = {
    "axis": (-MAX_RANK, MAX_RANK - 1),
    "block_scale_bitwidth": (1, 16),
    "index_bitwidth": (1, 16),
    **dict.fromkeys(VECTOR_SIZES, (1, 2**31)),
}


def _member(name: str, value: Any, kind: type[E]) -> E:
    try:
        return kind(value)
    except ValueError:
        names = ", ".join(kind.__members__)
        raise ValueError(f"{name} must be a {kind.__name__} ({names}), not {value!r}.") from None


def _whole(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    return int(value)


def _array(name: str, values: ArrayLike, dtype: DTypeLike, low: float, high: float) -> np.ndarray:
    """A read-only copy, if every value lies within the bounds and is whole where it must be."""
    wide = np.asarray(values, np.float64)
    good = (low <= wide) & (wide <= high)
    if whole := np.issubdtype(dtype, np.integer):
        good &= wide == np.rint(wide)
    if not good.all():
        kind = f"whole numbers from {low} to {high}" if whole else "finite in float32"
        kind = f"positive and {kind}" if low > 0 and not whole else kind
        raise ValueError(f"each {name} must be {kind}, but one is {wide[~good][0]}.")
    result = wide.astype(dtype)
    result.flags.writeable = False
    return result


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizeParams(Struct):
    """One tensor's quantization, as `Qnn_QuantizeParams_t` and the tensor's data type hold it.

    Fields that an encoding lacks are None. Files often leave out axes, which `resolve` finds
    from the tensor's shape.

    Attributes:
        encoding: None for a tensor that stays in floating point.
        data_type: It decides whether codes are signed, and their width unless `bitwidth` does.
        scales: float32, in row-major order of the blocks; per channel under expansion.
        offsets: Added to the codes, so minus ONNX's zero point. In the two FLOAT_BLOCK encodings
            they are floats, added after scaling.
        definition: Whether the parameters were given or generated.
        bitwidth: For the BW encodings and VECTOR.
        mapping: For the MAPPED encodings.
        axis: The channel axis. None if a file did not say.
        block_size: A size for each axis, where None spans the axis; or one number, for blocks
            along input channels whose scales are ordered by output channel.
        block_scales: The whole multipliers of blockwise expansion, as (channels, blocks).
        block_scale_bitwidth: They run from 1 to `2**block_scale_bitwidth`.
        rows_per_block: With the next four, the tiles and tuples of VECTOR.
        value_encoding: The element of MICROSCALING; a `Float` where a file has one that QNN lacks.
        scale_data_type: For MICROSCALING. FLOAT_8 means powers of two.
        narrow: Whether rounding avoids the lowest code. No part of the struct.
        name: The tensor's name, for messages. No part of the struct, nor of comparisons.

    Example:
        >>> p = QuantizeParams(Encoding.SCALE_OFFSET, TensorType.UFIXED_POINT_8, 0.5, -2)
        >>> p.quantize([-5.0, 0.0, 1.3]).dequantize().tolist()
        [-1.0, 0.0, 1.5]
        >>> p.to_qarray([0, 2, 5]).dequantize().tolist()
        [-1.0, 0.0, 1.5]
        >>> p.payload
        {'scale': 0.5, 'offset': -2}
    """

    def __post_init__(self) -> None:
        own = vars(self)
        self._as_member("data_type", TensorType)
        self._as_member("definition", Definition)
        if self.encoding is None:
            if self.data_type not in (TensorType.FLOAT_16, TensorType.FLOAT_32):
                raise ValueError(f"a {self.data_type.name} tensor needs an encoding.")
            own.update(definition=Definition.UNDEFINED, scales=np.zeros(0), offsets=np.zeros(0))
            return
        encoding = self._as_member("encoding", Encoding)
        kind = family(encoding)
        fields = {*_FAMILY_FIELDS[kind], *structs.code_fields(encoding)}
        for name in sorted(_OPTIONAL):
            if own[name] is not None and name not in fields:
                raise ValueError(f"{encoding.name} has no {name}.")
            if own[name] is None and name in fields - {"axis", "block_size"}:
                raise ValueError(f"{encoding.name} needs a {name}.")
            if own[name] is not None and name in _BOUNDS:
                own[name] = _whole(name, own[name], *_BOUNDS[name])
        if isinstance(self.block_size, Sequence):
            _whole("The length of block_size", len(self.block_size), 0, MAX_RANK)
            sizes = (n if n is None else _whole("block_size", n, 1, 2**31) for n in self.block_size)
            own["block_size"] = tuple(sizes)
        elif self.block_size is not None:
            own["block_size"] = _whole("block_size", self.block_size, 1, 2**31)
        self._check_element(encoding)
        self._check_arrays(encoding)

    def _as_member(self, name: str, kind: type[E]) -> E:
        member = vars(self)[name] = _member(name, getattr(self, name), kind)
        return member

    def _check_element(self, encoding: Encoding) -> None:
        own = vars(self)
        if encoding is Encoding.MICROSCALING:
            if not self._as_member("scale_data_type", TensorType).is_float:
                raise ValueError("scale_data_type must be FLOAT_8, FLOAT_16 or FLOAT_32.")
            if not isinstance(self.value_encoding, Float):
                self._as_member("value_encoding", ValueEncoding)
            return
        if self.data_type.is_float:
            raise ValueError(
                f"{encoding.name} needs a fixed-point type, not {self.data_type.name}."
            )
        if self.bitwidth is not None:
            own["bitwidth"] = _whole("bitwidth", self.bitwidth, 1, self.data_type.bits)
        if self.mapping is not None:
            self._as_member("mapping", Mapping)
        if self.mapping is Mapping.ASYMMETRIC_PLUS_ONE and not self.data_type.signed:
            raise ValueError("QNN does not say what ASYMMETRIC_PLUS_ONE means for unsigned codes.")
        if self.narrow and (not self.data_type.signed or self.bitwidth == 1):
            raise ValueError("only signed codes of two or more bits can be narrow.")

    def _check_arrays(self, encoding: Encoding) -> None:
        own, info, kind = vars(self), np.finfo(np.float32), family(encoding)
        least, most = float(info.smallest_subnormal), float(info.max)
        scales = np.atleast_1d(_array("scale", self.scales, np.float32, least, most))
        scales = scales if kind in ("block", "micro") else scales.ravel()
        if scales.size == 0 or (kind == "tensor" and scales.size != 1):
            raise ValueError(f"{encoding.name} cannot have {scales.size} scales.")
        if "FLOAT" in encoding.name:
            offsets = _array("offset", self.offsets, np.float32, -most, most)
        else:
            offsets = _array("offset", self.offsets, np.int64, 1 - 2**31, 2**31 - 1)
        if offsets.size not in (1, scales.size):
            raise ValueError(f"it has {scales.size} scales, but {offsets.size} offsets.")
        offsets = np.broadcast_to(offsets.ravel(), scales.size).reshape(scales.shape)
        own.update(scales=scales, offsets=offsets)
        if kind == "micro" and offsets.any():
            raise ValueError("floating-point codes take no offset.")
        if self.scale_data_type is TensorType.FLOAT_8 and (np.frexp(scales)[0] != 0.5).any():
            raise ValueError("each FLOAT_8 scale must be a power of two.")
        if kind == "expansion":
            top = 2 ** own["block_scale_bitwidth"]
            multipliers = _array("block scale", self.block_scales, np.int32, 1, top)
            if multipliers.size == 0 or multipliers.size % scales.size:
                raise ValueError(
                    f"its {multipliers.size} block scales do not suit {scales.size} channels."
                )
            own["block_scales"] = multipliers.reshape(scales.size, -1)

    def _naming(self) -> contextlib.AbstractContextManager[None]:
        who = f"tensor {self.name!r}" if self.name else "these parameters"
        return explained(f"Cannot apply {who}: ")

    @property
    def payload(self) -> dict[str, Any]:
        """The member of the C union that `encoding` selects, under the header's field names."""
        with self._naming():
            return structs.payload(self)

    @classmethod
    def from_qarray(cls, q: QArray, encoding: Encoding | None = None) -> "QuantizeParams":
        """The parameters that give `codes(q)` the values of `q`.

        Args:
            q: The array.
            encoding: By default the simplest that can hold them.

        Raises:
            ValueError: If QNN, or the encoding, cannot express the format.

        Example:
            >>> QuantizeParams.from_qarray(quantize([-1.0, 126.5], "uint8/tensor"))
            QuantizeParams(SCALE_OFFSET, UFIXED_POINT_8, scale=0.5, offset=-2)
        """
        encoding = None if encoding is None else _member("encoding", encoding, Encoding)
        with explained(f"QNN cannot express {q}: "):
            return cls(**conversion.fields_of(Tensor.of(q), encoding))

    def resolve(
        self, shape: Sequence[int], *, axis: int | None = None, block_axis: int | None = None
    ) -> "QuantizeParams":
        """These parameters for a tensor of `shape`, with every axis and block size stated.

        Args:
            shape: That of the tensor.
            axis: The axis of output channels. It is needed where the file does not say and the
                shape allows several, and it overrides the file for a transposed tensor.
            block_axis: The axis of input channels, along which blocks run; likewise.

        Example:
            >>> p = QuantizeParams(Encoding.AXIS_SCALE_OFFSET, TensorType.SFIXED_POINT_8, [1, 2])
            >>> p.resolve((5, 2)).axis
            1
        """
        if np.ndim(shape) != 1 or not all(isinstance(n, numbers.Integral) for n in shape):
            raise TypeError("resolve takes a tensor's shape, as in resolve(w.shape).")
        with self._naming():
            fields = shapes.resolved(self, tuple(shape), axis, block_axis)
            return dataclasses.replace(self, **fields)

    def quantize(
        self,
        x: ArrayLike,
        *,
        axis: int | None = None,
        block_axis: int | None = None,
        contract: Axes = None,
    ) -> QArray:
        """Rounds values with these parameters: ties to even, saturating.

        Args:
            x: Floating-point values.
            axis: See `resolve`.
            block_axis: See `resolve`.
            contract: The axes that a product will contract. It decides only how codes are stored.
        """
        x = x.dequantize() if isinstance(x, QArray) else jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"quantize takes floats, not {x.dtype}. For codes, call to_qarray.")
        if self.encoding is None:
            return quantize(x, Format(self.element, None), -1 if contract is None else contract)
        complete = self.resolve(x.shape, axis=axis, block_axis=block_axis)
        with self._naming():
            return conversion.tensor_of(complete, x.shape).quantize(x, contract)

    def to_qarray(
        self,
        codes: ArrayLike,
        *,
        axis: int | None = None,
        block_axis: int | None = None,
        contract: Axes = None,
        dtype: DTypeLike = jnp.float32,
    ) -> QArray:
        """The array that a device's codes stand for, given one to an entry.

        Only the low bits of each code count, as in QNN: at four signed bits, 0xFD and 0x0D are
        both −3. The keywords are those of `quantize`, and the dequantized array's type.
        """
        given, element = np.asarray(codes), self.element
        if not jnp.issubdtype(given.dtype, jnp.integer) or self.encoding is None:
            raise TypeError("to_qarray takes the integer codes of an encoded tensor: use quantize.")
        low = -(2 ** (element.bits - 1)) if isinstance(element, Integer) and element.signed else 0
        given = np.asarray((given.astype(np.int64) - low) % 2**element.bits + low, element.dtype)
        complete = self.resolve(given.shape, axis=axis, block_axis=block_axis)
        with self._naming():
            return conversion.tensor_of(complete, given.shape).with_codes(given, contract, dtype)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantizeParams):
            return NotImplemented
        pairs = ((value, vars(other)[name]) for name, value in vars(self).items() if name != "name")
        return all(np.array_equal(ours, theirs) for ours, theirs in pairs)

    def __hash__(self) -> int:
        return hash((self.encoding, self.data_type, self.scales.tobytes()))

    def __repr__(self) -> str:
        parts = ["None" if self.encoding is None else self.encoding.name, self.data_type.name]
        if self.scales.size == 1:
            parts += [f"scale={self.scales.item():.9g}", f"offset={self.offsets.item()}"]
        elif self.scales.size:
            parts.append(f"{self.scales.size} scales")
        shown = ("bitwidth", "axis", "block_size")
        parts += [f"{name}={vars(self)[name]}" for name in shown if vars(self)[name] is not None]
        return f"QuantizeParams({', '.join(parts)})"
