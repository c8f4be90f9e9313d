"""The implementations of a product (CPU kernels, Pallas, XLA), and the choice between them."""

from jaxquant.backends.base import Target
from jaxquant.backends.select import Selector, choices
