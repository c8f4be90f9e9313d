"""Every kind of decorated function, under JAX's transformations alone and in pairs.

The oracle is an undecorated function with the same value and derivatives. The largest magnitude
of each row and column of the operands is 7, so int4 rounds them to whole numbers, far from any tie.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxquant as jq
from tests.core.oracle import assert_close, int_matmul
from tests.pairs import pairwise

W = jnp.array([[7, 1.25, -2], [-3.25, 7, 0.75], [2, -4.25, 7]])
X = jnp.array([[1.75, -7, 3], [7, 2.25, -1], [0.25, 5, -7]])
# This takes the path of a rounded backward pass, and leaves the oracle's derivatives right.
LOSSLESS = {"backward": "w=f32,a=f32", "backend": "xla"}


def product(w, x):
    return x @ w


def rounded(w, x):
    return x @ w + lax.stop_gradient(jnp.rint(x) @ jnp.rint(w) - x @ w)


class Model:
    @jq.with_precision("int4", weights=1, **LOSSLESS)
    def apply(self, w, x):
        return x @ w


int4, trained = jq.with_precision("int4", backend="xla"), jq.with_precision("int4", **LOSSLESS)
ozaki = jq.with_precision("ozaki2:6", backend="xla")
drawn = jq.with_precision("int4+stochastic", backend="xla")(lambda w, x: jnp.rint(x) @ jnp.rint(w))
Q = jq.quantize(W, "int4", 0)
KINDS = {
    "plain": (int4(product), rounded),
    "jitted": (int4(jax.jit(product)), rounded),
    "backward": (trained(product), rounded),
    "jitted backward": (trained(jax.jit(product)), rounded),
    "ozaki": (ozaki(product), product),
    "jitted ozaki": (ozaki(jax.jit(product)), product),
    "method": (Model().apply, rounded),
    "decorated twice": (jq.with_precision("int2")(trained(product)), rounded),
    "prepared": (lambda w, x: trained(product)(Q, x), lambda w, x: rounded(jnp.rint(w), x)),
    "stochastic": (
        lambda w, x: drawn(w, x, rounding_key=jax.random.key(0)),
        lambda w, x: jnp.rint(x) @ jnp.rint(w),
    ),
}


def around(how):
    """A wrapper that copies attributes, as JAX's own do."""
    return lambda f: functools.wraps(f)(lambda w, x: how(f, w, x))


def on_a_mesh(f, w, x):
    if jax.sharding.get_abstract_mesh().manual_axes:  # JAX cannot map one axis twice.
        return f(w, x)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("i",))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(w, x)


# Each takes a function of (w, x) with a result shaped as x, and gives another.
TRANSFORMS = {
    "none": lambda f: f,
    "jit": jax.jit,
    "donating jit": lambda f: jax.jit(f, donate_argnums=1),
    "grad": lambda f: jax.grad(around(lambda f, w, x: jnp.sum(f(w, x) ** 2) / 64)(f), 1),
    "grad of w": lambda f: jax.grad(around(lambda f, w, x: jnp.sum(f(w, x) ** 2) / 64)(f)),
    "jvp": around(lambda f, w, x: jax.jvp(f, (w, x), (x, w))[1]),
    "linearize": around(lambda f, w, x: jax.linearize(f, w, x)[1](x, w)),
    "jacfwd": lambda f: around(lambda f, w, x: f(w, x).sum((0, 1)))(jax.jacfwd(f, 1)),
    "jacrev": lambda f: around(lambda f, w, x: f(w, x).sum((0, 1)))(jax.jacrev(f, 1)),
    "vmap": lambda f: around(lambda f, w, x: f(w, jnp.stack([x, -x]))[1])(jax.vmap(f, (None, 0))),
    "checkpoint": jax.checkpoint,
    "named_call": jax.named_call,
    "scan": around(lambda f, w, x: lax.map(lambda x: f(w, x), x[None])[0]),
    "cond": around(lambda f, w, x: lax.cond(x[0, 0] != 0, f, lambda w, x: x, w, x)),
    "shard_map": around(on_a_mesh),
    "checkify": lambda f: around(lambda f, w, x: f(w, x)[1])(checkify.checkify(f)),
}
STAGES = {
    "call": lambda f, *args: f(*args),
    "lower": lambda f, *args: jax.jit(f).lower(*args).compile()(*args),
    "trace": lambda f, *args: jax.jit(f).trace(*args).lower().compile()(*args),
    "make_jaxpr": lambda f, *args: jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(f)(*args))(*args)[0],
    "export": lambda f, *args: jax.export.export(jax.jit(f))(*args).call(*args),
}


@pairwise(kind=KINDS, outer=TRANSFORMS, inner=TRANSFORMS, stage=["lower", "trace"])
def test_each_pair_of_transformations(kind, outer, inner, stage):
    actual, expected = (TRANSFORMS[outer](TRANSFORMS[inner](f)) for f in KINDS[kind])
    assert jax.jit(actual).eval_shape(W, X).shape == jax.eval_shape(actual, W, X).shape == X.shape
    assert_close(STAGES[stage](actual, W, X + 0), jax.jit(expected)(W, X))


@pairwise(kind=KINDS, stage=STAGES)
def test_each_way_to_run_a_gradient(kind, stage):
    actual, expected = map(TRANSFORMS["grad"], KINDS[kind])
    assert_close(STAGES[stage](actual, W, X), expected(W, X))


@pytest.mark.parametrize("kind", list(KINDS)[:6])
def test_its_own_stages_compile_it_and_do_not_pass_to_a_wrapper(kind):
    f, oracle = KINDS[kind]
    assert f.eval_shape(W, X).shape == X.shape
    assert_close(f.lower(W, X).compile()(W, X), oracle(W, X))
    for wrapper in (jax.grad(f), jax.vmap(f), jax.checkpoint(f)):
        assert not any(hasattr(wrapper, name) for name in ("lower", "trace", "eval_shape"))
    assert "tf.aliasing_output" in jax.jit(f, donate_argnums=1).lower(W, X).as_text()


def test_a_training_step_that_is_compiled_ahead_of_time_gives_the_gradient():
    loss = jq.with_precision("int4", backward="int8")(lambda w, x: jnp.sum((x @ w) * X.T))
    gradient = jax.jit(jax.grad(loss)).lower(W, X).compile()(W, X)
    assert_close(gradient, int_matmul(X.T, X.T, 8))


def test_dot_general_draws_with_its_key():
    def draw(seed):
        x, dims = jnp.full((256, 2), 0.25).at[:, 0].set(1), (((1,), (0,)), ((), ()))
        return jq.dot_general(x, jnp.arange(2.0), dims, "int2+stochastic", key=jax.random.key(seed))

    assert (
        set(draw(0).tolist()) == {0, 1}
        and (draw(0) == draw(0)).all()
        and (draw(0) != draw(1)).any()
    )
    assert abs(draw(1).mean() - 0.25) < 4 * (0.25 * 0.75 / 256) ** 0.5
