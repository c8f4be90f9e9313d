"""Products through the decorator, and what they must equal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.backends.cpu.isa import ISAS
from jaxquant.formats import Grid
from jaxquant.formats.static import Static
from jaxquant.plan import SiteStatic
from tests.formats.common import assert_is_product, normal, same_bits

# One or more of each way to decode, to scale and to sum.
EXACT = ["int8", "uint8", "int3", "w=s4:half,a=uint8", "w=e2m1,a=int7", "w=int4,a=int8/tensor"]
BLOCKED = ["w=int4/128,a=int8", "mxfp4", "nvfp4", "mxfp6", "w=q4_k,a=int8", "w=q6_k,a=q8_0"]
BLOCKED += ["w=uint8/32,a=int8", "w=iq4_xs,a=int8", "w=s1,a=int4/48", "w=u4:offset,a=int8"]
BLOCKED += ["nvfp4:divided"]
FLOATS = ["w=int4/128", "nf4", "fp8", "mxfp8_e5m2", "mxfp6_e3m2", "uint4/64", "w=uint8"]
FLOATS += ["w=int5/16", "w=q2_k", "fp8/128x128", "w=e4m3fnuz", "w=e2m1fn/8", "w=s7:unscaled"]
EVERY_ISA = [pytest.param(name, marks=pytest.mark.slow) for name in ISAS]


def dense(w, x):
    return x @ w


def on(backend, spec, fn=dense):
    """`fn` under a new identity, so that no earlier lowering is used again."""
    return jq.with_precision(spec, backend=backend)(lambda *args: fn(*args))


def check(spec, m, k, n, seed=0):
    x, w = normal(m, k, seed=seed), normal(k, n, seed=seed + 1)
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    small = jq.quantize(w, weights, axis=0)
    result = on("cpu", spec)(small, x)
    if spec in EXACT:
        assert same_bits(result, on("xla", spec)(small, x))
    assert_is_product(result, jq.quantize(x, activations) if activations else x, small)
    return result, x, w


def each(weights, x):
    return [x @ w for w in weights]


def check_siblings(spec, m, k=160):
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    small, x = (
        [jq.quantize(normal(k, n, seed=n), weights, axis=0) for n in (70, 65, 81)],
        normal(m, k),
    )
    for w, result in zip(small, on("cpu", spec, each)(small, x), strict=True):
        assert_is_product(result, jq.quantize(x, activations) if activations else x, w)
        assert same_bits(result, on("cpu", spec)(w, x))
    return small, x


def convolution(options):
    def convolve(w, x):
        return lax.conv_general_dilated(x, w, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)

    return convolve


# The input's shape, the kernel's, and the options.
CONVOLUTIONS = {
    "plain": ((2, 9, 8, 5), (3, 3, 5, 7), {"window_strides": (1, 1), "padding": "SAME"}),
    "dilated": (
        (1, 9, 8, 3),
        (2, 3, 3, 70),
        {"window_strides": (2, 1), "padding": ((1, -1), (0, 2))}
        | {"rhs_dilation": (2, 2), "lhs_dilation": (1, 2)},
    ),
    "grouped": (
        (2, 6, 6, 12),
        (3, 2, 4, 6),
        {"window_strides": (1, 2), "padding": "VALID", "feature_group_count": 3},
    ),
    "batches": (
        (4, 5, 5, 3),
        (2, 2, 3, 6),
        {"window_strides": (1, 1), "padding": "VALID", "batch_group_count": 2},
    ),
    "sparse": ((1, 9, 8, 70), (1, 1, 70, 5), {"window_strides": (2, 2), "padding": "VALID"}),
    "depthwise": (
        (2, 7, 6, 21),
        (3, 3, 1, 42),
        {"window_strides": (2, 1), "padding": "SAME", "feature_group_count": 21},
    ),
}


def check_convolution(name, spec="int8"):
    *shapes, options = CONVOLUTIONS[name]
    x, w = (normal(*shape) for shape in shapes)
    ours, theirs = (on(b, spec, convolution(options))(w, x) for b in ("cpu", "xla"))
    assert same_bits(ours, theirs) and not same_bits(ours, convolution(options)(w, x))


def check_static_convolution(name, spec="int8"):
    """Some of its input saturates, and two entries are NaN."""
    *shapes, options = CONVOLUTIONS[name]
    (x, w), fn = (normal(*shape) for shape in shapes), convolution(options)
    x[0, 1:3, 2, 0], x[-1, -1, -1, -1] = np.nan, np.inf
    static = SiteStatic(Static(Grid(0.02, 99 if spec == "uint8" else None)))
    statics = {jq.contractions(fn, spec, w, x)[0].name: static}
    ours, theirs = (
        jq.with_precision(jq.Plan(spec, backend=b).with_statics(statics))(fn)(w, x)
        for b in ("cpu", "xla")
    )
    np.testing.assert_array_equal(ours, theirs)
    reached = fn(np.ones_like(w), np.isnan(x).astype(x.dtype)) > 0
    assert reached.any() and np.array_equal(np.isnan(ours), reached)


def check_ozaki(spec, dtype, m, k, n):
    x, w = normal(m, k).astype(dtype), normal(k, n, seed=1).astype(dtype)
    x[0] *= 2.0**-90
    x[-1, -1] = np.inf
    with jax.enable_x64(True):
        ours, theirs = (on(b, spec, jnp.matmul)(x, w) for b in ("cpu", "xla"))
    np.testing.assert_array_equal(ours, theirs)
    assert np.isfinite(ours[:-1]).all() and not np.array_equal(ours[:-1], x[:-1] @ w)
