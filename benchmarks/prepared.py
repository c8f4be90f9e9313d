"""Products with prepared weights, as speed-ups over float32, beside Qwix and ONNX Runtime.

Run `python -m benchmarks.prepared`. Every figure includes rounding the activations, but for "bare":
the int8 product alone, which bounds what an int8 format can reach. A peer that is not installed
is left out.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.comparison import Candidate, compare, megabytes, product_error
from benchmarks.timing import Row, installed, publish
from jaxquant.backends import Dispatcher, Target
from jaxquant.contraction import Contraction

SHAPES = ((2048, 2048, 2048), (512, 768, 3072), (8, 4096, 4096), (1, 4096, 11008))
SPECS = ("int8", "w=int4/128,a=int8", "w=int4/128")
FORMATS = ("int8", "uint8", "fp8", "fp8_e5m2", "mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2")
FORMATS += ("mxfp4", "mxint8", "nvfp4", "nf4", "w=int4/128", "w=int4/128,a=int8")
BLOCK = 128
MATMUL = (((1,), (0,)), ((), ()))


def dense(w: Any, x: jax.Array) -> jax.Array:
    return x @ w


def bare(small: jq.QArray, x: jax.Array) -> Candidate:
    """The fastest int8 product that the xla backend has."""
    c = Contraction(x.shape, small.codes.shape, (((1,), (1,)), ((), ())), x.dtype)
    platform = jax.default_backend()
    dot = functools.partial(
        Dispatcher("xla", Target({"gpu": "cuda"}.get(platform, platform))).dot, c
    )
    return Candidate.compiled(dot, jq.quantize(x, "int8").codes, small.codes, comparable=False)


def qwix_run(spec: str, w: jax.Array, x: jax.Array) -> Candidate:
    import qwix

    tiles = {} if spec == "int8" else {0: BLOCK}
    dtype = jnp.int4 if tiles else jnp.int8
    small = jax.jit(lambda w: qwix.quantize(w, dtype, channelwise_axes=[1], tiled_axes=tiles))(w)

    def product(small: Any, x: jax.Array) -> jax.Array:
        lhs = qwix.quantize(x, jnp.int8, channelwise_axes=[0]) if "int8" in spec else x
        return qwix.dot_general(lhs, small, MATMUL)

    return Candidate.compiled(product, small, x)


def onnx_run(spec: str, small: jq.QArray, x: jax.Array) -> Candidate:
    """DynamicQuantizeMatMul for int8, and MatMulNBits for int4, on our codes and scales."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    (k, n), codes = small.shape, np.asarray(small.codes)
    if spec == "int8":
        operation, codes, options = "DynamicQuantizeMatMul", codes.T, {}
    else:
        operation, codes = "MatMulNBits", (codes ^ 0x88).reshape(n, -1, BLOCK // 2)
        level = 4 if "int8" in spec else 1
        options = {"K": k, "N": n, "bits": 4, "block_size": BLOCK, "accuracy_level": level}
    node = helper.make_node(operation, ["x", "w", "s"], ["y"], domain="com.microsoft", **options)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    constants = {"w": codes, "s": np.asarray(small.scale).ravel()}
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "dense", *ends, tensors)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    # Spinning threads would take the cores from the next candidate.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    feed = {"x": np.asarray(x)}
    memory = {"operands MB": megabytes([feed, constants])}
    return Candidate(lambda: session.run(None, feed)[0], memory)


def measure(
    shape: Sequence[int], rounds: int, specs: Sequence[str] = SPECS, peers: bool = True
) -> list[Row]:
    (m, k, n), rng = shape, np.random.default_rng(0)
    x, w = (jnp.asarray(rng.standard_normal(size, np.float32)) for size in ((m, k), (k, n)))
    native = jax.default_matmul_precision("highest")(dense)
    candidates = {"float32": Candidate.compiled(native, w, x)}
    for spec in specs:
        small = jq.quantize_weights(dense, spec, w, x)
        candidates[spec] = Candidate.compiled(jq.with_precision(spec)(dense), small, x)
        if peers and installed("qwix"):
            candidates[f"Qwix {spec}"] = qwix_run(spec, w, x)
        if peers and installed("onnx", "onnxruntime"):
            candidates[f"ONNX Runtime {spec}"] = onnx_run(spec, small, x)
        if peers and spec == "int8":
            candidates["bare int8 product"] = bare(small, x)
    return compare("×".join(map(str, shape)), candidates, product_error(x, w), rounds)


def scaled(shape: Sequence[int], size: int) -> list[int]:
    """A shape made for `size` 2048, at another size. A few rows stay, and so do whole blocks."""
    return [n if n < BLOCK else max(n * size // 2048 // BLOCK, 1) * BLOCK for n in shape]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rows", type=int, nargs="*", help="only the shapes with these M")
    parser.add_argument("--json", help="also write the rows to this file")
    options = parser.parse_args()
    shapes = [shape for shape in SHAPES if not options.rows or shape[0] in options.rows]
    publish([row for shape in shapes for row in measure(shape, options.rounds)], options.json)


if __name__ == "__main__":
    main()
