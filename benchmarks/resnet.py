"""ResNet-18 in int8 beside ONNX Runtime's own static int8 quantization of the same network.

Both calibrate one range for each tensor, on the same images. We pass floats between layers, and
ONNX Runtime passes bytes. Without calibration, we round each window as it comes. The error is that
of the logits, against float32's.
"""

import functools
import itertools
import math
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from benchmarks.comparison import Candidate, compare, relative_error, session
from benchmarks.timing import Row, installed
from examples.resnet import model, photos

SPEC, BATCHES = "int8", (1, 8)
_PEER = "ONNX Runtime int8"


def to_onnx(params: model.Params) -> Any:
    """The network of `model.logits` on normalized NCHW images, with its batch norms folded in."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants, names = [], [], (f"t{i}" for i in itertools.count())

    def node(operation: str, *inputs: Any, **options: Any) -> str:
        own = [x if isinstance(x, str) else next(names) for x in inputs]
        arrays = [(x, name) for x, name in zip(inputs, own, strict=True) if x is not name]
        constants.extend(numpy_helper.from_array(np.asarray(x), name) for x, name in arrays)
        nodes.append(helper.make_node(operation, own, [output := next(names)], **options))
        return output

    def convolve(p: model.Params, norm: model.Params, x: str, stride: int = 1) -> str:
        gain = norm["weight"] * lax.rsqrt(norm["running_var"] + model.EPSILON)
        weight, bias = (
            p["weight"] * gain[:, None, None, None],
            norm["bias"] - norm["running_mean"] * gain,
        )
        return node("Conv", x, weight, bias, strides=[stride] * 2, pads=[weight.shape[2] // 2] * 4)

    x = node("Relu", convolve(params["conv1"], params["bn1"], "images", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in (params[f"layer{i}"] for i in (1, 2, 3, 4)):
        for p in (stage[str(i)] for i in range(len(stage))):
            stride = 2 if "downsample" in p else 1
            y = node("Relu", convolve(p["conv1"], p["bn1"], x, stride))
            if "downsample" in p:
                x = convolve(p["downsample"]["0"], p["downsample"]["1"], x, stride)
            x = node("Relu", node("Add", x, convolve(p["conv2"], p["bn2"], y)))
    x = node("Flatten", node("GlobalAveragePool", x))
    x = node("Gemm", x, params["fc"]["weight"], params["fc"]["bias"], transB=1)
    shapes = {
        "images": ["batch", 3, photos.SIZE, photos.SIZE],
        x: ["batch", len(params["fc"]["bias"])],
    }
    ends = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in shapes.items()]
    graph = helper.make_graph(nodes, "resnet", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _feed(images: np.ndarray) -> dict[str, np.ndarray]:
    return {"images": np.ascontiguousarray(model.normalize(images).transpose(0, 3, 1, 2))}


def _sessions(params: model.Params, sample: np.ndarray) -> dict[str, Any]:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, (_feed(x[None]) for x in sample), None)

    network = to_onnx(params)
    sessions = {"ONNX Runtime float32": session(network.SerializeToString())}
    with tempfile.TemporaryDirectory() as folder:
        path, unsigned = Path(folder, "int8.onnx"), quantization.QuantType.QUInt8
        quantization.quantize_static(
            network, path, Reader(), per_channel=True, activation_type=unsigned
        )
        return sessions | {_PEER: session(path.read_bytes())}


def _temporaries(params: model.Params, images: np.ndarray) -> list[Row]:
    """Each distinct convolution, compiled alone with its weight prepared."""
    sites = jq.contractions(model.logits, SPEC, params, images)
    rows: list[Row] = []
    for lhs, rhs, out in dict.fromkeys((s.lhs_shape, s.rhs_shape, s.out_shape) for s in sites):
        if len(lhs) == 4:
            stride, w, x = lhs[1] // out[1], jnp.ones(rhs), jnp.ones(lhs)
            layer = functools.partial(model.convolution, stride=stride)
            facts = Candidate.prepared(layer, SPEC, w, x).facts
            work = f"{'×'.join(map(str, lhs))} by {'×'.join(map(str, rhs))}, stride {stride}"
            share = facts["workspace MB"] / (4e-6 * math.prod(lhs))
            rows.append({"work": work, "candidate": SPEC, **facts, "workspace over input": share})
    return rows


def measure(rounds: int, params: model.Params | None = None) -> list[Row]:
    params, pictures = params or model.load(), photos.read()
    peers, sample = {}, photos.crops(pictures[1::2], 16)
    static = jq.calibrate(model.logits, SPEC, params, [(x[None],) for x in sample], progress=False)
    if installed("onnx", "onnxruntime"):
        peers = _sessions(params, sample)
    rows: list[Row] = []
    for batch in BATCHES:
        images = photos.crops(pictures[::2], batch)
        on_device, feed = jax.device_put(images), _feed(images)
        candidates = {
            "float32": Candidate.compiled(model.logits, params, on_device),
            SPEC: Candidate.prepared(model.logits, SPEC, params, on_device),
            f"static {SPEC}": Candidate.prepared(model.logits, static, params, on_device),
            f"{SPEC} on xla": Candidate.prepared(
                model.logits, SPEC, params, on_device, backend="xla"
            ),
        }
        rivals = dict.fromkeys(candidates, _PEER)
        for name, peer in peers.items():
            candidates[name] = Candidate(lambda peer=peer, feed=feed: peer.run(None, feed)[0])
        error = relative_error(np.asarray(candidates["float32"].run()))
        rows += compare(
            f"ResNet-18, batch {batch}", candidates, error, rounds, rivals, f"over {_PEER}"
        )
    return rows + _temporaries(params, images)
