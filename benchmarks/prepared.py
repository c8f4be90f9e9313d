"""Products with prepared weights, as speed-ups over float32, beside ONNX Runtime and Qwix.

Run `python -m benchmarks.prepared`. Every figure includes rounding the activations. A peer that is
not installed is left out.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.comparison import Candidate, compare, megabytes, product_error, session
from benchmarks.timing import Row, installed, publish, race, spread

ONE_ROW = (1, 4096, 11008)
SHAPES = ((2048, 2048, 2048), (512, 768, 3072), (8, 4096, 4096), ONE_ROW)
# No tile, vector or block divides these.
SHAPES += ((333, 1100, 1777), (3, 2900, 5003))
SPECS = ("int8", "w=int4/128,a=int8", "w=int4/128")
FORMATS = ("int8", "uint8", "fp8", "fp8_e5m2", "mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2")
FORMATS += ("mxfp4", "mxint8", "nvfp4", "nf4", "w=int4/128", "w=int4/128,a=int8")
FORMATS += ("int3", "w=int3/128,a=int8")
BLOCK = 128
# A small language model's layer: K, and the N of each product that follows it.
LAYER = ((576, (576, 192, 192)), (576, (576,)), (576, (1536, 1536)), (1536, (576,)))
LAYER_SPECS = ("int8", "w=s4/32:scale(f16),a=int8", "w=nf4", "w=uint4/64")
MATMUL = (((1,), (0,)), ((), ()))


def dense(w: Any, x: jax.Array) -> jax.Array:
    return x @ w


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
    from onnx import TensorProto, helper, numpy_helper

    (k, n), codes = small.shape, np.asarray(small.codes)
    if spec == "int8":
        operation, codes, options = "DynamicQuantizeMatMul", codes.T, {}
    else:
        whole = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (BLOCK // 2))))
        operation, codes = "MatMulNBits", (whole ^ 0x88).reshape(n, -1, BLOCK // 2)
        level = 4 if "int8" in spec else 1
        options = {"K": k, "N": n, "bits": 4, "block_size": BLOCK, "accuracy_level": level}
    node = helper.make_node(operation, ["x", "w", "s"], ["y"], domain="com.microsoft", **options)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    constants = {"w": codes, "s": np.asarray(small.scale).ravel()}
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "dense", *ends, tensors)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    peer = session(model.SerializeToString())
    feed = {"x": np.asarray(x)}
    memory = {"operands MB": megabytes([feed, constants])}
    return Candidate(lambda: peer.run(None, feed)[0], memory)


def _operands(shape: Sequence[int]) -> tuple[jax.Array, jax.Array, dict[str, Candidate]]:
    """Normal x and w, and their float32 product as the first candidate.

    XLA's product with a single row is very slow on some versions, so the fastest way is the one
    to beat: with the weight stored either way, or with that row repeated.
    """
    (m, k, n), rng = shape, np.random.default_rng(0)
    x, w = (jnp.asarray(rng.standard_normal(size, np.float32)) for size in ((m, k), (k, n)))
    highest = jax.default_matmul_precision("highest")
    ways = {
        "(K, N)": Candidate.compiled(highest(dense), w, x),
        "(N, K)": Candidate.compiled(highest(lambda w, x: x @ w.T), w.T, x),
    }
    if m == 1:
        twice = highest(lambda w, x: jax.lax.optimization_barrier(jnp.tile(x, (2, 1)) @ w)[:1])
        ways["as two rows"] = Candidate.compiled(twice, w, x)
    times = race({name: way.run for name, way in ways.items()}, rounds=3)
    name = min(times, key=lambda name: times[name].median)
    return x, w, {"float32": Candidate(ways[name].run, {"backend": name, **ways[name].facts})}


def measure(shape: Sequence[int], rounds: int, qwix: bool = False) -> list[Row]:
    """Each of `SPECS` on the backend that "auto" picks, on XLA, and in the peers."""
    x, w, candidates = _operands(shape)
    rivals = {}
    for spec in SPECS:
        peer = f"ONNX Runtime {spec}"
        for name, backend in ((spec, "auto"), (f"{spec} on xla", "xla")):
            candidates[name], rivals[name] = Candidate.prepared(dense, spec, w, x, backend), peer
        if installed("onnx", "onnxruntime"):
            candidates[peer] = onnx_run(spec, jq.quantize_weights(dense, spec, w, x), x)
        if qwix and (spec == "int8" or len(w) % BLOCK == 0) and installed("qwix"):
            candidates[f"Qwix {spec}"] = qwix_run(spec, w, x)
    work = "×".join(map(str, shape))
    return compare(work, candidates, product_error(x, w), rounds, rivals, "over ONNX Runtime")


def formats(shape: Sequence[int], rounds: int) -> list[Row]:
    """Each of `FORMATS`, beside float32 and beside our int8."""
    x, w, candidates = _operands(shape)
    candidates |= {spec: Candidate.prepared(dense, spec, w, x) for spec in FORMATS}
    work, rivals = "×".join(map(str, shape)), dict.fromkeys(FORMATS, "int8")
    return compare(work, candidates, product_error(x, w), rounds, rivals, "over int8")


def short_rows(depth: int, rounds: int) -> list[Row]:
    """One row through many small products, beside one large int8 product that only streams."""

    def model(layers: Any, x: jax.Array) -> jax.Array:
        for weights in layers:
            for (k, _), group in zip(LAYER, weights, strict=True):
                row = jnp.tanh(x[:, :k])
                x = jnp.concatenate([row @ w for w in group], 1)
        return x

    rng = np.random.default_rng(0)
    layer = [[rng.standard_normal((k, n), np.float32) for n in ns] for k, ns in LAYER]
    x, large = jnp.ones((1, 576)), jq.quantize(jnp.ones((4096, 864 * depth)), "int8", axis=0)
    stream = Candidate.compiled(jq.with_precision("int8")(dense), large, jnp.ones((1, 4096)))
    candidates = {"one large product": stream}
    for spec in LAYER_SPECS:
        small = jq.quantize_weights(model, spec, [layer], x)[0]
        layers = [jax.tree.map(jnp.copy, small) for _ in range(depth)]
        candidates[spec] = Candidate.compiled(jq.with_precision(spec)(model), layers, x)
    times = race({name: candidate.run for name, candidate in candidates.items()}, rounds, 0.1)
    rows: list[Row] = []
    for name, timing in times.items():
        size = candidates[name].facts["operands MB"]
        share = timing.speedup_over(times["one large product"]) * size / stream.facts["operands MB"]
        row = {"work": f"{7 * depth} products", "candidate": name, "ms": timing.median * 1e3}
        rows.append(
            row | {"spread": spread(timing), "MB": size, "share of its bytes a second": share}
        )
    return rows


def scaled(shape: Sequence[int], size: int) -> list[int]:
    """A shape made for `size` 2048, at another size. A few rows stay, and so does a part block."""
    return [
        n if n < BLOCK else max(n * size // 2048 // BLOCK, 1) * BLOCK + n % BLOCK for n in shape
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rows", type=int, nargs="*", help="only the shapes with these M")
    parser.add_argument("--qwix", action="store_true", help="add Qwix, which takes minutes")
    parser.add_argument("--json", help="also write the rows to this file")
    options = parser.parse_args()
    shapes = [shape for shape in SHAPES if not options.rows or shape[0] in options.rows]
    rows = [row for shape in shapes for row in measure(shape, options.rounds, options.qwix)]
    publish(rows, options.json)


if __name__ == "__main__":
    main()
