"""`QuantizeParams`, to and from a `Tensor`. QNN's offset is minus the zero point."""

import contextlib
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._util.warnings import explained
from jaxquant.formats import Float, Format, Integer, Mapping, QArray, Vectors, quantize
from jaxquant.formats import QuantizationEncoding as Encoding
from jaxquant.interchange.qnn import shapes, structs
from jaxquant.interchange.qnn.structs import Struct, TensorType, ValueEncoding, code_fields, family
from jaxquant.interchange.tensors import Axes, Blocked, Shape, Tensor, common_block

_SCALE_TYPES = {"e8m0": TensorType.FLOAT_8, "f16": TensorType.FLOAT_16}
# For each way to share scales, the encodings for a standard width, any width, and any mapping.
_CHOICES = {
    "tensor": (Encoding.SCALE_OFFSET, Encoding.BW_SCALE_OFFSET, Encoding.BW_BLOCK_MAPPED),
    "axis": (
        Encoding.AXIS_SCALE_OFFSET,
        Encoding.BW_AXIS_SCALE_OFFSET,
        Encoding.BW_AXIS_SCALE_OFFSET_MAPPED,
    ),
    "block": (Encoding.BLOCK, Encoding.BW_BLOCK_MAPPED, Encoding.BW_BLOCK_MAPPED),
    "expansion": (Encoding.BLOCKWISE_EXPANSION, *[Encoding.BW_BLOCKWISE_EXPANSION_MAPPED] * 2),
    "float": (Encoding.FLOAT_BLOCK, Encoding.BW_FLOAT_BLOCK, Encoding.BW_FLOAT_BLOCK),
    "vector": (Encoding.VECTOR,) * 3,
}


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

    def _naming(self) -> contextlib.AbstractContextManager[None]:
        who = f"tensor {self.name!r}" if self.name else "these parameters"
        return explained(f"Cannot apply {who}: ")

    @property
    def payload(self) -> dict[str, Any]:
        """The member of the C union that `encoding` selects, under the header's field names."""
        with self._naming():
            return {} if self.encoding is None else structs.payload(self, self.encoding)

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
        encoding = None if encoding is None else structs.member("encoding", encoding, Encoding)
        with explained(f"QNN cannot express {q}: "):
            return params_of(Tensor.of(q), encoding)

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
            return tensor_of(complete, x.shape).quantize(x, contract)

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
            return tensor_of(complete, given.shape).with_codes(given, contract, dtype)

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


def element_fields(
    element: Integer | Float, kind: str, encoding: Encoding | None = None
) -> dict[str, Any]:
    """The fields that describe the codes, by default in the simplest encoding of a family."""
    if isinstance(element, Float):
        if encoding not in (None, Encoding.MICROSCALING):
            raise ValueError("its codes are floats, which only MICROSCALING holds.")
        value = next((v for v in ValueEncoding if v.element == element), element)
        return {
            "encoding": Encoding.MICROSCALING,
            "data_type": TensorType.FLOAT_8,
            "value_encoding": value,
            "scale_data_type": TensorType.FLOAT_32,
        }
    bits = element.bits
    if encoding is None:
        whole = bits in (8, 16, 32) or (bits in (2, 4) and kind in ("block", "expansion"))
        encoding = _CHOICES[kind][2 if element.mapping else 0 if whole else 1]
    present = code_fields(encoding)
    if encoding is Encoding.MICROSCALING or (element.mapping and "mapping" not in present):
        raise ValueError(f"{encoding.name} has no {element.mapping.name} integers.")
    if "bitwidth" not in present and bits not in (2, 4, 8, 16, 32):
        raise ValueError(f"{encoding.name} has no codes of {bits} bits.")
    width = 8 * element.dtype.itemsize if "bitwidth" in present else bits
    values = {"bitwidth": bits, "mapping": element.mapping}
    return {
        "encoding": encoding,
        "data_type": TensorType[f"{'S' if element.signed else 'U'}FIXED_POINT_{width}"],
        "narrow": element.narrow,
        **{name: values[name] for name in present},
    }


def _positive(scales: np.ndarray, element: Integer | Float) -> np.ndarray:
    """Replaces scales of 0, which ours are for zero blocks and QNN forbids, by a tiny value."""
    no_zero = getattr(element, "mapping", None) is Mapping.LINEAR_SYMMETRIC_EXCLUDE_ZERO
    least = np.finfo(np.float32).smallest_subnormal if no_zero else np.float32(2.0**-23)
    scales = scales.astype(np.float32)
    return np.where(scales == 0, least, scales)


def _expansion(t: Tensor) -> dict[str, Any] | None:
    """The fields of blockwise expansion, if it can hold the tensor."""
    scale, outer, element = t.scale, t.outer, t.element
    if not (outer and t.scale_type[0] == "u" and isinstance(element, Integer)) or element.point:
        return None
    if [outer.block[a] for a in outer.axes] != [1]:
        return None
    (axis,) = outer.axes
    blocked = [a for a in scale.axes if a != axis]
    if len(blocked) != 1 or t.shape[blocked[0]] % (scale.block[blocked[0]] or 1):
        return None
    scales, offsets = _positive(outer.values, element), np.zeros(())
    if t.offset:
        if not t.has_float_offset or t.offset.block != outer.block:
            return None
        offsets = np.rint(t.offset.values.astype(np.float32) / scales)
        if (offsets * scales != t.offset.values).any():
            return None
    return {
        "axis": axis,
        "scales": scales,
        "offsets": offsets,
        "block_size": tuple(size or n for size, n in zip(scale.block, t.shape, strict=True)),
        "block_scales": np.moveaxis(scale.values, axis, 0),
        "block_scale_bitwidth": int(t.scale_type[1:]),
    }


def params_of(t: Tensor, encoding: Encoding | None = None) -> QuantizeParams:
    wanted = None if encoding is None else family(encoding)
    if isinstance(t.element, Float) and t.element.bits > 8:
        plain = {Float(5, 10): TensorType.FLOAT_16, Float(8, 23): TensorType.FLOAT_32}
        if t.element not in plain or t.offset or (t.scale.values != 1).any():
            raise ValueError("beyond 8 bits, its only floats are unscaled f16 and f32.")
        return QuantizeParams(None, plain[t.element])
    if wanted in (None, "expansion") and (fields := _expansion(t)):
        return QuantizeParams(**fields, **element_fields(t.scalar, "expansion", encoding))
    t = t.flattened()
    block, fields = common_block(t.scale, t.offset), dict[str, Any]()
    axes = [a for a, size in enumerate(block) if size]
    kind = "tensor" if not axes else "axis" if [block[a] for a in axes] == [1] else "block"
    if isinstance(t.element, Vectors) and wanted in (None, "vector"):
        rows = [a for a, n in enumerate(t.shape) if a not in t.contracted and n > 1]
        if len(t.shape) != 2 or len(rows) != 1 or t.element.entry.point:
            raise ValueError("VECTOR holds only matrices of whole numbers.")
        kind, fields = "vector", {"axis": rows[0], "index_bitwidth": t.element.index_bits}
        sizes = (*t.element.tile, t.element.dimension, 1)
        fields.update(zip(structs.VECTOR_SIZES, sizes, strict=True))
    if t.has_float_offset and isinstance(t.element, Float):
        raise ValueError("floating-point codes take no offset.")
    fields |= element_fields(t.scalar, "float" if t.has_float_offset else kind, encoding)
    chosen = fields["encoding"]
    target = family(chosen)
    if target in ("block", "micro"):
        fields["block_size"] = tuple(size or n for size, n in zip(block, t.shape, strict=True))
    else:
        axis = None if target == "tensor" else fields.setdefault("axis", axes[0] if axes else 0)
        block = tuple(1 if a == axis else None for a in range(len(t.shape)))
    # Expansion and vectors cannot stand in for another way to share scales.
    fits = all(block[a] for a in axes) and (target == kind or target not in ("expansion", "vector"))
    if not fits or (t.offset and t.has_float_offset != ("FLOAT" in chosen.name)):
        raise ValueError(f"{chosen.name} does not share scales and offsets as it does.")
    if target == "micro":
        fields["scale_data_type"] = _SCALE_TYPES.get(t.scale_type, TensorType.FLOAT_32)
    fields["scales"] = _positive(t.scale.refined(block, t.shape), t.scalar)
    if t.offset:
        offsets = t.offset.refined(block, t.shape).astype(np.float64)
        fields["offsets"] = offsets if t.has_float_offset else -offsets
    return QuantizeParams(**fields)


def tensor_of(p: QuantizeParams, shape: Shape) -> Tensor:
    """The tensor of `shape` that resolved parameters describe."""
    scales, offsets, rows = p.scales, p.offsets, 1
    if p.rows_per_block:
        # If the rows of each tile all have the same scale and offset, keep one for the tile.
        first = np.arange(scales.size) // p.rows_per_block * p.rows_per_block
        if (scales[first] == scales).all() and (offsets[first] == offsets).all():
            rows = p.rows_per_block
            scales, offsets = scales[::rows], offsets[::rows]
    by_axis = tuple(rows if a == p.axis else None for a in range(len(shape)))
    sizes: Any = p.block_size
    block = sizes if p.kind in ("block", "micro") else by_axis
    scale, offset = Blocked.of(scales, block, shape), None
    if offsets.dtype.kind == "f":
        offset = Blocked.of(offsets, block, shape)
    elif p.kind == "expansion":
        if offsets.any():
            offset = Blocked.of(offsets.astype(np.float32) * scales, block, shape)
        leading = all(sizes[a] >= shape[a] for a in range(p.axis or 0))
        inner = Blocked.of(p.block_scales if leading else p.block_scales.T, sizes, shape)
        return Tensor(shape, p.element, inner, offset, scale, f"u{p.block_scale_bitwidth}")
    elif offsets.any() or not (p.data_type.signed or p.mapping or p.kind == "micro"):
        offset = Blocked.of(-offsets, block, shape)
    if p.kind != "vector":
        stored = next((name for name, t in _SCALE_TYPES.items() if t is p.scale_data_type), "f32")
        return Tensor(shape, p.element, scale, offset, scale_type=stored)
    if p.vector_stride != 1:
        raise ValueError(f"QNN does not say what a vector stride of {p.vector_stride} means.")
    tile = p.rows_per_block, p.columns_per_block
    vectors = Vectors(p.vector_dimension, p.index_bitwidth, tile, p.element)  # type: ignore[arg-type]
    contracted = tuple(a for a in range(len(shape)) if a != p.axis)
    return Tensor(shape, vectors, scale, offset, contracted=contracted)
