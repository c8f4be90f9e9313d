"""bitsandbytes' NF4, FP4 and int8."""

import json
import math

import numpy as np

from jaxquant.formats import Codebook, Format, Scale
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.settings import FLOATS, Record, positive, setting
from jaxquant.interchange.hf.weights import PackedWeight

STATES = {kind: f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")}


def _int8(weight: PackedWeight, config: Record) -> Entry:
    codes = weight.take_matrix(".weight", ("int8",))
    peaks = weight.take(".SCB", FLOATS, codes.shape[:1])
    if weight.has(".weight_format") and weight.take(".weight_format", ("uint8",)).load().any():
        raise ValueError("its codes are tiled for a GPU. Save it again with a newer bitsandbytes")
    # With a threshold, outliers are multiplied as floats, so rounding every input would be worse.
    if not setting(config, "llm_int8_threshold", 6.0, float, int):
        weight.activations = Format.parse("int8")

    def scale() -> np.ndarray:
        return peaks.load().astype(np.float32) / np.float32(127)

    return weight.entry(Format.parse("int8"), codes.shape, "f4", codes=codes.load, scale=scale)


def _four_bits(weight: PackedWeight, config: Record) -> Entry:
    own = weight.ending
    kind = "fp4" if weight.has(own + STATES["fp4"]) else "nf4"
    setting(config, "bnb_4bit_quant_type", kind, kind)
    state = json.loads(weight.take(own + STATES[kind], ("uint8",)).load().tobytes())
    shape = tuple(setting(state, "shape", None, list))
    if len(shape) < 2 or not all(isinstance(n, int) and n > 0 for n in shape):
        raise ValueError(f"its shape, {shape}, is no matrix's")
    size, total, k = positive(state, "blocksize"), math.prod(shape), shape[-1]
    codes, count = weight.take(own, ()), -(-total // size)
    if math.prod(codes.shape) != -(-total // (2 * codes.dtype.itemsize)):
        raise ValueError(f"its codes, {codes.dtype}{list(codes.shape)}, do not fill {shape}")
    nested = "nested_blocksize" in state
    peaks = weight.take(f"{own}.absmax", ("uint8",) if nested else ("float32",), (count,))
    if nested:
        span = positive(state, "nested_blocksize")
        offset = np.float32(setting(state, "nested_offset", None, float, int))
        outer = weight.take(f"{own}.nested_absmax", ("float32",), (-(-count // span),))
        table = weight.take(f"{own}.nested_quant_map", ("float32",), (256,))
    # FP4's levels are not in order and have two zeros, so its codes are renumbered.
    listed = weight.take(f"{own}.quant_map", ("float32",), (16,)).load()
    levels, renumbered = np.unique(listed + np.float32(0), return_inverse=True)
    # The first of a byte's two codes is in its high half.
    swapped = (renumbered[:, None] | renumbered << 4).astype(np.uint8).ravel()
    # Blocks run on from one row into the next, so they are cut where rows may end.
    block = math.gcd(size, k)

    def scale() -> np.ndarray:
        scale = peaks.load()
        if nested:
            scale = table.load()[scale] * np.repeat(outer.load(), span)[:count] + offset
        return np.repeat(scale, size // block)[: total // block]

    def packed() -> np.ndarray:
        stream = codes.load().reshape(-1).view(np.uint8)[: -(-total // 2)]
        for start in range(0, len(stream), 2**20):
            stream[start : start + 2**20] = swapped[stream[start : start + 2**20]]
        return bits.pack(bits.unpack(stream, 4, total).reshape(shape), 4) if k % 2 else stream

    format = Format(Codebook(tuple(levels)), Scale((1, block)))
    dtype = setting(state, "dtype", None, *FLOATS)
    return weight.entry(format, shape, dtype, codes=packed, scale=scale)


def describe(weight: PackedWeight, config: Record) -> Entry:
    eight = weight.has(".SCB")
    setting(config, "load_in_4bit" if eight else "load_in_8bit", False, False)
    return (_int8 if eight else _four_bits)(weight, config)
