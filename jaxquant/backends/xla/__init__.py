"""The reference backend: every call, on every platform, in plain XLA operations."""

from jaxquant.backends.xla.blocks import BlockProducts
from jaxquant.backends.xla.ozaki import OzakiProducts


class Xla(BlockProducts, OzakiProducts):
    """All of the backend calls."""
