"""The backends, and the choice between them."""

from jaxquant.backends.dispatch import BACKENDS, Dispatcher

__all__ = ["BACKENDS", "Dispatcher"]
