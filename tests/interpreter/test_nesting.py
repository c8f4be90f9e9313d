"""A product is replaced wherever it sits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.core.oracle import assert_close, assert_product, int_matmul, normal

W, X, G = normal(0, 8, 8), normal(1, 8, 8), normal(2, 8, 8)
ROUNDED = int_matmul(X, W)
int4 = jq.with_precision("int4")


def product(w, x):
    return x @ w


@jax.custom_jvp
def with_jvp(w, x):
    return x @ w


with_jvp.defjvp(lambda p, t: (p[1] @ p[0], t[1] @ p[0] + p[1] @ t[0]))


def with_vjp(**options):
    f = jax.custom_vjp(product)
    f.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (r[1].T @ g, g @ r[0].T), **options)
    return f


with_vmap = jax.custom_batching.custom_vmap(product)
with_vmap.def_vmap(lambda size, batched, w, x: (2 * (x @ w), True))


def in_shard_map(w, x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",))
    return jax.shard_map(product, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))(w, x)


def in_ref(w, x):
    ref = jax.new_ref(x)
    jax.jit(lambda r: r.__setitem__(..., r[...] @ w))(ref)
    return ref[...]


def cond_in_scan_in_jit(w, x):
    def step(_, flag):
        return None, lax.cond(flag, lambda: x @ w, lambda: x)

    return jax.jit(lambda: lax.scan(step, None, jnp.array([False, True]))[1][1])()


PLACES = {
    "plain": product,
    "jit": jax.jit(product),
    "einsum": lambda w, x: jnp.einsum("ik,kj->ij", x, w),
    "scan": lambda w, x: lax.scan(lambda c, w: (c @ w, None), x, w[None])[0],
    "reverse scan": lambda w, x: lax.scan(lambda _, r: (None, r @ w), None, x, reverse=True)[1],
    "while": lambda w, x: lax.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] @ w), (0, x)
    )[1],
    "switch": lambda w, x: lax.switch(1, [lambda: x, lambda: x @ w, lambda: -x]),
    "cond in scan in jit": cond_in_scan_in_jit,
    "remat": jax.checkpoint(product),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp(),
    "optimize_remat": with_vjp(optimize_remat=True),
    "custom_vmap": with_vmap,
    "linear_call": lambda w, x: jax.custom_derivatives.linear_call(
        product, lambda w, g: g @ w.T, w, x
    ),
    "linear solve": lambda w, x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: b @ w),
    "composite": lax.composite(product, "test.product"),
    "shard_map": in_shard_map,
    "pmap": lambda w, x: jax.pmap(product, in_axes=(None, 0))(w, x.reshape(2, 4, 8)).reshape(8, 8),
    "ref": in_ref,
    "vmap": jax.vmap(product, (None, 0)),
}


@pytest.mark.parametrize("place", PLACES)
def test_product_is_replaced_and_listed(place):
    assert_product(int4(PLACES[place])(W, X), ROUNDED)
    sites = jq.contractions(PLACES[place], "int4", W, X)
    assert sites and all(site.reason is None and any(site.weights) for site in sites)


def test_rounding_is_visible():
    assert np.abs(ROUNDED - X @ W).max() > 0.1


@pytest.mark.parametrize("place", ["jit", "scan", "cond in scan in jit", "remat", "shard_map"])
def test_gradient_is_straight_through(place):
    value, pull = jax.vjp(int4(PLACES[place]), W, X)
    assert_product(value, ROUNDED)
    for actual, expected in zip(pull(G), (X.T @ G, G @ W.T), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("place", ["custom_vjp", "optimize_remat"])
def test_custom_vjp_rules_are_replaced(place):
    value, pull = jax.vjp(int4(PLACES[place]), W, X)
    assert_product(value, ROUNDED)
    assert_product(pull(G)[0], int_matmul(X.T, G))
    assert_product(pull(G)[1], int_matmul(G, W.T))


def test_custom_vjp_rule_knows_its_weight():
    f = jq.with_precision({"*:w": "int4"})(lambda p, x: with_vjp()(p["w"], x))
    dp, dx = jax.vjp(f, {"w": W}, X)[1](G)
    assert_product(dx, int_matmul(G, W.T))
    assert_close(dp["w"], X.T @ G)


def test_custom_jvp_rule_is_replaced():
    value, tangent = jax.jvp(int4(with_jvp), (W, X), (0 * W, G))
    assert_product(value, ROUNDED)
    assert_product(tangent, int_matmul(G, W))


def test_custom_vmap_rule_is_replaced():
    assert_product(jax.vmap(int4(with_vmap), (None, 0))(W, X), 2 * ROUNDED)


def test_custom_vjp_keeps_its_own_gradient():
    f = jax.custom_vjp(lambda w, x: (x @ w)[0, 0])
    f.defvjp(lambda w, x: (f(w, x), None), lambda _, g: (jnp.full((8, 8), 7 * g), None))
    value, gradient = jax.value_and_grad(int4(f))(W, X)
    assert_product(value, ROUNDED[0, 0])
    np.testing.assert_array_equal(gradient, np.full((8, 8), 7))


@pytest.fixture
def hijax():
    """JAX's coming implementations of these calls, as far as this version has them."""
    flags = [f"jax_{name}3" for name in ("remat", "custom_jvp", "custom_vjp")]
    before = {flag: getattr(jax.config, flag) for flag in flags if hasattr(jax.config, flag)}
    for flag in before:
        jax.config.update(flag, True)
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)


@pytest.mark.parametrize("place", ["remat", "custom_jvp", "custom_vjp", "optimize_remat"])
def test_hijax_calls_are_entered(hijax, place):
    def f(w, x):
        return lax.map(lambda x: jax.nn.relu(jax.jit(PLACES[place])(w, x)), x[None])[0]

    q = jq.quantize_weights(f, "int4", W, X)
    assert isinstance(q, jq.QArray)
    assert_product(int4(f)(q, X), np.maximum(ROUNDED, 0))
    value, pull = jax.vjp(int4(f), W, X)
    assert_product(value, np.maximum(ROUNDED, 0))
    g = G * (ROUNDED > 0)
    assert_close(pull(G)[1], int_matmul(g, W.T) if "vjp" in place or "opt" in place else g @ W.T)


def test_while_condition_is_replaced():
    # Natively 1 + 0.4 is above the bound at once. int2 rounds 0.4 to 0.
    def trips(w, x):
        return lax.while_loop(lambda i: (x @ w < 1.2) & (i < 3), lambda i: i + 1, 0)

    args = jnp.array([1.0, 0.4]), jnp.ones(2)
    assert (trips(*args), jq.with_precision("int2")(trips)(*args)) == (0, 3)


def test_compiled_helper_is_replaced_and_stays_exact():
    helper = jax.jit(product)
    before = helper(W, X)
    for bits in (8, 4):
        decorated = jq.with_precision(f"int{bits}")(lambda w, x: helper(w, x))
        assert_product(decorated(W, X), int_matmul(X, W, bits))
    np.testing.assert_array_equal(helper(W, X), before)
    assert_close(before, X @ W)


@pytest.mark.parametrize("inner", ["int4", "native"])
def test_inner_decorator_wins(inner):
    own = jq.with_precision(inner)(product)
    both = jq.with_precision("int2")(lambda w, x: (own(w, x), x @ w))
    first, second = both(W, X)
    assert_close(first, ROUNDED if inner == "int4" else X @ W)
    assert_product(second, int_matmul(X, W, 2))
    assert str(jq.contractions(own, "int2", W, X)[0].precision) == inner


def test_remat_policy_saves_the_replaced_product():
    def products_in_gradient(policy):
        f = int4(jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), policy=policy))
        text = jax.jit(jax.value_and_grad(f)).lower(W, X).compile().as_text()
        return sum(" dot(" in line and "= s32" in line for line in text.splitlines())

    policies = jax.checkpoint_policies
    assert products_in_gradient(policies.dots_saveable) == 1
    assert products_in_gradient(policies.dots_with_no_batch_dims_saveable) == 1
    jaxpr = jax.make_jaxpr(
        jax.grad(int4(jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum())))  # Saves nothing.
    )(W, X)
    assert str(jaxpr).count("jaxquant_dot") == 2


def test_ordered_effects_survive():
    log = []

    def f(w, x):
        def step(c, i):
            jax.debug.callback(lambda i: log.append(int(i)), i, ordered=True)
            return c @ w, None

        jax.debug.callback(functools.partial(log.append, "start"), ordered=True)
        return lax.scan(step, x, jnp.arange(3))[0]

    int4(f)(W, X)
    jax.effects_barrier()
    assert log == ["start", 0, 1, 2]


@pytest.mark.slow
def test_no_tracer_leaks_and_jaxprs_type_check():
    with jax.checking_leaks(), jax.enable_checks(True):
        f = int4(lambda w, x: cond_in_scan_in_jit(w, x) + with_vjp()(w, x))
        assert_product(jax.vjp(f, W, X)[0], 2 * ROUNDED)


@pytest.mark.parametrize("place", [product, lambda w, x: jax.vmap(product, (None, 0))(w, x)])
@pytest.mark.parametrize("outer", ["native", "int2"])
def test_a_qarray_is_not_rounded_again_by_an_inner_decorator(place, outer):
    q, inner = jq.quantize(W, "int8", axis=0), jq.with_precision("w=int2,a=int4")(place)
    rows = np.asarray(jq.quantize(X, "int4").dequantize(), np.float64)
    assert_close(jq.with_precision(outer)(inner)(q, X), rows @ np.asarray(q.dequantize()))
    (site,) = jq.contractions(inner, outer, q, X)
    assert str(site.precision) == "w=int8,a=int4" and "prepared weight" in site.note


def test_an_inner_decorator_leaves_in_floats_what_is_computed_from_a_qarray():
    q, inner = jq.quantize(W, "int8", axis=0), int4(lambda w, x: x @ (2 * w))
    rows = np.asarray(jq.quantize(X, "int4").dequantize(), np.float64)
    assert_close(jq.with_precision("native")(inner)(q, X), rows @ np.asarray(2 * q.dequantize()))
