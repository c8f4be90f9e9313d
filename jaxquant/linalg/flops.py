"""The operations in JAX's dense linear algebra, to leading order, and without padding.

As for a product, a complex multiplication and addition count as two. Figures for eigenvalues and
singular values are customary estimates, since those algorithms iterate.

    >>> import jax
    >>> a = [jax.ShapeDtypeStruct((4096, 4096), "float64")]
    >>> round(blocked_flops("cholesky", a, {}, size=256) / flops_of("cholesky", a, {}), 3)
    0.908
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxquant._util.types import Shaped

# In units of n³, with vectors and without.
_ITERATIVE = {"eig": (25, 10), "schur": (25, 10), "eigh": (9, 4 / 3)}
_REDUCTIONS = {"hessenberg": 10 / 3, "tridiagonal": 4 / 3}
_ELIMINATIONS = {"cholesky": 1, "lu": 2, "geqrf": 4, "geqp3": 4, "qr": 4}


def _sweeps(
    name: str, operands: Sequence[Shaped], params: Mapping[str, Any]
) -> list[tuple[int, int, int, int, bool]]:
    """For each sweep: operations an entry, rows, columns, steps, and whether columns drop out."""
    m, n = operands[0].shape[-2:]
    if name == "triangular_solve":
        return [(2, m, operands[1].shape[-1 if params["left_side"] else -2], m, False)]
    if name == "ormqr":
        columns = operands[2].shape[-1 if params["left"] else -2]
        return [(4, m, columns, operands[1].shape[-1], False)]
    if name == "householder_product":
        return [(4, m, n, operands[1].shape[-1], True)]
    sweeps = [(_ELIMINATIONS[name], m, n, min(m, n), True)]
    if name == "qr":
        sweeps.append((4, m, m if params["full_matrices"] else min(m, n), min(m, n), True))
    return sweeps


def flops_of(name: str, operands: Sequence[Shaped], params: Mapping[str, Any]) -> int:
    """The operations of a primitive on operands of these types; 0 if they are not known."""
    swept = name in (*_ELIMINATIONS, "triangular_solve", "ormqr", "householder_product")
    if not (swept or name in (*_ITERATIVE, *_REDUCTIONS, "svd")):
        return 0
    if not all(isinstance(n, int) for x in operands for n in x.shape):
        return 0
    short, long = sorted(operands[0].shape[-2:])
    if swept:
        each = sum(
            cost * (m * n * k - (m * shrinks + n) * k**2 / 2 + shrinks * k**3 / 3)
            for cost, m, n, k, shrinks in _sweeps(name, operands, params)
        )
    elif name == "svd":
        each = short**2 * (6 * long + 20 * short if params["compute_uv"] else 4 * long - short)
    elif name in _ITERATIVE:
        vectors = [value for key, value in params.items() if key.startswith("compute_")]
        each = _ITERATIVE[name][bool(vectors) and not any(vectors)] * long**3
    else:
        each = _REDUCTIONS[name] * long**3
    return round(each) * math.prod(operands[0].shape[:-2])


def blocked_flops(
    name: str, operands: Sequence[Shaped], params: Mapping[str, Any], size: int
) -> int:
    """How many of its operations are matrix products, with panels of `size` columns."""
    each = 0
    for cost, m, n, k, shrinks in _sweeps(name, operands, params):
        for start in range(0, k, size):
            end = min(start + size, k)
            # Reflectors also reach the rows of their own panel, through a triangle.
            rows = m - end + (end - start) // 2 * (cost == 4)
            each += cost * (end - start) * rows * (n - end * shrinks)
    return each * math.prod(operands[0].shape[:-2])
