"""Writes a file with every kind of leaf that a release can store, and the values that it gave.

It runs on that release and never on a later one: `PYTHONPATH=RELEASE python make.py VERSION`.
`version-1.safetensors` is from commit 829f851, and `version-2.safetensors` from 082a9fa.
"""

import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq

FORMATS = {
    1: ["u4/16:offset", "s4/16:scale(u4):outer(row)", "vq", "s2:half", "nf4", "f16"],
    2: ["q4_0", "q2_k", "q6_k", "iq4_xs", "nvfp4:mse", "nvfp4:divided", "int4/16:permuted"],
}
PREPARED = ["int8+smooth+rotate", "ozaki1:3", "ozaki2:4"]
ODD_TYPES = ["int4", "float4_e2m1fn", "float8_e4m3fnuz", "complex64", "int64", "bool"]
W = np.float32((np.arange(512).reshape(2, 256) * 37 % 101 - 50) / 16)


def plans(version):
    options = {"backward": ("fp8", "int8"), "weights": (0, "w"), "backend": "xla", "min_flops": 9}
    found = [jq.Plan("int8"), jq.Plan({"*a*": "native", "*": "ozaki2:4"}, **options)]
    if version > 1:
        found += [jq.Plan("w=q4_0", keep_quantized=keep) for keep in (True, False)]
        found += [jq.Plan("w=stored", lookups="int4/32")]
    return found


def plain(version):
    tree = {
        "arrays": [np.array([0, 1, 1]).astype(jnp.dtype(name)) for name in ODD_TYPES],
        "values": (None, True, 2**70, float("-inf"), "é", {3: []}),
        "format": jq.Format.parse("uint4/64"),
        "precision": jq.ContractionPrecision.parse("w=int4/32,a=fp8"),
        "dtype": np.dtype("float16"),
    }
    return tree | ({"complex": 1 - 2j} if version > 1 else {})


def dense(w, x):
    return x @ w.T


def tree(version):
    formats = [name for n in range(1, version + 1) for name in FORMATS[n]]
    arrays = {name: jq.quantize(W[:, : 256 if "q" in name else 32], name) for name in formats}
    small, x = W[:, :32], W[:, 32:64]
    prepared = {spec: jq.quantize_weights(dense, spec, small, x) for spec in PREPARED}
    calibrated = jq.calibrate(dense, "w=int8,a=uint8/tensor+smooth", small, [(x,)])
    found = {"plain": plain(version), "plans": plans(version), "key": jax.random.key(7)}
    if version > 1:
        arrays["given"] = jq.quantize(small, "int8/tensor", scale=0.5)
        found["references"] = [jax.new_ref(jnp.arange(3))] * 2
    return found | {
        "arrays": {name: (q, np.asarray(q)) for name, q in arrays.items()},
        "prepared": {s: (q, jq.with_precision(s)(dense)(q, x)) for s, q in prepared.items()},
        "calibrated": (calibrated, jq.with_precision(calibrated)(dense)(small, 2 * x)),
        "layer": collections.namedtuple("Layer", "bias activation")(W[0, :2], jax.nn.relu),
    }


if __name__ == "__main__":
    jq.save(f"version-{sys.argv[1]}.safetensors", tree(int(sys.argv[1])))
