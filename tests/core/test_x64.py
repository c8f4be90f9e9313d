"""With 64-bit types off, a precise product refuses float64 data that JAX would change."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

ONES, DOT = np.ones(2, np.float32), (((0,), (0,)), ((), ()))
ozaki = jq.with_precision("ozaki2:8")


def used_before(a):
    f = jax.jit(lambda x: x @ a)
    f(ONES)
    return ozaki(f)(ONES)


WAYS = {
    "argument": lambda a: ozaki(jnp.dot)(ONES, a),
    "argument of a jit": lambda a: ozaki(jax.jit(lambda p: p["a"] @ ONES))(p={"a": a}),
    "lowered": lambda a: ozaki(jnp.dot).lower(ONES, a).compile()(ONES, a),
    "constant": lambda a: ozaki(lambda x: x @ a)(ONES),
    "constant of a cached jit": used_before,
    "view": lambda a: ozaki(lambda x: jnp.einsum("i,i", x, a[::-1]))(ONES),
    "made inside": lambda a: ozaki(lambda x: x @ jnp.asarray(np.array(a.tolist())))(ONES),
    "in a loop": lambda a: ozaki(lambda x: jax.lax.map(lambda x: x @ a, x[None])[0])(ONES),
    "in an object": lambda a: ozaki(lambda x, o: x @ o.a)(ONES, types.SimpleNamespace(a=a)),
    "complex": lambda a: ozaki(jnp.dot)(ONES, a + 0j).real,
    "exact": lambda a: jq.with_precision("exact")(jnp.dot)(ONES, a),
    "exact_matmul": lambda a: jq.exact_matmul(ONES, a),
    "dot_general": lambda a: jq.dot_general(ONES, a, DOT, "ozaki2:8"),
    "prepared": lambda a: ozaki(jnp.dot)(jq.quantize_weights(jnp.dot, "ozaki2:8", a, ONES), ONES),
}


@pytest.mark.parametrize("way", WAYS)
def test_only_data_that_would_change_is_refused(way):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        WAYS[way](np.array([1 + 2**-40, -1]))
    assert WAYS[way](np.array([1 + 2**-20, -1])) == 2**-20


def test_a_cast_or_a_scalar_passes(recwarn):
    a = np.array([1 + 2**-40, -0.5])
    assert ozaki(lambda x, s: x @ a.astype(np.float32) + 0 * s)(ONES, np.float64(0.1)) == 0.5
    assert not recwarn
