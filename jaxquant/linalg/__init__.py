"""JAX's factorizations and triangular solves, as blocked algorithms made of matrix products."""

from jaxquant.linalg.flops import blocked_flops, flops_of
from jaxquant.linalg.primitives import ALGORITHMS, block_size, blocked, obstacle, update_of
