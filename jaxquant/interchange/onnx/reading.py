"""Finds the quantized weights of a model: in QDQ form, in MatMulNBits, or in integer operators."""

import collections
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats import Integer, QArray
from jaxquant.formats.blocks import counts
from jaxquant.interchange import affine
from jaxquant.interchange.onnx.package import import_onnx
from jaxquant.interchange.tensors import Axes, Blocked, Shape
from jaxquant.notices import warn
from jaxquant.replacer import some

# Protocol buffers end here, and nest at most 100 deep. Larger weights lie in external files.
MAX_BYTES = 2**31 - 1
_MAX_CHAIN = 4
_SUFFIX = re.compile(r"(_quantized|(_DQ)?_Q[248](G[0-9]+)?)$")
# For each integer operator, the input that is its weight.
_INTEGER_OPS = {
    "QLinearMatMul": 3,
    "QLinearConv": 3,
    "QGemm": 3,
    "MatMulInteger": 1,
    "ConvInteger": 1,
    "DynamicQuantizeMatMul": 1,
    "MatMulIntegerToFloat": 1,
}


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(inner)


def _attribute(node: Any, name: str, default: int | None = None) -> int:
    value = next((a.i for a in node.attribute if a.name == name), default)
    if value is None:
        raise ValueError(f"the attribute {name!r} is missing.")
    return value


def _input(node: Any, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def _spread(values: np.ndarray, shape: Shape, axis: int, size: int, field: str) -> Blocked:
    """A scale or zero point under DequantizeLinear's rules."""
    if values.size == 1 and not size:
        return Blocked.of(values, (None,) * len(shape), shape)
    if not -len(shape) <= axis < len(shape) or size < 0:
        raise ValueError(f"its 'axis' is {axis} and 'block_size' {size}, but its shape is {shape}.")
    axis %= len(shape)
    block = tuple((size or 1) if a == axis else 1 if size else None for a in range(len(shape)))
    needed = counts(shape, block) if size else (shape[axis],)
    if values.shape != needed:
        raise ValueError(f"its {field!r} has shape {values.shape}, but must have {needed}.")
    return Blocked.of(values, block, shape)


def _unpacked(data: np.ndarray, rows: int, count: int, bits: int, field: str) -> np.ndarray:
    """The first `count` codes of each row of bytes."""
    if data.dtype != np.uint8 or data.size % rows or data.size // rows * 8 < count * bits:
        raise ValueError(
            f"its {field!r} is {data.dtype}{data.shape}, not {rows} rows of {count} codes."
        )
    codes = data.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return (codes & np.uint8(2**bits - 1)).reshape(rows, -1)[:, :count]


class _Model:
    """A model's constants, and who makes and takes each value."""

    def __init__(self, model: Any) -> None:
        self.onnx = import_onnx()
        graphs = list(_graphs(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node if node.output]
        named = [(t.name, t) for graph in graphs for t in graph.initializer]
        self.makers = {node.output[0]: node for node in self.nodes}
        self.takers = collections.defaultdict(list)
        self.used: set[str] = set()
        for node in self.nodes:
            for index, name in enumerate(node.input):
                self.takers[name].append((node, index))
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                named.append((node.output[0], node.attribute[0].t))
        self.constants = dict(named)
        # Sibling subgraphs, such as the branches of an If, may give one name to two tensors.
        self.twice = {n for n, t in named if t is not self.constants[n] and t != self.constants[n]}

    def array(self, name: str, field: str, depth: int = 0) -> np.ndarray:
        """A constant. Scales may be quantized in their turn."""
        maker = self.makers.get(name)
        if name not in self.constants and maker is not None and depth < _MAX_CHAIN:
            if maker.op_type == "DequantizeLinear":
                return np.asarray(self.dequantize_linear(maker, None, depth + 1).dequantize())
            if maker.op_type == "Identity":
                return self.array(_input(maker, 0), field, depth + 1)
        if name not in self.constants:
            raise ValueError(f"its {field!r} ({name!r}) is not a constant.")
        if name in self.twice:
            raise ValueError(f"its {field!r} ({name!r}) differs between subgraphs. Rename one.")
        self.used.add(name)
        if self.onnx.external_data_helper.uses_external_data(self.constants[name]):
            raise ValueError(f"its {field!r} is in an external file. Pass the model's path.")
        try:
            return self.onnx.numpy_helper.to_array(self.constants[name])
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise ValueError(f"its {field!r} ({name!r}) is malformed: {error}") from None

    def parameters(
        self, scale: str, zero: str, shape: Shape, axis: int, size: int = 0, depth: int = 0
    ) -> tuple[Blocked, Blocked | None]:
        scales = self.array(scale, "scale", depth)
        if not jnp.issubdtype(scales.dtype, jnp.floating):
            raise ValueError(f"its 'scale' is of type {scales.dtype}, and not a float.")
        points = None
        if zero:
            points = self.array(zero, "zero_point", depth)
            points = points.astype(
                np.int64 if jnp.issubdtype(points.dtype, jnp.integer) else np.float32
            )
            points = _spread(points, shape, axis, size, "zero_point")  # type: ignore[assignment]
        return _spread(scales, shape, axis, size, "scale"), points  # type: ignore[return-value]

    def weight_of(self, node: Any) -> str | None:
        """The constant that a node takes as a quantized weight, if it does."""
        index = {"DequantizeLinear": 0, "MatMulNBits": 1, **_INTEGER_OPS}.get(node.op_type)
        name = "" if index is None else _input(node, index)
        if node.op_type == "DequantizeLinear":
            takers = self.takers[node.output[0]]
            if takers and all(t.op_type.endswith("uantizeLinear") and i == 1 for t, i in takers):
                return None  # It makes another tensor's scales.
            if name in self.makers and self.makers[name].op_type == "QuantizeLinear":
                name = _input(self.makers[name], 0)
        return name if name in self.constants else None

    def contracted(self, node: Any, index: int, rank: int) -> Axes:
        """The axes of an input that a node contracts, in the order in which JAX's sites do."""
        op = node.op_type
        if "Conv" in op and op != "ConvTranspose" and index and rank > 2:
            return (*range(2, rank), 1)
        if "Gemm" in op and rank == 2:
            flipped = _attribute(node, "transB" if index else "transA", 0)
            return int(bool(flipped) == bool(index))
        return (-2 if index and rank > 1 else -1) if "MatMul" in op and rank else None

    def dequantize_linear(self, node: Any, contract: Axes, depth: int = 0) -> QArray:
        def parameters(node: Any, shape: Shape) -> tuple[Blocked, Blocked | None]:
            sharing = _attribute(node, "axis", 1), _attribute(node, "block_size", 0)
            return self.parameters(_input(node, 1), _input(node, 2), shape, *sharing, depth)

        source = self.makers.get(_input(node, 0))
        if source is None or source.op_type != "QuantizeLinear":
            codes, element = affine.plain_codes(self.array(_input(node, 0), "x", depth))
        else:
            x = self.array(_input(source, 0), "x", depth)
            dtype = self._dtype(_attribute(source, "output_dtype", 0), np.uint8)
            if _input(source, 2):
                dtype = self.array(_input(source, 2), "zero_point", depth).dtype
            element = affine.plain_codes(np.zeros((), dtype))[1]
            scale, zero = parameters(source, x.shape)
            codes = _quantize_linear(x, scale, zero, element, dtype)
        scale, zero = parameters(node, codes.shape)
        result = scale.values.dtype if scale.values.itemsize == 2 else np.dtype(np.float32)
        result = self._dtype(_attribute(node, "output_dtype", 0), result)
        takers = self.takers[node.output[0]]
        if [taker.op_type for taker, _ in takers] == ["Cast"] and result == np.float32:
            cast = self._dtype(_attribute(takers[0][0], "to", 0), result)
            if cast in (jnp.float16, jnp.bfloat16):
                result, takers = cast, self.takers[takers[0][0].output[0]]
        if contract is None:
            known = (self.contracted(taker, index, codes.ndim) for taker, index in takers)
            contract = next((axes for axes in known if axes is not None), None)
        return affine.to_qarray(codes, element, scale, zero, contract, result)

    def _dtype(self, code: int, default: Any) -> np.dtype:
        try:
            return np.dtype(self.onnx.helper.tensor_dtype_to_np_dtype(code) if code else default)
        except KeyError:
            raise ValueError(f"its 'output_dtype' has the unknown value {code}.") from None

    def integer_op(self, node: Any, contract: Axes) -> QArray:
        op, index = node.op_type, _INTEGER_OPS[node.op_type]
        name = _input(node, index)
        codes, element = affine.plain_codes(self.array(name, "weight"))
        inputs = {"DynamicQuantizeMatMul": (2, 3), "MatMulIntegerToFloat": (3, 5)}.get(op, (4, 5))
        scale, zero = (_input(node, i) for i in inputs)
        if op in ("MatMulInteger", "ConvInteger"):
            # These take no scale. ONNX Runtime's quantizer applies it later, under this name.
            scale, zero = _SUFFIX.sub("", name) + "_scale", _input(node, 3)
        axis = 0 if "Conv" in op or _attribute(node, "transB", 0) else -1
        contract = self.contracted(node, index, codes.ndim) if contract is None else contract
        return affine.to_qarray(
            codes, element, *self.parameters(scale, zero, codes.shape, axis), contract
        )

    def matmul_nbits(self, node: Any, contract: Axes) -> QArray:
        """Stored as N rows of packed blocks, and returned as the [K, N] that it multiplies by."""
        k, n, size = (_attribute(node, name) for name in ("K", "N", "block_size"))
        bits = _attribute(node, "bits", 4)
        if bits not in (2, 4, 8) or min(k, n, size) < 1 or size * bits % 8:
            raise ValueError(f"it has K={k}, N={n}, bits={bits} and block_size={size}.")
        if _attribute(node, "weight_prepacked", 0):
            raise ValueError(
                "its codes are in the order of a CUDA kernel. Export without 'weight_prepacked'."
            )
        blocks = -(-k // size)
        data = self.array(_input(node, 1), "B")
        if data.size != n * blocks * size * bits // 8:
            raise ValueError(f"its 'B' has shape {data.shape}, which is not N={n} rows of K={k}.")
        codes = _unpacked(data, n, k, bits, "B").T
        scales = self.array(_input(node, 2), "scales")
        zero = self.array(_input(node, 3), "zero_points") if _input(node, 3) else None
        if zero is None:
            zero = np.full(n * blocks, 2 ** (bits - 1))
        elif zero.dtype == np.uint8:
            zero = _unpacked(zero, n, blocks, bits, "zero_points")
        else:
            zero = zero.astype(np.float32)
        for field, values in (("scales", scales), ("zero_points", zero)):
            if values.size != n * blocks:
                raise ValueError(f"its {field!r} has {values.size} entries, not {n * blocks}.")
        group, block = np.arange(blocks), (size, 1)
        if _input(node, 4):
            # Reordered inputs scatter each block over K, so each entry takes its own parameters.
            index = self.array(_input(node, 4), "g_idx").ravel()[:k]
            if (
                index.dtype.kind != "i"
                or index.size != k
                or not 0 <= index.min() <= index.max() < blocks
            ):
                raise ValueError(f"its 'g_idx' must name one of {blocks} blocks for each of K={k}.")
            if (index != np.arange(k) // size).any():
                group, block = index, (1, 1)
        scale, points = (
            Blocked.of(x.reshape(n, blocks).T[group], block, (k, n)) for x in (scales, zero)
        )
        dtype = scales.dtype if scales.dtype in (jnp.float16, jnp.bfloat16) else jnp.float32
        element = Integer(bits, signed=False)
        return affine.to_qarray(
            codes, element, scale, points, 0 if contract is None else contract, dtype
        )

    def unread(self) -> list[str]:
        """Constants of low-bit types that no reader took."""
        small = {dtype for dtype in affine.ELEMENTS if dtype.itemsize == 1}
        codes = {self.onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in small}
        return [
            name
            for name, t in self.constants.items()
            if t.data_type in codes
            and len(t.dims) > 1
            and math.prod(t.dims) > 1
            and name not in self.used
        ]


def _quantize_linear(
    x: np.ndarray, scale: Blocked, zero: Blocked | None, element: Any, dtype: Any
) -> np.ndarray:
    """QuantizeLinear, which divides in the type of its scale, on a constant."""
    each = (1,) * x.ndim
    steps = scale.refined(each, x.shape)
    with np.errstate(all="ignore"):
        y = (x.astype(np.float32) / steps.astype(np.float32)).astype(x.dtype).astype(np.float64)
    if not isinstance(element, Integer):
        return np.asarray(np.clip(y, *element.range)).astype(dtype).view(np.uint8)
    y = np.rint(np.nan_to_num(y)) + (zero.refined(each, x.shape) if zero else 0)
    return np.asarray(np.clip(y, *element.code_range)).astype(element.dtype)


def _load(path: str | os.PathLike[str]) -> Any:
    onnx = import_onnx()
    from google.protobuf.message import DecodeError

    if os.stat(path).st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the {MAX_BYTES} bytes that an ONNX file can have.")
    try:
        return onnx.load(os.fspath(path), format="protobuf")
    except DecodeError:
        raise ValueError("it is not an ONNX model, or it is cut short.") from None
    except (onnx.checker.ValidationError, TypeError, RuntimeError) as error:
        raise ValueError(f"its external data cannot be read: {error}") from None


def read(model: Any, *, contract: Mapping[str, Axes] | None = None) -> dict[str, QArray]:
    """The quantized constants of a model, with the values that its operators give them.

    Each has the shape of the float tensor that it replaced, and that tensor's name: suffixes such
    as `_quantized` and `_Q4` are dropped.

    Args:
        model: A path, or a `ModelProto`.
        contract: The axes to be contracted, by name. They decide only how codes are stored, and
            by default are those of the operator that takes the tensor.

    Raises:
        ValueError: If the model is malformed. It names the file, tensor and field.

    Example:
        >>> import jaxquant as jq
        >>> q = jq.quantize(np.ones((64, 8), np.float32), "int4/32", axis=0)
        >>> read(jq.interchange.onnx.from_qarray(q, "w").model())
        {'w': QArray(float32[64,8], int4/32, 320 bytes)}
    """
    if not isinstance(contract, Mapping | None):
        raise TypeError(f"contract maps names to axes, as in {{'w': 0}}, but got {contract!r}.")
    is_path = isinstance(model, str | os.PathLike)
    if not is_path and not isinstance(model, import_onnx().ModelProto):
        raise TypeError(f"read takes a path or a ModelProto, but got {type(model).__name__}.")
    source, contract = os.fspath(model) if is_path else "the model", contract or {}
    try:
        model = _load(model) if is_path else model
        if not model.HasField("graph"):
            raise ValueError("it is not an ONNX model: it has no graph.")
    except ValueError as error:
        raise ValueError(f"Cannot read {source}: {error}") from None
    parts, weights = _Model(model), {}  # type: ignore[var-annotated]
    found = [(node, name) for node in parts.nodes if (name := parts.weight_of(node)) is not None]
    shortened = collections.Counter(_SUFFIX.sub("", str(name)) for name in {n for _, n in found})
    for node, stored in found:
        name = _SUFFIX.sub("", str(stored))
        name = name if shortened[name] == 1 else str(stored)
        readers = {"DequantizeLinear": parts.dequantize_linear, "MatMulNBits": parts.matmul_nbits}
        try:
            q = readers.get(node.op_type, parts.integer_op)(node, contract.get(name))  # type: ignore[operator]
        except ValueError as error:
            raise ValueError(f"Cannot read {source}: in tensor {name!r}, {error}") from None
        # One constant may feed several nodes. With other parameters it is another tensor.
        if name in weights and np.array_equal(weights[name], q):
            continue
        weights[node.output[0] if name in weights else name] = q
    if unknown := [name for name in contract if name not in weights]:
        warn(f"The keys {some(unknown)} of contract= match none of {some(list(weights))}.")
    if unread := parts.unread():
        warn(f"In {source}, {some(unread)} may be quantized, but no known operator takes them.")
    return weights
