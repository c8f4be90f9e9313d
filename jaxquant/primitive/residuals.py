"""Keeps an activation for the backward pass as codes, where the backward product rounds it."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxquant.contraction import Contraction
from jaxquant.formats import QArray
from jaxquant.primitive.call import Recipe
from jaxquant.schemes import training


def _no_second_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "This gradient was traced with its activations kept as codes, so it cannot be "
        "differentiated again. Take both derivatives with no jit, scan or other staging between "
        "them and the decorated function, or use backward='native'."
    )


def kept_rounded(
    term: Callable[..., jax.Array],
    tangent: jax.Array,
    x: jax.Array,
    key: Any,
    c: Contraction,
    recipe: Recipe,
) -> jax.Array:
    """Returns `term(tangent, x, key)`, such that reverse mode saves `x` rounded if it can.

    Args:
        term: Also takes the rounded `x`, as its fourth argument.
        tangent: The operand in which `term` is linear.
        x: The other operand.
        key: For stochastic rounding, or None.
        c: The backward product, of which `x` is the rhs.
        recipe: The backward product's.
    """
    scheme, mesh = recipe.scheme("cpu"), jax.typeof(x).sharding.mesh
    # Merging axes into a matrix has no rule under explicit or manual sharding.
    plain = not (mesh.explicit_axes or mesh.manual_axes)
    if not (recipe.keeps_codes and plain and training.rounds_alone(scheme, c)):
        return term(tangent, x, key)

    @jax.custom_jvp
    def rounded(x: jax.Array, key: Any) -> QArray:
        return training.round_rhs(scheme, c, x, key)

    rounded.defjvp(_no_second_derivative)

    # Under a checkpoint, the arguments are all that is saved.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def from_codes(tangent: jax.Array, codes: QArray, key: Any) -> jax.Array:
        return term(tangent, c.from_matrix(codes.dequantize(), 1), key, codes)

    own_key = training.fold(key, 0) if recipe.forward.stochastic else None
    return from_codes(tangent, rounded(x, own_key), key)
