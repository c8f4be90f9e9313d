"""The passes of Ozaki emulation."""

from jaxquant.kernels.xla.rows import RowProducts


class OzakiProducts(RowProducts):
    """The passes of Ozaki emulation."""
