"""Reads a config.json, and checks each setting that is taken from it."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxquant._util.types import Json
from jaxquant.formats.format import Block, Scale
from jaxquant.interchange.checkpoint import blaming

Record = Mapping[str, Json]
FLOATS = ("float16", "bfloat16", "float32")
# The keys of a config, or of its text_config, that hold settings. The last is MLX's.
SETTINGS = ("quantization_config", "compression_config", "quantization")


def read_json(path: Path) -> dict[str, Json]:
    with blaming("read", path):
        try:
            record = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
    return record


def settings_in(config: Record) -> Record:
    """The settings of the quantization method that a config holds, if any."""
    for part in (config, setting(config, "text_config", {}, dict)):
        if isinstance(part.get("quantization"), Mapping) and part["quantization"]:
            return {"quant_method": "mlx"}
        for key in SETTINGS[:2]:
            if found := setting(part, key, {}, dict):
                if found.get("load_in_4bit") or found.get("load_in_8bit"):
                    return {"quant_method": "bitsandbytes"} | found
                return ({"quant_method": "modelopt"} if "quant_algo" in found else {}) | found
    return {}


def float_dtype(config: Record) -> np.dtype:
    """The type that a config gives to its model, or float32 if it gives none."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    names = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return jnp.dtype(next((name for name in names if name in FLOATS), "float32"))


def _whole(value: Json) -> Json:
    """Turns a float such as 4.0 into an int, since JSON has only one kind of number."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def setting(config: Record, key: str, default: Json, *allowed: Json) -> Json:
    """A config's value for a key, which must be one of `allowed`, or of such a type."""
    value = _whole(config.get(key))
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if not any(isinstance(value, x) if isinstance(x, type) else value == x for x in allowed):
        names = ", ".join(f"any {x.__name__}" if isinstance(x, type) else repr(x) for x in allowed)
        raise ValueError(f"the config's {key} is {value!r}, and only {names} can be read")
    return value


def positive(config: Record, key: str, default: Json = None, whole: bool = True) -> Json:
    """A setting that must be a number above 0."""
    value = setting(config, key, default, *((int,) if whole else (int, float)))
    if not 0 < value < math.inf:
        raise ValueError(f"the config's {key} is {value!r}, and must be above 0")
    return value


def tile(config: Record, key: str) -> Block:
    """A setting that is a block of two sizes, as a list or as in "128x128"."""
    value = config.get(key)
    if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):
        value = [int(size) for size in value.split("x")]
    if not isinstance(value, list) or len(value) != 2 or None in value:
        raise ValueError(f"the config's {key} is {value!r}, and not two sizes")
    return Scale(tuple(map(_whole, value))).block  # It checks the sizes.


def matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise ValueError(f"the config's pattern {pattern!r} cannot be read: {error}") from None
