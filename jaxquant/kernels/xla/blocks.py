"""Products of block-scaled and packed operands."""

from jaxquant.kernels.xla.rows import RowProducts


class BlockProducts(RowProducts):
    """Products of block-scaled and packed operands."""
