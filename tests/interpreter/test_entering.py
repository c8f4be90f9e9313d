"""What must cross the edge of a call: prepared weights, remat policies, and updates."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.core.oracle import assert_close, assert_product, int_matmul, normal, round_rows
from tests.interpreter.test_nesting import PLACES, product

W, X, G = normal(0, 8, 8), normal(1, 8, 8), normal(2, 8, 8)
int4 = jq.with_precision("int4")
# With a scale twice too large, rounding again would give other codes.
COARSE = jq.quantize(W, "int4", axis=0, scale=1.0)
STORED = round_rows(X, [1], 4) @ np.rint(W)


def notes(f, *args):
    return [site.note for site in jq.contractions(f, "int4", *args)]


@pytest.mark.parametrize(
    ("place", "gradient"),
    [
        ("custom_jvp", G @ np.rint(W).T),
        ("custom_vjp", round_rows(G, [1], 4) @ np.rint(W).T),
        ("optimize_remat", round_rows(G, [1], 4) @ np.rint(W).T),
        ("shard_map", G @ np.rint(W).T),
    ],
)
def test_stored_codes_enter_a_call_and_its_forward_rule(place, gradient):
    f = functools.partial(int4(PLACES[place]), COARSE)
    assert notes(PLACES[place], COARSE, X) == ["prepared weight"]
    assert_product(f(X), STORED)
    with jax.checking_leaks():
        value, pull = jax.vjp(f, X)
    assert_product(value, STORED)
    assert_close(pull(G)[0], gradient)


@pytest.mark.parametrize("place", ["custom_vjp", "shard_map"])
def test_layers_are_prepared_through_a_call(place):
    def layers(stack, x):
        return lax.scan(lambda _, w: (None, PLACES[place](w, x)), None, stack)[1]

    small = jq.quantize_weights(layers, "int4", np.stack([W, G]), X)
    assert notes(layers, small, X) == ["prepared weight"]
    assert_product(int4(layers)(small, X), np.stack([int_matmul(X, W), int_matmul(X, G)]))


def test_stored_codes_enter_a_shard_map_over_explicit_axes():
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Explicit,))
    f = jax.shard_map(product, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))
    with jax.set_mesh(mesh):
        w = jax.device_put(COARSE, NamedSharding(mesh, P()))
        assert_product(int4(f)(w, jax.device_put(X, NamedSharding(mesh, P("i")))), STORED)


def test_a_prepared_weight_that_is_dequantized_is_listed():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",))
    columns = P(None, "i")
    sharded = jax.shard_map(product, mesh=mesh, in_specs=(columns, P()), out_specs=columns)
    for f in (sharded, PLACES["custom_vmap"], lambda w, x: x[:, :4] @ w[:4]):
        (note,) = notes(f, COARSE, X)
        assert "its prepared weight is dequantized" in note.split("; ")
        assert notes(f, W, X) == [None]


def test_indices_of_any_type_pick_the_same_rows():
    def f(table, index):
        return jnp.take(table, index, axis=0, mode="clip"), X @ table.T

    table = jq.quantize(W, "int4")
    rows, _ = int4(f)(table, np.uint32([2**32 - 1, 1]))
    np.testing.assert_array_equal(rows, np.asarray(table)[[7, 1]])


def test_a_scan_over_no_prepared_layers_changes_nothing():
    f = int4(lambda stack, x: lax.scan(lambda x, w: (x @ w, None), x, stack)[0])
    np.testing.assert_array_equal(f(jq.quantize(jnp.zeros((0, 8, 8)), "int4", axis=1), X), X)


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("policy", "products"),
    [
        (POLICIES.dots_saveable, 1),
        (POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), 1),
        (POLICIES.nothing_saveable, 2),
    ],
)
def test_a_policy_outside_the_decorator_sees_the_product(policy, products):
    f = jax.value_and_grad(
        jax.checkpoint(lambda w, x: jnp.sin(int4(product)(w, x)).sum(), policy=policy)
    )
    assert str(jax.make_jaxpr(f)(W, X)).count("jaxquant_dot") == products
    assert_close(jax.jit(f)(W, X)[1], X.T @ np.cos(int_matmul(X, W)))


def test_custom_root_is_replaced_and_keeps_its_implicit_derivative():
    def root(w, x):
        def solve(f, y):  # It has no derivative of its own.
            return lax.stop_gradient(y - f(y))

        return lax.custom_root(lambda y: y - x @ w, jnp.zeros_like(x), solve, lambda g, y: y)

    assert_product(int4(root)(W, X), int_matmul(X, W))
    value, pull = jax.vjp(int4(root), W, X)
    assert_product(value, int_matmul(X, W))
    assert_close(pull(G)[1], G @ W.T)


@pytest.mark.parametrize("kind", [dict, collections.namedtuple("Layer", ["frozen", "state"])])
def test_a_replaced_container_is_replaced_and_not_changed(kind):
    def fields(layer):
        return layer if kind is dict else layer._asdict()

    def step(model, x):
        w = fields(model["layer"])["frozen"]
        model["layer"] = kind(frozen=w, state=x @ w)

    old = kind(frozen=COARSE, state=G)
    model = {"layer": old}
    int4(step)(model, X)
    assert_product(fields(model["layer"])["state"], STORED)
    assert fields(model["layer"])["frozen"] is COARSE
    assert fields(old)["state"] is G
