"""A `QArray` as initializers and the DequantizeLinear node that gives their values."""

from typing import Any, NamedTuple

import numpy as np

from jaxquant._util.extras import optional
from jaxquant._util.warnings import explained
from jaxquant.formats import Float, Integer, QArray
from jaxquant.interchange import affine

# ONNX Runtime's CPU provider has no DequantizeLinear for float4, which float8 holds exactly.
_TYPES = [element for element in affine.DTYPES if element != Float(2, 1)]


class Fragment(NamedTuple):
    """A part of a graph, with no inputs, that computes one tensor.

    Attributes:
        initializers: `TensorProto`s: the codes, the scales, and any zero points.
        nodes: `NodeProto`s: DequantizeLinear, then a Cast unless the array is float32.
        output: The `ValueInfoProto` of the result.
        opset: The lowest that the nodes need.
    """

    initializers: list[Any]
    nodes: list[Any]
    output: Any
    opset: int

    def model(self) -> Any:
        """A `ModelProto` that holds this alone."""
        helper, name = optional("onnx").helper, self.output.name
        graph = helper.make_graph(self.nodes, name, [], [self.output], self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model_gen_version(graph, opset_imports=opsets)


def from_qarray(q: QArray, name: str) -> Fragment:
    """The initializers and nodes that compute `q.dequantize()` as the tensor `name`.

    Codes go into the smallest ONNX type that holds them exactly. Two levels of scale are
    multiplied out, and blocks on several axes are split into blocks on one.

    Raises:
        ValueError: For float offsets, tables of levels, and smoothed or rotated arrays.

    Example:
        >>> import jaxquant as jq
        >>> fragment = from_qarray(jq.quantize(np.ones((64, 8), "f4"), "int4/32", axis=0), "w")
        >>> [(t.name, list(t.dims)) for t in fragment.initializers], fragment.opset
        ([('w_quantized', [64, 8]), ('w_scale', [2, 8])], 21)
    """
    if not (isinstance(name, str) and name):
        raise TypeError(f"from_qarray takes a QArray and then the tensor's name, not {name!r}.")
    onnx = optional("onnx")
    with explained(f"ONNX cannot express {name!r}, {q}: "):
        tensor, codes = affine.standardized(q, _TYPES, typed_zero=True)
        element = tensor.scalar
        if element == Integer(32) and tensor.offset and tensor.offset.values.any():
            raise ValueError("its codes need 32 bits, which take no zero point.")
    dtype, (block, attributes) = affine.DTYPES[element], affine.onnx_sharing(tensor)
    arrays = {"quantized": codes.view(dtype) if isinstance(element, Float) else codes.astype(dtype)}
    parts = {"scale": (tensor.scale, np.float32), "zero_point": (tensor.offset, dtype)}
    for key, (part, stored) in parts.items():
        if part:
            values = np.asarray(part.refined(block, q.shape)).astype(stored)
            flat = (-1,) if attributes else ()
            arrays[key] = values if "block_size" in attributes else values.reshape(flat)
    initializers = [onnx.numpy_helper.from_array(x, f"{name}_{key}") for key, x in arrays.items()]

    helper, cast = onnx.helper, q.dtype != np.float32
    result = helper.np_dtype_to_tensor_dtype(q.dtype)
    inputs, wide = [t.name for t in initializers], f"{name}_float32" if cast else name
    nodes = [
        helper.make_node("DequantizeLinear", inputs, [wide], f"{name}_dequantize", **attributes)
    ]
    nodes += [helper.make_node("Cast", [wide], [name], f"{name}_cast", to=result)] if cast else []
    opset = 19 if isinstance(element, Float) else {2: 25, 4: 21, 16: 21}.get(element.bits, 13)
    opset = max(opset, 21) if "block_size" in attributes else opset
    output = helper.make_tensor_value_info(name, result, q.shape)
    return Fragment(initializers, nodes, output, opset)
