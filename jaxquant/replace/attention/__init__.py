"""Joins attention's two replaced products, and the softmax between them, into one primitive.

This is a pass over the program after its products were replaced, so the sites, their formats and
their operands are what they would be apart. `regions` finds the equations, `pattern` describes
them as a job for a backend, and `primitive` stands for them until the platform is known.
"""

from jaxquant.replace.attention.pattern import NotAttention
from jaxquant.replace.attention.regions import fused

__all__ = ["NotAttention", "fused"]
