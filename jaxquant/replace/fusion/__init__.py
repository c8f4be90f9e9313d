"""Joins replaced products that a backend can run as one kernel into one primitive.

These are attention's two products with the softmax between them, and *siblings*, which share an
input. It is a pass over the program after its products were replaced, so the sites, their formats
and their operands are what they would be apart. `regions` finds the equations, `pattern` describes
attention as a job for a backend, and `primitive` stands for them until the platform is known.
"""

from jaxquant.replace.fusion.pattern import NotAttention
from jaxquant.replace.fusion.regions import fused

__all__ = ["NotAttention", "fused"]
