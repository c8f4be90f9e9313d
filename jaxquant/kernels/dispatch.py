"""Sends each backend call to a kernel where one supports it, and otherwise to XLA."""

from collections.abc import Callable
from typing import Any

from jaxquant.contraction import Target
from jaxquant.kernels.xla import Xla

BACKENDS = ("auto", "xla", "pallas")


class Dispatcher:
    """The backend that a scheme is handed for one contraction.

    Attributes:
        target: What the program is being lowered for.
        name: "gpu" or "tpu" once a kernel has multiplied, else "xla".
        reason: Why no kernel multiplied, while `name` is "xla".
    """

    def __init__(self, choice: str, target: Target) -> None:
        self.target = target
        self.name = "xla"
        self.reason = f"there are no kernels for {target.platform}"
        self._xla = Xla(target)

    def __getattr__(self, call: str) -> Callable[..., Any]:
        return getattr(self._xla, call)
