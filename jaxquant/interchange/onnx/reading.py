"""Finds the quantized weights of a model: in QDQ form, in MatMulNBits, or in integer operators."""

import collections
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._util.warnings import explained, some, warn
from jaxquant.formats import QArray
from jaxquant.interchange import affine
from jaxquant.interchange.onnx import operators
from jaxquant.interchange.onnx.graph import Graph, Node, dtype_of, import_onnx, input_of, load
from jaxquant.interchange.tensors import Axes

_SUFFIX = re.compile(r"(_quantized|(_DQ)?_Q[248](G[0-9]+)?)$")
_SKIP = "To read the model without a tensor, list it in skip= (for inspect, --skip)."
# For each operator, the input that is its weight.
_WEIGHTS = {"DequantizeLinear": 0, "MatMulNBits": 1}
_WEIGHTS |= {op: inputs[0] for op, inputs in operators.INTEGER_OPS.items()}
_ON_CONSTANTS: dict[str, Callable[[Graph, Node], np.ndarray]] = {
    "QuantizeLinear": operators.quantize_linear,
    "DequantizeLinear": lambda graph, node: np.asarray(
        operators.dequantize_linear(graph, node, cast=False).dequantize()
    ),
}


def _weight_of(graph: Graph, node: Node) -> str | None:
    """The constant that a node takes as a quantized weight, if it does."""
    if node.op_type not in _WEIGHTS:
        return None
    takers = graph.takers[node.output[0]]
    if takers and all(t.op_type in _ON_CONSTANTS and i == 1 for t, i in takers):
        return None  # It makes another tensor's scales.
    name = input_of(node, _WEIGHTS[node.op_type])
    return name if name in graph.fixed else None


def _is_direct(graph: Graph, node: Node, name: str) -> bool:
    """Whether the file holds the codes, or the floats of a QuantizeLinear pair."""
    maker = graph.makers.get(name)
    if maker and (maker.op_type, node.op_type) == ("QuantizeLinear", "DequantizeLinear"):
        name = input_of(maker, 0)
    return name in graph.tensors


def _tensor(graph: Graph, node: Node, stored: str, contract: Axes) -> QArray:
    if node.op_type in operators.INTEGER_OPS:
        return operators.integer_op(graph, node, contract, _SUFFIX.sub("", stored))
    if node.op_type == "MatMulNBits":
        return operators.matmul_nbits(graph, node, contract)
    return operators.dequantize_linear(graph, node, contract)


def _unread(graph: Graph) -> list[str]:
    """Matrices of low-bit types that no operator took."""
    small = {dtype for dtype in affine.ELEMENTS if dtype.itemsize == 1}
    return [
        name
        for name, t in graph.tensors.items()
        if name not in graph.used
        and len(t.dims) > 1
        and math.prod(t.dims) > 1
        and dtype_of(t.data_type) in small
    ]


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
            q = _tensor(graph, node, stored, contract.get(name))
        # One constant may feed several nodes. With other parameters it is another tensor.
        if not (name in weights and np.array_equal(weights[name], q, equal_nan=True)):
            weights[node.output[0] if name in weights else name] = q
    if unread := [name for name in _unread(graph) if name not in skip]:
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
    if not is_path and not isinstance(model, import_onnx().ModelProto):
        raise TypeError(f"read takes a path or a ModelProto, but got {type(model).__name__}.")
    source, contract = os.fspath(model) if is_path else "the model", contract or {}
    with explained(f"Cannot read {source}: "):
        model = load(model) if is_path else model
        if not model.HasField("graph"):
            raise ValueError("it is not an ONNX model: it has no graph.")
        graph = Graph(model, Path(source).parent if is_path else None, _ON_CONSTANTS)
        weights = _weights(graph, contract, skip)
    if unknown := [name for name in contract if name not in weights]:
        warn(f"The keys {some(unknown)} of contract= match none of {some(list(weights))}.")
    return weights
