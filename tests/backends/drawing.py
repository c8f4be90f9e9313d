"""Draws the cases of the differential test: a backend, a product that it must accept, and data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq

# Formats, by the arithmetic that can multiply them.
ROWS = ["int8", "uint8", "int4", "uint4", "int3", "int7", "sint5", "s4:half", "s2:plus1", "e2m1"]
ROWS += ["int8/tensor", "uint6/tensor", "s8:scale(f16)"]
BLOCKS = ["int4/128", "int4/32", "uint4/64", "int8/128", "uint8/32", "int5/16", "int2/48", "s1/64"]
BLOCKS += ["mxfp4", "mxfp6", "mxint8", "nvfp4", "nvfp4:divided", "nvfp4:mse", "int8/16x32"]
BLOCKS += ["q4_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q6_k", "tq2_0", "u4:offset"]
BLOCKS += ["u8/32:offset", "s4/32:scale(bf16)"]
FP8 = ["fp8", "fp8_e5m2", "fp8/tensor", "fp8/32", "fp8/128x128", "mxfp8", "mxfp8_e5m2"]
FP8 += ["mxfp6_e3m2"]
TABLES = ["nf4", "nl4", "nl3", "iq4_xs", "iq4_nl", "e4m3fnuz", "e2m1fn/8", "lut(-1;0;0.25;2)"]
ONLY_XLA = ["int16", "uint16/64", "s12", "s8:half", "s4/64:scale(u4):outer(row)", "u8:zp(s32)"]
ONLY_XLA += ["int4/6", "int3/20", "bf16", "vq(2;4;8x32;s8)"]
# The weights that kernels decode in registers, against floats.
NIBBLES = ["int4", "uint4", "s4:half", "int4/128", "uint4/64", "q4_0", "q4_k", "u4:offset"]
# The GPU's few-row kernel takes all formats of 4 and 8 bits. The first have exact int32 sums.
WHOLE = ["int8", "uint8", "int4", "uint4", "int8/tensor", "s8:scale(f16)"]
SCALED = ["int4/128", "int4/32", "uint4/64", "q4_0", "q4_1", "q4_k", "u4:offset", "int8/128"]
SCALED += ["uint8/32", "q8_0", "u8/32:offset", "s4/32:scale(bf16)", "int8/16x32", "mxint8", "mxfp4"]
SCALED += ["nvfp4", "nvfp4:divided", "nf4", "nl4", "iq4_xs", "fp8", "fp8_e5m2", "fp8/128x128"]
SCALED += ["mxfp8", "mxfp8_e5m2", "e4m3fnuz", "e2m1fn/8", "int4/8", "uint8/48", "s4/24:half"]
SCALED += ["u8/64:zp(s32)", "u4/16:zp(code;64)", "int4/32:scale(e5m2)", "e3m4/32"]
ONLY_BY_FLOATS = ["s4:half", "s8:plus1", "e2m1", "u8:zp(s32)", "s4/64:scale(u4):outer(row)"]
OZAKI = ["ozaki", "ozaki", "ozaki1", "ozaki2:9+guard", "ozaki1:4+guard", "exact"]

OPERATIONS = ["dot", "batched", "ragged", "grouped", "depthwise", "dx", "dw"]
PATTERNS = ["normal", "one-signed", "sparse"]
# Which entries share a power of two, drawn from the type's whole range.
EXPONENTS = ["none", "all", "opposite", "axis", "each"]


@dataclasses.dataclass(frozen=True)
class Case:
    """One program. Its `repr` is the code that makes it.

    Attributes:
        backend: "auto", "xla", "xla:DEVICE", "cpu:INSTRUCTION_SET", "interpret:DEVICE", or
            "emulate:gpu" for the few-row kernel. On an accelerator, "pallas:KIND".
        sizes: The batch or the groups, and M, K and N of each. A convolution comes near them.
        layout: The order of the axes of x and of w, as letters. The lhs comes first.
        seed: Of the data, and of a convolution's options.
    """

    backend: str
    spec: str
    operation: str = "dot"
    sizes: tuple[int, int, int, int] = (1, 3, 256, 20)
    dtype: str = "float32"
    prepared: bool = False
    layout: str = "mk,kn"
    seed: int = 0

    @property
    def formats(self):
        """Of w and of x, or None for an emulated product."""
        emulated = self.spec.startswith(("ozaki", "exact"))
        return None if emulated else jq.ContractionPrecision.parse(self.spec).formats


# An accelerator's own kernels take what their simulations take.
_SIMULATED = {"pallas:gemv": "emulate", "pallas:gpu": "interpret", "pallas:tpu": "interpret"}


def pick(rng, options):
    return options[rng.integers(len(options))]


def _formats(rng, backend, dtype):
    """The names of a pair that the manual says this backend takes."""
    family, _, device = backend.partition(":")
    family = _SIMULATED.get(backend, family)
    if family in ("cpu", "interpret") and dtype == "float64":
        return pick(rng, ROWS), pick(rng, ROWS)
    if family == "emulate":
        floats = WHOLE + SCALED + ONLY_BY_FLOATS, [None]
        pairs = floats, floats, (WHOLE, WHOLE), (SCALED, WHOLE + SCALED)
        return tuple(pick(rng, names) for names in pick(rng, pairs))
    if family == "interpret":
        pairs = (ROWS, ROWS), (BLOCKS, ROWS + BLOCKS), (FP8, FP8)
        pairs += ((NIBBLES, [None]),) * (device == "tpu")
        return tuple(pick(rng, names) for names in pick(rng, pairs))
    kinds = [ROWS, ROWS, BLOCKS, BLOCKS, FP8, TABLES] + [ONLY_XLA] * (family != "cpu")
    w = pick(rng, pick(rng, kinds))
    return w, pick(rng, [None, None, w, "int8", pick(rng, pick(rng, kinds))])


def _sizes(rng, operation, small):
    """Each class is on one side of a threshold in some backend, and ends within a tile."""
    rows = [(1, 1), (2, 4), (5, 12), (13, 32), (33, 70), (71, 80 if small else 300)]
    terms = [(1, 9), (10, 128), (129, 300), (301, 400 if small else 2200)]
    m, n, k = (int(rng.integers(*pick(rng, c), endpoint=True)) for c in (rows, rows, terms))
    k = pick(rng, [k, k, -(-k // 128) * 128])
    if operation == "depthwise":
        return pick(rng, [3] if small else [5, 16, 21, 40]), min(m, 40), 9, pick(rng, [1, 1, 2, 5])
    return 1 if operation in ("dot", "dx", "dw") else pick(rng, [1, 2, 3]), m, k, n


def draw(seed, backend, operation=None, emulated=None):
    """A case for this backend. What is not given is drawn."""
    rng = np.random.default_rng(seed)
    operation = operation or pick(rng, ["dot", *OPERATIONS])
    simulated = backend.startswith("interpret")
    emulated = rng.random() < (0.04 if simulated else 0.15) if emulated is None else emulated
    dtype = pick(rng, ["float32", "float32", "float32", "bfloat16", "float16", "float64"])
    dtype = "float32" if dtype == "float64" and jax.default_backend() == "tpu" else dtype
    sizes = _sizes(rng, operation, small=emulated or simulated or dtype == "float64")
    if backend in ("emulate:gpu", "pallas:gemv"):
        emulated, dtype = False, pick(rng, ["bfloat16", "bfloat16", "float32", "float16"])
        sizes = sizes[0], min(sizes[1], 32), sizes[2], sizes[3]
    letters = [f"{'b' * (operation == 'batched')}{rows}k" for rows in "mn"]
    layout = ",".join(rng.permutation(["".join(rng.permutation(list(x))) for x in letters]))
    prepared = operation not in ("dx", "dw") and bool(rng.integers(2))
    if emulated:
        spec = pick(rng, OZAKI)
        dtype = pick(rng, [dtype, "float32", "float64", pick(rng, ["complex64", "complex128"])])
        # A TPU has no true float64, and so another bound.
        paired = backend.endswith("tpu") or jax.default_backend() == "tpu"
        dtype = "float32" if paired and jnp.finfo(dtype).bits == 64 else dtype
        if simulated:  # Each plane of each tile is a step of the interpreter.
            sizes = 1, min(sizes[1], 12), min(sizes[2], 140), min(sizes[3], 20)
            dtype = jnp.finfo(dtype).dtype.name
        prepared &= spec != "exact"
        return Case(backend, spec, operation, sizes, dtype, prepared, layout, seed)
    w, x = _formats(rng, backend, dtype)
    # Blocks as long as a row make an exact int8 product, which that kernel takes only of integers.
    if backend in ("emulate:gpu", "pallas:gemv") and sizes[2] <= 128 and not {w, x} <= {*WHOLE}:
        x = None
    # A ragged product deals its rows into tiles, which then decide what rows share.
    if operation == "ragged" and x and not _row_by_row(jq.Format.parse(x)):
        x = "fp8" if w in FP8 else "int8"
    if operation == "dw":  # Both of its operands are activations.
        w = x = x or "int8"
    spec = f"w={w}" + f",a={x}" * bool(x)
    return Case(backend, spec, operation, sizes, dtype, prepared, layout, seed)


def _row_by_row(format):
    return format.row_local and not (format.scale and format.scale.dtype != "f32")


def data(rng, shapes, dtype, exponents, span):
    """An array of each shape, with normal exponents of the type `span`, or zeros."""
    info = jnp.finfo(span)
    low, high, arrays = info.minexp, info.maxexp - 5, []
    shared = int(rng.integers(low, high))
    for index, shape in enumerate(shapes):
        pattern, parts = pick(rng, PATTERNS), rng.normal(size=(2, *shape))
        if pattern == "one-signed":
            parts = (np.abs(parts) + pick(rng, [0, 3])) * pick(rng, [-1, 1])
        if pattern == "sparse":
            parts *= rng.random(shape) < pick(rng, [0.3, 2 / max(shape)])
        axis = rng.integers(len(shape))
        power = {
            "none": rng.integers(-2, 3, shape[-1]),
            "all": rng.integers(low, high),
            "opposite": np.clip(-shared if index else shared, low, high),
            "axis": rng.integers(low, high, [n if a == axis else 1 for a, n in enumerate(shape)]),
            "each": rng.integers(low, high, shape) // pick(rng, [1, 2, 8]),
        }[exponents]
        parts = np.ldexp(parts, power)
        parts[np.abs(parts) < float(info.tiny)] = 0
        values = parts[0] + 1j * parts[1] if jnp.dtype(dtype).kind == "c" else parts[0]
        arrays.append(values.astype(jnp.dtype(dtype)))
    return arrays
