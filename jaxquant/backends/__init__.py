"""The backends, and the choice between them."""

from jaxquant.backends.base import Target
from jaxquant.backends.select import Selector, choices

__all__ = ["Selector", "Target", "choices"]
