"""Finds a model's quantized weights, and reads each with the meaning that its operator gives it."""

import collections
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._util.extras import optional
from jaxquant._util.warnings import explained, some, warn
from jaxquant.formats import Integer, QArray
from jaxquant.formats.blocks import counts
from jaxquant.interchange import affine
from jaxquant.interchange.bits import unpack
from jaxquant.interchange.onnx.graph import Graph, Node, attribute, dtype_of, input_of
from jaxquant.interchange.tensors import Axes, Blocked, Shape

_SUFFIX = re.compile(r"(_quantized|(_DQ)?_Q[248](G[0-9]+)?)$")
_SKIP = "To read the model without a tensor, list it in skip= (for inspect, --skip)."
# For each integer operator, the inputs that are its weight, the scale and the zero point.
_INTEGER_OPS = {
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 4, 5)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (1, None, 3)),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulIntegerToFloat": (1, 3, 5),
}
_MAX_FACTORS = 4
_REAL = (jnp.floating, jnp.integer)


def _spread(values: np.ndarray, shape: Shape, axis: int, size: int, field: str) -> Blocked:
    """A scale or zero point as a `Blocked`, by DequantizeLinear's `axis` and `block_size`."""
    if values.size == 1:
        return Blocked.of(values, (None,) * len(shape), shape)
    if not -len(shape) <= axis < len(shape) or size < 0:
        raise ValueError(f"its 'axis' is {axis} and 'block_size' {size}, but its shape is {shape}.")
    axis %= len(shape)
    block = tuple((size or 1) if a == axis else 1 if size else None for a in range(len(shape)))
    needed = counts(shape, block) if size else (shape[axis],)
    if values.shape != needed:
        raise ValueError(f"its {field!r} has shape {values.shape}, but must have {needed}.")
    return Blocked.of(values, block, shape)


def _by_channel(values: np.ndarray, shape: Shape, axis: int, field: str) -> Blocked:
    """An integer operator's scale or zero point: per tensor, channel, or column of each matrix."""
    if axis == 0 or values.size == (1, *values.shape)[-1]:
        return _spread(values.ravel(), shape, axis, 0, field)
    own = ((1,) * len(shape) + values.shape)[-len(shape) :]
    fits = all(n in (1, m) for n, m in zip(own, shape, strict=False)) and own[-2:-1] == (1,)
    if not (fits and axis and np.prod(own) == values.size):
        raise ValueError(f"its {field!r} has shape {values.shape}, but it has {shape}.")
    return Blocked.of(values, tuple(1 if n > 1 else None for n in own), shape)


def _unpacked(data: np.ndarray, rows: int, count: int, bits: int, field: str) -> np.ndarray:
    """The first `count` codes of each row of bytes."""
    if data.dtype != np.uint8 or data.size % rows or data.size // rows * 8 < count * bits:
        raise ValueError(
            f"its {field!r} is {data.dtype}{data.shape}, not {rows} rows of {count} codes."
        )
    return unpack(data.reshape(rows, -1), bits, count)


def _dtype(node: Node, name: str, default: DTypeLike | None) -> np.dtype:
    code = attribute(node, name, 0)
    if (dtype := dtype_of(code) if code else np.dtype(default)) is None:
        raise ValueError(f"its {name!r} has the unknown value {code}.")
    return dtype


def _numbers(
    graph: Graph, name: str, field: str, kinds: Sequence[type] = (jnp.floating,)
) -> np.ndarray:
    values = graph.array(name, field)
    if not any(jnp.issubdtype(values.dtype, kind) for kind in kinds):
        raise ValueError(f"its {field!r} is of type {values.dtype}, and not a float.")
    return values


def _linear(
    graph: Graph, node: Node, scales: np.ndarray, shape: Shape
) -> tuple[Blocked, Blocked | None]:
    """The scales and zero points of QuantizeLinear or DequantizeLinear."""
    sharing, zero = (attribute(node, "axis", 1), attribute(node, "block_size", 0)), None
    if name := input_of(node, 2):
        zero = _spread(_numbers(graph, name, "zero_point", _REAL), shape, *sharing, "zero_point")
    return _spread(scales, shape, *sharing, "scale"), zero


def _contracted(node: Node, index: int, rank: int) -> Axes:
    """The axes of an input that a node contracts, in the order in which JAX's sites do."""
    op = str(node.op_type)  # Damaged text comes as bytes.
    if "Conv" in op and op != "ConvTranspose" and index and rank > 2:
        return (*range(2, rank), 1)
    if "Gemm" in op and rank == 2:
        flipped = attribute(node, "transB" if index else "transA", 0)
        return int(bool(flipped) == bool(index))
    return (-2 if index and rank > 1 else -1) if "MatMul" in op and rank else None


def _quantize_linear(graph: Graph, node: Node) -> np.ndarray:
    """Constant-folds a QuantizeLinear node, and returns the codes in their own type.

    Without `precision`, the specification divides in the scale's type, and ONNX's reference in the
    wider of both types. They differ only for an `x` wider than its scale. We follow the reference.
    """
    x = _numbers(graph, input_of(node, 0), "x", _REAL)
    scales = _numbers(graph, input_of(node, 1), "scale", _REAL)
    dtype = _dtype(node, "output_dtype", np.uint8)
    if input_of(node, 2):
        dtype = graph.array(input_of(node, 2), "zero_point").dtype
    element = affine.plain_codes(np.zeros((), dtype))[1]
    scale, zero = _linear(graph, node, scales, x.shape)
    each = (1,) * x.ndim
    steps = scale.refined(each, x.shape)
    points = zero.refined(each, x.shape).astype(np.float64) if zero else 0
    with np.errstate(all="ignore"):
        if attribute(node, "precision", 0):
            if not jnp.issubdtype(precision := _dtype(node, "precision", None), jnp.floating):
                raise ValueError(f"its 'precision' is {precision}, and not a float type.")
            x, steps = x.astype(precision), steps.astype(precision)
        y = np.asarray(x / steps, np.float64)
        if isinstance(element, Integer):
            y = np.clip(np.rint(np.nan_to_num(y)) + points, *element.code_range)
            return np.asarray(y, np.int64).astype(dtype)
        if np.any(points):
            raise ValueError("its codes are floats, whose zero point must be 0.")
        saturate = attribute(node, "saturate", 1)
        return np.asarray(np.clip(y, *element.range) if saturate else y).astype(dtype)


def _dequantize_linear(graph: Graph, node: Node, contract: Axes, cast: bool = True) -> QArray:
    """Reads a DequantizeLinear node. With `cast`, it absorbs a sole consumer's 16-bit Cast."""
    codes, element = affine.plain_codes(graph.array(input_of(node, 0), "x"))
    scales = _numbers(graph, input_of(node, 1), "scale")
    result = _dtype(node, "output_dtype", scales.dtype if scales.itemsize == 2 else np.float32)
    if not jnp.issubdtype(result, jnp.floating) or result.itemsize < 2:
        raise ValueError(f"its 'output_dtype' is {result}, and not a float of 16 bits or more.")
    takers = graph.takers[node.output[0]]
    if cast and [taker.op_type for taker, _ in takers] == ["Cast"] and result == np.float32:
        narrow = _dtype(takers[0][0], "to", result)
        if narrow in (jnp.float16, jnp.bfloat16):
            result, takers = narrow, graph.takers[takers[0][0].output[0]]
    if contract is None:
        known = (_contracted(taker, index, codes.ndim) for taker, index in takers)
        contract = next((axes for axes in known if axes is not None), None)
    parameters = _linear(graph, node, scales, codes.shape)
    return affine.to_qarray(codes, element, *parameters, contract, result)


def _factors(graph: Graph, node: Node) -> Iterator[list[str]]:
    """Yields what each Mul after `node` multiplies by. A product is split into its factors."""
    for _ in range(_MAX_FACTORS):
        takers = graph.takers[node.output[0]]
        if [taker.op_type for taker, _ in takers] not in (["Cast"], ["Mul"]):
            return
        ((node, index),) = takers
        if node.op_type == "Mul":
            maker = graph.makers.get(other := input_of(node, 1 - index))
            yield list(maker.input) if maker and maker.op_type == "Mul" else [other]


def _later_scale(graph: Graph, node: Node) -> np.ndarray:
    """Finds the weight scale of a MatMulInteger or ConvInteger, which only a later Mul applies."""
    name = _SUFFIX.sub("", graph.origin(input_of(node, 1))) + "_scale"
    if name in graph.tensors:
        return _numbers(graph, name, "scale")
    maker, theirs = graph.makers.get(input_of(node, 0)), ""
    if maker and maker.op_type == "QuantizeLinear" and input_of(maker, 1) in graph.fixed:
        theirs = input_of(maker, 1)
    stages = list(_factors(graph, node))
    own = ([x for x in stage if x in graph.fixed and x != theirs] for stage in stages)
    if not (found := next(filter(None, own), [])):
        raise ValueError(
            f"no constant scales the result of {node.op_type}, so its scale is unknown. Add it to "
            f"the model as the initializer {name!r}."
        )
    scales = [_numbers(graph, x, "scale") for x in found]
    # An activation has one scale, so one for each channel is the weight's.
    scales = [x for x in scales if x.size > 1] or scales
    if len(scales) > 1:
        raise ValueError(f"its scale may be any of {found}. Name it {name!r}.")
    if theirs and not any(theirs in stage for stage in stages):  # The exporter multiplied them.
        return scales[0] / _numbers(graph, theirs, "activation's scale")
    return scales[0]


def _integer_op(graph: Graph, node: Node, contract: Axes) -> QArray:
    weight, scale, zero = _INTEGER_OPS[node.op_type]
    codes, element = affine.plain_codes(graph.array(input_of(node, weight), "weight"))
    axis = 0 if "Conv" in node.op_type or attribute(node, "transB", 0) else -1
    scales = _numbers(graph, input_of(node, scale), "scale") if scale else _later_scale(graph, node)
    steps, points = _by_channel(scales, codes.shape, axis, "scale"), None
    if name := input_of(node, zero):
        values = _numbers(graph, name, "zero_point", _REAL)
        points = _by_channel(values, codes.shape, axis, "zero_point")
    contract = _contracted(node, weight, codes.ndim) if contract is None else contract
    return affine.to_qarray(codes, element, steps, points, contract)


def _matmul_nbits(graph: Graph, node: Node, contract: Axes) -> QArray:
    """Reads a MatMulNBits weight, stored as N rows of packed blocks, as the [K, N] matrix."""
    k, n, size = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits = attribute(node, "bits", 4)
    if bits not in (2, 4, 8) or min(k, n, size) < 1 or size * bits % 8:
        raise ValueError(f"it has K={k}, N={n}, bits={bits} and block_size={size}.")
    if attribute(node, "weight_prepacked", 0):
        raise ValueError(
            "its codes are in the order of a CUDA kernel. Export without 'weight_prepacked'."
        )
    blocks = -(-k // size)
    data = graph.array(input_of(node, 1), "B")
    if data.size != n * blocks * size * bits // 8:
        raise ValueError(f"its 'B' has shape {data.shape}, which is not N={n} rows of K={k}.")
    codes = _unpacked(data, n, k, bits, "B").T
    scales = _numbers(graph, input_of(node, 2), "scales")
    zero = graph.array(input_of(node, 3), "zero_points") if input_of(node, 3) else None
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
    if input_of(node, 4):
        # Reordered inputs scatter each block over K, so each entry takes its own parameters.
        index = graph.array(input_of(node, 4), "g_idx").ravel()[:k]
        listed = index.dtype.kind == "i" and index.size == k
        if not (listed and 0 <= index.min() <= index.max() < blocks):
            raise ValueError(f"its 'g_idx' must name one of {blocks} blocks for each of K={k}.")
        if (index != np.arange(k) // size).any():
            group, block = index, (1, 1)
    scale, points = (
        Blocked.of(x.reshape(n, blocks).T[group], block, (k, n)) for x in (scales, zero)
    )
    dtype = scales.dtype if scales.dtype in (jnp.float16, jnp.bfloat16) else jnp.float32
    contract = 0 if contract is None else contract
    return affine.to_qarray(codes, Integer(bits, signed=False), scale, points, contract, dtype)


def _dequantized(graph: Graph, node: Node) -> np.ndarray:
    return np.asarray(_dequantize_linear(graph, node, None, cast=False).dequantize())


_ON_CONSTANTS = {"QuantizeLinear": _quantize_linear, "DequantizeLinear": _dequantized}
# For each operator, the input that is its weight, and how that is read.
_READERS: dict[str, tuple[int, Callable[[Graph, Node, Axes], QArray]]] = {
    "DequantizeLinear": (0, _dequantize_linear),
    "MatMulNBits": (1, _matmul_nbits),
    **{op: (inputs[0], _integer_op) for op, inputs in _INTEGER_OPS.items()},
}


def _weight_of(graph: Graph, node: Node) -> str | None:
    """The constant that a node takes as a quantized weight, if it does."""
    if node.op_type not in _READERS:
        return None
    takers = graph.takers[node.output[0]]
    if takers and all(t.op_type in _ON_CONSTANTS and i == 1 for t, i in takers):
        return None  # It makes another tensor's scales.
    name = input_of(node, _READERS[node.op_type][0])
    return name if name in graph.fixed else None


def _is_direct(graph: Graph, node: Node, name: str) -> bool:
    """Whether the file stores a weight's codes, or the floats that QuantizeLinear rounds."""
    maker = graph.makers.get(name)
    if maker and (maker.op_type, node.op_type) == ("QuantizeLinear", "DequantizeLinear"):
        name = input_of(maker, 0)
    return name in graph.tensors


def _weights(
    graph: Graph, contract: Mapping[str, Axes], skip: Collection[str]
) -> dict[str, QArray]:
    found = [
        (node, str(graph.origin(name)), _is_direct(graph, node, name))
        for node in graph.nodes
        if (name := _weight_of(graph, node))
    ]
    shortened = collections.Counter(_SUFFIX.sub("", name) for name in {n for _, n, _ in found})
    weights: dict[str, QArray] = {}
    # A tensor's name goes first to a node that takes it as it is stored.
    for node, stored, _ in sorted(found, key=lambda item: not item[2]):
        name = _SUFFIX.sub("", stored)
        name = name if shortened[name] == 1 else stored
        if name in skip or stored in skip:
            graph.used.update(map(graph.origin, node.input))
            continue
        with explained(f"in tensor {name!r}, ", f" {_SKIP}"):
            q = _READERS[node.op_type][1](graph, node, contract.get(name))
        # One constant may feed several nodes. With other parameters it is another tensor.
        if not (name in weights and np.array_equal(weights[name], q, equal_nan=True)):
            weights[node.output[0] if name in weights else name] = q
    # Matrices of low-bit types that no operator took.
    small = {dtype for dtype in affine.ELEMENTS if dtype.itemsize == 1}
    taken = graph.used.union(skip)
    left = {name: t for name, t in graph.tensors.items() if name not in taken}
    matrices = {name: t for name, t in left.items() if len(t.dims) > 1 and math.prod(t.dims) > 1}
    if unread := [n for n, t in matrices.items() if dtype_of(t.data_type) in small]:
        raise ValueError(
            f"{some(unread)} may be quantized, but no known operator takes them. {_SKIP}"
        )
    return weights


def read(
    model: Any, *, contract: Mapping[str, Axes] | None = None, skip: Collection[str] = ()
) -> dict[str, QArray]:
    """The quantized constants of a model, with the values that its operators give them.

    Each has the shape in which its operator takes it, and the name of the stored tensor that it
    comes from: suffixes such as `_quantized` and `_Q4` are dropped.

    Args:
        model: A path, or a `ModelProto`.
        contract: The axes to be contracted, by name. They decide only how codes are stored, and
            by default are those of the operator that takes the tensor.
        skip: The names of tensors to leave out.

    Raises:
        ValueError: If the model is malformed, or a tensor that is or may be quantized cannot be
            read. It names the file, tensor and field.

    Example:
        >>> import jaxquant as jq
        >>> q = jq.quantize(np.ones((64, 8), np.float32), "int4/32", axis=0)
        >>> read(jq.interchange.onnx.from_qarray(q, "w").model())
        {'w': QArray(float32[64,8], int4/32, 320 bytes)}
    """
    if not isinstance(contract, Mapping | None):
        raise TypeError(f"contract maps names to axes, as in {{'w': 0}}, but got {contract!r}.")
    if isinstance(skip, str) or not isinstance(skip, Collection):
        raise TypeError(f"skip is a list of names, but got {skip!r}.")
    is_path = isinstance(model, str | os.PathLike)
    if not is_path and not isinstance(model, optional("onnx").ModelProto):
        raise TypeError(f"read takes a path or a ModelProto, but got {type(model).__name__}.")
    source, contract = os.fspath(model) if is_path else "the model", contract or {}
    with explained(f"Cannot read {source}: "):
        weights = _weights(Graph(model, _ON_CONSTANTS), contract, skip)
    if unknown := [name for name in contract if name not in weights]:
        warn(f"The keys {some(unknown)} of contract= match none of {some(list(weights))}.")
    return weights
