"""What the readers of all quantization methods share: one weight, made of several raw tensors."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats import Format, Grid, QArray, blocks
from jaxquant.formats.format import Block
from jaxquant.formats.layout import Layout
from jaxquant.interchange.checkpoint import Entry, packed_array
from jaxquant.interchange.hf.shards import Shards

Shape = tuple[int, ...]
Arrays = dict[str, np.ndarray]
FLOATS = ("float16", "bfloat16", "float32")


@dataclasses.dataclass
class PackedWeight:
    """A weight while it is being described. It takes its raw tensors out of those that are free.

    Attributes:
        name: Its name in the float checkpoint.
        model_dtype: The type that the config gives to the model.
        conv1d: Whether the float checkpoint holds it as (in, out).
        activations: The format that its inputs are rounded to, if any.
        static: Their static parameters, if any.
    """

    shards: Shards
    file: Path
    name: str
    model_dtype: np.dtype
    conv1d: bool
    activations: Format | None = None
    static: Grid | None = None
    nbytes: int = 0

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def has(self, suffix: str) -> bool:
        return self.module + suffix in self.shards

    def take(self, suffix: str, dtypes: tuple[str, ...], *shapes: Shape) -> Entry:
        """The tensor named by the module and a suffix, which must have a given type and shape."""
        name = self.module + suffix
        if name not in self.shards:
            raise ValueError(f"the config calls for the tensor {name!r}, which is missing")
        raw = self.shards[name]
        if dtypes and raw.dtype.name not in dtypes:
            raise ValueError(f"the config calls for {name!r} in {dtypes[0]}, but it is {raw.dtype}")
        if shapes and raw.shape not in shapes:
            raise ValueError(
                f"the config calls for {name!r} of shape {shapes[0]}, but it has {raw.shape}"
            )
        self.shards.free.pop(name, None)
        self.nbytes += raw.nbytes
        return raw

    def take_matrix(self, suffix: str, dtypes: tuple[str, ...], most: int = 2) -> Entry:
        raw = self.take(suffix, dtypes)
        if not 2 <= len(raw.shape) <= most or 0 in raw.shape:
            raise ValueError(f"{self.module + suffix!r} has shape {raw.shape}, and is no matrix")
        return raw

    def take_blocks(
        self, suffix: str, dtypes: tuple[str, ...], shape: Shape, block: Block
    ) -> Entry:
        """A parameter with one value for each block. Axes of size 1 may be left off its end."""
        full = blocks.counts(shape, block)
        shorter = [full[:n] for n in range(len(full)) if set(full[n:]) == {1}]
        return self.take(suffix, dtypes, full, *shorter)

    def take_scalar(self, suffix: str, dtypes: tuple[str, ...] = FLOATS) -> np.ndarray:
        """A static parameter of the inputs."""
        value = self.take(suffix, dtypes, (1,), (), (1, 1)).load().reshape(())
        if dtypes == FLOATS and not 0 < float(value) < np.inf:
            raise ValueError(f"{self.module + suffix!r} is {value}, which is no scale")
        return value.astype(np.float32) if dtypes == FLOATS else value

    def linear_layout(self, shape: Shape) -> Layout:
        """For codes of shape (out, in), from a tool that makes a linear layer of a `Conv1D`."""
        if self.conv1d and len(shape) == 2:
            return Layout.identity(shape[::-1]).transpose((1, 0))
        return Layout.identity(shape)

    def entry(
        self, format: Format, layout: Layout, dtype: Any, arrays: Callable[[], Arrays]
    ) -> Entry:
        """`dtype` is what the method's own tool decodes to. A float32 model keeps float32."""
        dtype = np.dtype(np.float32 if self.model_dtype == np.float32 else dtype)
        scale = format.scale

        def load() -> QArray:
            parts = arrays()
            if scale and not scale.signed and (parts["scale"].astype(np.float32) < 0).any():
                signed = dataclasses.replace(scale, rule="signed")
                return packed_array(
                    dataclasses.replace(format, scale=signed), layout, dtype, **parts
                )
            return packed_array(format, layout, dtype, **parts)

        return Entry(self.file, layout.shape, dtype, format, self.nbytes, load)


def float_dtype(config: Mapping[str, Any]) -> np.dtype:
    """The type that a config gives to its model, or float32 if it gives none."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    names = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return jnp.dtype(next((name for name in names if name in FLOATS), "float32"))


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so 4.0 is 4."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def setting(config: Mapping[str, Any], key: str, default: Any, *allowed: Any) -> Any:
    """A config's value for a key, which must be one of `allowed`, or of such a type."""
    value = _whole(config.get(key))
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if not any(isinstance(value, x) if isinstance(x, type) else value == x for x in allowed):
        names = ", ".join(f"any {x.__name__}" if isinstance(x, type) else repr(x) for x in allowed)
        raise ValueError(f"the config's {key} is {value!r}, and only {names} can be read")
    return value


def tile(value: Any, key: str) -> Block:
    """A block of two sizes, as a list or as in "128x128"."""
    if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):
        value = [int(size) for size in value.split("x")]
    if not isinstance(value, list) or len(value) != 2 or None in value:
        raise ValueError(f"the config's {key} is {value!r}, and not two sizes")
    return tuple(map(_whole, value))


def matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise ValueError(f"the config's pattern {pattern!r} cannot be read: {error}") from None


def column_order(groups: np.ndarray, size: int) -> np.ndarray:
    """The order of columns that puts each one's group in its place."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if (groups[order] != np.arange(len(groups)) // size).any():
        raise ValueError(f"its g_idx does not deal the columns into groups of {size}")
    return order
