"""Sends each backend call to a kernel where one supports it, and otherwise to XLA.

>>> Dispatcher("pallas", Target("tpu", "TPU v4")).reason
'the kernels need a TPU v5e or later, not TPU v4'
"""

import dataclasses
import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.backends.base import Target
from jaxquant.backends.pallas.kernels import CALLS, FEW_ROWS, PRODUCTS, Kernels
from jaxquant.backends.pallas.ozaki import KernelPasses
from jaxquant.backends.xla.blocks import Products
from jaxquant.backends.xla.ozaki import Passes
from jaxquant.contraction import Contraction

BACKENDS = ("auto", "xla", "pallas", "interpret:gpu", "interpret:tpu")

_DEVICES = {"cuda": "gpu", "tpu": "tpu"}
_OLDEST_JAX_FOR_GPU = (0, 11, 2)
# With fewer terms than this, or fewer rows on both sides, a tile would be nearly all padding.
_TINY = 32
# The quantizers pad rows to whole lines, and the GPU's spends a block on each row.
_LINE, _SHORTEST_ROW = 128, 512


class Dispatcher:
    """The backend that a scheme is handed for one contraction.

    Args:
        choice: One of `BACKENDS`. "pallas" takes every kernel that applies, and "auto" leaves
            out those expected to be slower than XLA. The "interpret:" choices are "pallas" for
            that device, simulated on the host.
        target: What the program is being lowered for.
        tiles: The device's `Tiles`, to use in place of the chosen ones when tuning.

    Attributes:
        target: What the program is being lowered for.
        name: "gpu" or "tpu" once a kernel has multiplied, else "xla".
        reason: Why no kernel multiplied, while `name` is "xla".
        obstacle: Why no kernel at all can be used for this target, or None.
        used: The calls that kernels have made.
    """

    def __init__(self, choice: str, target: Target, tiles: Any = None) -> None:
        if choice not in BACKENDS:
            raise ValueError(f"There is no backend {choice!r}. Choose one of {BACKENDS}.")
        self._choice, self._tiles = choice, tiles
        self._device = choice.partition(":")[2] or _DEVICES.get(target.platform, "xla")
        self.obstacle = _obstacle(choice, self._device, target)
        self._xla = Products(target)
        self.target = target
        self.name = "xla"
        self.reason = self.obstacle or "its format has no 8-bit or packed 4-bit product"
        self.remarks: list[str] = []
        self.used: set[str] = set()

    def __getattr__(self, call: str) -> Callable[..., Any]:
        if call in CALLS and self.obstacle is None:
            return functools.partial(self._route, call)
        return getattr(self._xla, call)

    def ozaki(self, c: Contraction, recipe: Any) -> Passes:
        if self.obstacle is not None:
            return Passes(c, recipe, self.target)
        self.used |= {"planes", "multiply", "words"}
        return KernelPasses(c, recipe, self.target, self._kernels.device, self._kernels.launch)

    @functools.cached_property
    def _kernels(self) -> Kernels:
        # Importing Pallas takes a while, and most programs on a CPU never need it.
        package = {"gpu": "hopper", "tpu": "tpu"}[self._device]
        device = importlib.import_module(f"jaxquant.backends.pallas.{package}")
        launch = device.launcher(self.target.device_kind, self._choice.startswith("interpret"))
        return Kernels(self.target, device, dataclasses.replace(launch, tiles=self._tiles))

    def _route(self, call: str, *args: Any) -> Any:
        reason = self._kernels.declines(call, *args)
        if reason is None and self._choice == "auto":
            reason = _slower_than_xla(call, *args)
        if reason is not None:
            self.reason = reason if call in PRODUCTS else self.reason
            return getattr(self._xla, call)(*args)
        self.name = self._device if call in PRODUCTS else self.name
        self.used.add(call)
        return getattr(self._kernels, call)(*args)


def _obstacle(choice: str, device: str, target: Target) -> str | None:
    """Why no kernel at all can be used for this target, if so."""
    kind = target.device_kind
    if choice == "xla":
        return "XLA was chosen"
    if device == "xla":
        return f"there are no kernels for {target.platform}"
    if target.partitioned:
        return "a kernel cannot be split over the devices of a jit, only run inside shard_map"
    if choice == "auto" and not kind:
        return f"no {target.platform} device is present, so its generation is unknown"
    if kind and not choice.startswith("interpret"):
        if device == "gpu" and not re.search(r"\bG?H\d{2,3}", kind):
            return f"the kernels need a Hopper GPU, not {kind}"
        if device == "tpu" and not re.match(r"TPU ?v?([5-9]|\d\d)", kind):
            return f"the kernels need a TPU v5e or later, not {kind}"
    if device == "gpu" and jax.__version_info__ < _OLDEST_JAX_FOR_GPU:
        return f"the GPU kernels need jax 0.11.2 or later, not {jax.__version__}"
    return None


def _slower_than_xla(call: str, c: Contraction, *args: Any) -> str | None:
    """Why XLA should do better. These rules come from arithmetic, not from measurement."""
    m, n = c.matrix_shape(0)[1], c.matrix_shape(1)[1]
    if min(max(m, n), c.k) < _TINY:
        return "it is too small to fill a tile"
    if call == "quantize_rows" and (c.k % _LINE or c.k < _SHORTEST_ROW):
        return "its rows are short, or would have to be padded"
    if call == "packed_dot" and m > FEW_ROWS and args[0].dtype != jnp.int8:
        return "with this many rows, 4-bit weights are better unpacked once"
    return None
