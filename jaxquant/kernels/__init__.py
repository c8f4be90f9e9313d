"""The backends, and the choice between them."""

from jaxquant.kernels.dispatch import BACKENDS, Dispatcher

__all__ = ["BACKENDS", "Dispatcher"]
