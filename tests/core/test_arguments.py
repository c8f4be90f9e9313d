"""A decorated function is called as the original is."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.core.oracle import assert_close, assert_product, int_matmul, normal
from tests.partners import partner

W, X, G = normal(0, 8, 8), normal(1, 8, 8), normal(2, 8, 8)
ROUNDED = int_matmul(X, W)
int4 = jq.with_precision("int4")


@dataclasses.dataclass
class Unhashable:
    sign: int


def test_static_leaves_reach_the_function_as_they_are():
    seen = []

    @int4
    def f(w, x, mode, *, extras):
        seen.append((mode, *extras))
        return {"y": x @ w if mode == "on" else x, "label": mode, "none": None}

    for extra in (1, 1.0, True, 0.0, -0.0, {1, 2}, np.float32, jnp.tanh):
        result = f(W, x=X, mode="on", extras=[extra])
        assert repr(seen[-1]) == repr(("on", extra))
    assert result["label"] == "on" and result["none"] is None
    assert_product(result["y"], ROUNDED)


def test_a_warm_call_does_not_trace_again():
    traces = []
    f = int4(lambda w, x, n: traces.append(n) or x @ w)
    for n in (1, 1, 2, 1):
        f(W, X, n)
    assert traces == [1, 2]


def test_changed_objects_are_traced_again():
    class Holder:
        sign = 1

        @int4
        def apply(self, w, x, other):
            return self.sign * other.sign * (x @ w)

    holder, other = Holder(), Unhashable(1)
    assert_product(holder.apply(W, X, other), ROUNDED)
    other.sign = -1
    assert_product(holder.apply(W, X, other), -ROUNDED)
    assert_product(holder.apply(W, X, Holder()), ROUNDED)
    fixed = Holder()
    holder.apply(W, X, fixed)
    holder.sign = -1
    assert_product(holder.apply(W, X, fixed), -ROUNDED)


def test_jit_keeps_its_static_arguments_and_traces_its_scalars():
    traces = []

    @int4
    @jax.jit(static_argnames=("rows", "names"))
    def f(w, x, scale, rows, names=()):
        """Its own words."""
        traces.append((rows, names))
        return scale * (x[:rows] @ w)

    assert_product(f(W, X, 2.0, np.int64(3), names=("a",)), 2 * ROUNDED[:3])
    assert_product(f(W, X, 4.0, np.int64(3), names=("a",)), 4 * ROUNDED[:3])
    assert traces == [(3, ("a",))]
    assert (f.__name__, f.__doc__) == ("f", "Its own words.")
    assert list(inspect.signature(f).parameters) == ["w", "x", "scale", "rows", "names"]
    assert "i8" in f.lower(W, X, 1.0, 3).as_text()


def test_random_keys_and_closed_over_tracers():
    key = jax.random.key(0)
    noisy = int4(lambda w, x, key: (x @ w, jax.random.normal(key, (3,))))
    np.testing.assert_array_equal(noisy(W, X, key)[1], jax.random.normal(key, (3,)))
    assert_product(jax.jit(lambda w: int4(lambda x: x @ w)(X))(W), ROUNDED)


def test_updates_in_place_reach_the_caller():
    @int4
    def f(w, x, state):
        state["sums"][0] += x @ w

    state = {"sums": [jnp.zeros((8, 8))]}
    f(W, X, state)
    f(W, X, state)
    assert_product(state["sums"][0], 2 * ROUNDED)


@pytest.mark.parametrize("start", [-1, 0, 1, 40])
def test_a_python_counter_that_is_updated_reaches_the_caller(start):
    def f(w, x, state):
        state["count"] += 1
        state["last"] = x @ w
        return state["first"]

    state = {"count": start, "first": G, "last": G}
    int4(f)(W, X, state)
    assert state["count"] == start + 1 and state["first"] is G
    assert_product(state["last"], ROUNDED)


def test_entries_that_are_added_or_removed_reach_the_caller():
    @int4
    def f(w, batch, log):
        log["sums"].append(batch.pop("x") @ w)
        log["last"], log["kept"] = {"y": log["sums"][-1], "mode": "on"}, log["kept"][:1]
        del log["queue"][0]

    sums, batch = [G], {"x": X, "labels": 3}
    log = {"sums": sums, "last": None, "kept": (X, W), "queue": [X, W]}
    f(W, batch, log=log)
    assert batch == {"x": X, "labels": 3} and log["sums"] is sums and sums[0] is G
    assert_product(sums[1], ROUNDED)
    assert_product(log["last"]["y"], ROUNDED)
    np.testing.assert_array_equal([*log["kept"], *log["queue"]], [X, W])


def test_a_function_that_adds_an_entry_can_be_differentiated_again_and_again():
    def f(w, batch):
        batch["h"] = batch["x"] @ w
        return batch["h"].sum()

    slope, batch = jax.grad(int4(f)), {"x": X}
    for _ in range(2):
        assert_close(slope(W, batch), X.T @ np.ones((8, 8)))


def test_what_nnx_sows_reaches_the_caller():
    nnx = partner("flax.nnx")

    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(W))

        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x @ self.w[...])

    model, run = Model(), int4(lambda model, x: model(x))
    run(model, X)
    run(model, -X)
    assert_product(jnp.stack(model.seen.get_value()), np.stack([ROUNDED, -ROUNDED]))
    assert "seen" in nnx.pop(model, nnx.Intermediate)


def test_an_update_of_an_object_that_is_passed_twice_is_refused():
    def update(w, first, second):
        first[0], second[0] = first[0] @ w, -second[0]

    shared = [X]
    with pytest.raises(ValueError, match="two places"):
        int4(update)(W, shared, shared)


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="precision first"):
        jq.with_precision(jnp.matmul)
    with pytest.raises(TypeError, match="Expected a function"):
        int4(W)
    with pytest.raises(TypeError, match="bakward"):
        jq.with_precision("int8", bakward="int8")
